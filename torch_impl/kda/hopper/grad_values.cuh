// Backward through the solve, as in grad_values.py: dv, dR and the gradients of the two score matrices.
#pragma once
#include "grad_keys.cuh"

// It is done with before dAkk is found.
DEVICE Tile<C, 2 * C>& inverse_in(Shared& s) { return at<Tile<C, 2 * C>>(&s.dAkk); }
DEVICE Tile<C>& values_in(Shared& s) { return at<Tile<C>>(&s.v); }

// dR = inverse^T dD takes the place of dD, and dv that of v. Here the warp's channels are those of V.
DEVICE void Warp::through_inverse() {
  Words dD[BLOCKS];
  Block dR[BLOCKS], dv[BLOCKS];
  EACH(b, BLOCKS) dD[b] = load_transposed(s.dR.across(16 * b, left));
  EACH(later, BLOCKS)
    EACH(b, later + 1) dR[b].add_product(dD[later], load_transposed(inverse_in(s).down(16 * later, 16 * b)));
  float dbeta[4 * BLOCKS] = {};
  EACH(b, BLOCKS) {
    // The three terms of dbeta cancel on repeated keys, so all must see dR rounded alike.
    const Block v = raw(values_in(s), b), rounded = block_of<BF16>(dR[b].packed());
    const PerColumn beta(s.factors[BETA], b);
    EACH(e, 8) dv[b][e] = dR[b][e] * beta[e], dbeta[4 * b + token_of(e)] += rounded[e] * v[e];
  }
  EACH(b, BLOCKS) {
    store_transposed(s.dR.across(16 * b, left), dR[b].packed());
    store_transposed(values_in(s).across(16 * b, left), dv[b].packed());
  }
  share(BETA, 0, dbeta), share(BETA, 2, dbeta + 8);
}

// Of eight warps, the first four find dAqk and the others dAkk. Each takes one row of blocks.
DEVICE bool finds_dAkk() { return uniform(threadIdx.x / 32) >= BLOCKS; }
DEVICE int own_row_of_blocks() { return uniform(threadIdx.x / 32) % BLOCKS; }

// What a warp needs of Akk.
struct RowOfAkk {
  Block blocks[BLOCKS];

  RowOfAkk() = default;
  DEVICE RowOfAkk(Rows all) {
    const int row = finds_dAkk() ? own_row_of_blocks() : -1;
    EACH(b, BLOCKS) {
      if (b > row) break;
      EACH(w, 4) {
        const auto x = at<Vec<float, 2>>(all[16 * row + row_of(2 * w)], 8 * b + column_of(2 * w) / 2);
        blocks[b][2 * w] = x[0], blocks[b][2 * w + 1] = x[1];
      }
    }
  }
};

// A warp's row of blocks of dAqk = do D^T, or of -dM = dR D^T. Four warps make one of those products together.
struct ScoreRow {
  const bool of_keys = finds_dAkk();
  const int row = own_row_of_blocks();
  Block sums[BLOCKS];

  DEVICE void start(Shared& s) {
    Words rows[D / 16];
    EACH(j, D / 16) rows[j] = load_matrices((of_keys ? s.dR : s.d_o).down(16 * row, 16 * j)), pin(rows[j]);
    pin_all(sums), begin_products();
    EACH(j, D / 16) start_square_product(sums->x, rows[j], s.rows_D.columns(j));
    end_products();
  }
  // Store what lies on and below the diagonal, on both sides of it.
  DEVICE void finish(Shared& s, const RowOfAkk& Akk) {
    finish_products(), pin_all(sums);
    auto& tile = of_keys ? s.dAkk : s.dAqk;
    float factor[2], dbeta[2] = {};
    EACH(h, 2) factor[h] = of_keys ? -s.factors[BETA][16 * row + row_of(2 * h)] : 1;
    EACH(b, BLOCKS) {
      if (b > row) break;
      Block x;
      EACH(e, 8) x[e] = sums[b][e] * factor[half_holding(e)], dbeta[half_holding(e)] -= sums[b][e] * Akk.blocks[b][e];
      store_transposed(tile.across(16 * b, 16 * row), x.packed());
      if (b < row) store_matrices(tile.down(16 * row, 16 * b), x.packed());
      else mirror_diagonal_block(s, tile, x);
    }
    if (!of_keys) return;
    EACH(h, 2) s.along[BETA][16 * row + row_of(2 * h)] = sum_over_columns(dbeta[h]);
  }
  // The tile holds x transposed, which is right above the diagonal.
  DEVICE void mirror_diagonal_block(Shared& s, Tile<C, SCORE_BYTES>& tile, const Block& x) const {
    sync_warp();
    EACH(e, 8) {
      const int i = 16 * row + row_of(e), j = 16 * row + column_of(e);
      if (j < i) at<u16>(tile.rows[i], j) = u16(pair(x[e], 0));
      if (j == i && !of_keys) s.factors[DIAGONAL][i] = x[e];
    }
  }
};
