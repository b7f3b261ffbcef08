// A warp's rows of W and U.
#pragma once
#include "prepare.cuh"

// In fp16, beta v could overflow, so `solve_values` gives beta to the inverse.
DEVICE void Warp::scale_values() const {
  if (HALF) return;
  EACH(step, 8) {  // Each lane takes the pieces that it copied itself.
    const int row = top + 2 * step + lane() / 16;
    Words &piece = at<Words>(s.q.rows[row], lane() % 16), x = piece;
    const float beta = s.factors[row].beta;
    EACH(w, 4) x[w] = pair(half_of(x[w], 0) * beta, half_of(x[w], 1) * beta);
    piece = x;
  }
}

DEVICE void Warp::sum_products(Block* sums, const Words* inverse, Tile<C>& right) const {
  EACH(b, BLOCKS) {
    if (b > block) break;
    EACH(j, D / 16) sums[j].add_product<QKV_DTYPE>(inverse[b], load_transposed(right.down(16 * b, 16 * j)));
  }
}

DEVICE void Warp::apply_inverse(const Words* inverse, Tile<C>& right, Rows out) const {
  Block sums[D / 16];
  sum_products(sums, inverse, right);
  sync_warp();
  EACH(j, D / 16) store_matrices(s.k.down(top, 16 * j), (sums[j] * (1 / BLOCK_LIFT)).packed<QKV_DTYPE>());
  sync_warp();
  store_rows<32, 16>(out, s.k, top);
}

// D channels of U, from `left` on.
DEVICE void Warp::solve_values(const Words* inverse, int left) const {
  if (!HALF) return apply_inverse(inverse, s.q, scratch(args.U, 2 * VALUES).right_of(left));
  Words with_beta[BLOCKS];
  EACH(b, BLOCKS) {
    Block x = block_of<FP16>(inverse[b]);
    EACH(e, 8) x[e] *= s.factors[16 * b + column_of(e)].beta;
    with_beta[b] = x.packed<FP16>();
  }
  Block sums[D / 16];
  sum_products(sums, with_beta, s.q);
  const Rows U = scratch(args.U, 4 * VALUES);
  EACH(j, D / 16) {
    const Block x = sums[j] * (1 / BLOCK_LIFT);
    EACH(w, 4) at<Vec<float, 2>>(U[row_of(2 * w)], (left + 16 * j + column_of(2 * w)) / 2) = {x[2 * w], x[2 * w + 1]};
  }
}
