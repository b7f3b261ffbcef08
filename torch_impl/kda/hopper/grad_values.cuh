// Backward through the solve, as in grad_values.py: dv, dR and the gradients of the two score matrices.
// Until q and k are needed, their tiles hold v and the inverse.
#pragma once
#include "grad_keys.cuh"

DEVICE Tile<C, 2 * C>& inverse_in(Shared& s) { return at<Tile<C, 2 * C>>(&s.k); }

// dR = inverse^T dD takes the place of dD, and dv that of v. Here the warp's channels are those of V.
DEVICE void Warp::through_inverse() {
  Words dD[BLOCKS];
  EACH(b, BLOCKS) dD[b] = load_transposed(s.dR.across(16 * b, left));
  float dbeta[4 * BLOCKS] = {};
  EACH(b, BLOCKS) {
    Block dR, dv;
    EACH(later, BLOCKS)
      if (later >= b) dR.add_product(dD[later], load_transposed(inverse_in(s).down(16 * later, 16 * b)));
    // The three terms of dbeta cancel on repeated keys, so all must see dR rounded alike.
    const Block v = raw(s.q, b), rounded = block_of<BF16>(dR.packed());
    const PerColumn beta(s.factors[BETA], b);
    EACH(e, 8) dv[e] = dR[e] * beta[e], dbeta[4 * b + token_of(e)] += rounded[e] * v[e];
    store_transposed(s.dR.across(16 * b, left), dR.packed());
    store_transposed(s.q.across(16 * b, left), dv.packed());
    if (b % 2) share(BETA, b - 1, dbeta + 4 * (b - 1));
  }
}

// A warp's row of blocks of dAqk = do D^T, or of -dM = dR D^T. Four warps make one of those products together.
struct ScoreRow {
  bool of_keys;
  int row;
  Block sums[BLOCKS], Akk[BLOCKS];

  DEVICE void take(int turn) {
    const int warp = uniform(threadIdx.x / 32);
    of_keys = TURNS > 1 ? turn : warp >= BLOCKS, row = warp % BLOCKS;
  }
  DEVICE void load_Akk(Rows all) {
    EACH(b, BLOCKS) {
      if (!of_keys || b > row) break;
      EACH(w, 4) {
        const auto x = at<Vec<float, 2>>(all[16 * row + row_of(2 * w)], 8 * b + column_of(2 * w) / 2);
        Akk[b][2 * w] = x[0], Akk[b][2 * w + 1] = x[1];
      }
    }
  }
  DEVICE void start(Shared& s) {
    Words rows[D / 16];
    EACH(j, D / 16) rows[j] = load_matrices((of_keys ? s.dR : s.d_o).down(16 * row, 16 * j)), pin(rows[j]);
    pin_all(sums), begin_products();
    EACH(j, D / 16) start_products(sums, rows[j], s.rows_D, 16 * j);
    end_products();
  }
  // Store what lies on and below the diagonal, on both sides of it.
  DEVICE void finish(Shared& s) {
    finish_products(), pin_all(sums);
    auto& tile = of_keys ? s.dAkk : s.dAqk;
    float factor[2], dbeta[2] = {};
    EACH(h, 2) factor[h] = of_keys ? -s.factors[BETA][16 * row + row_of(2 * h)] : 1;
    EACH(b, BLOCKS) {
      if (b > row) break;
      Block x;
      EACH(e, 8) x[e] = sums[b][e] * factor[half_holding(e)], dbeta[half_holding(e)] -= sums[b][e] * Akk[b][e];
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
