// A warp's rows of W and U.
#pragma once
#include "prepare.cuh"

DEVICE void Warp::scale_values() const {
  EACH(step, 8) {  // Each lane takes the pieces that it copied itself.
    const int row = top + 2 * step + lane() / 16;
    Words &piece = at<Words>(s.q.rows[row], lane() % 16), x = piece;
    const float beta = s.factors[row].beta;
    EACH(w, 4) x[w] = pair(half_of(x[w], 0) * beta, half_of(x[w], 1) * beta);
    piece = x;
  }
}

DEVICE void Warp::apply_inverse(const Words* inverse, Tile<C>& right, Rows out) const {
  Block sums[D / 16];
  EACH(b, BLOCKS) {
    if (b > block) break;
    EACH(j, D / 16) sums[j].add_product(inverse[b], load_transposed(right.down(16 * b, 16 * j)));
  }
  sync_warp();
  EACH(j, D / 16) store_matrices(s.k.down(top, 16 * j), sums[j].packed());
  sync_warp();
  store_rows<32, 16>(out, s.k, top);
}
