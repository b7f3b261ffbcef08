// A warp's rows of the inverse, and of W and U.
#pragma once
#include "units.cuh"

DEVICE void Warp::store_inverse(const Block* inverse) const {
  if (args.keep < FOR_BACKWARD) return;
  const Rows out = scratch(args.inverse, 2 * C);
  const float factor = lift(INVERSE);
  EACH(b, BLOCKS) {
    const Words x = (inverse[b] * factor).packed<QKV_DTYPE>();
    EACH(w, 4) at<u32>(out[row_of(2 * w)], 8 * b + column_of(2 * w) / 2) = x[w];
  }
}

DEVICE Solver Warp::solver(const Block* inverse) const {
  Block rows[BLOCKS];
  EACH(b, BLOCKS)
    EACH(e, 8) rows[b][e] = HALF ? inverse[b][e] * s.factors[16 * b + column_of(e)].beta : inverse[b][e];
  Solver x;
  x.unit = MEASURES ? unit_for(largest_in_warp(largest_of(rows))) : unit(INVERSE);
  EACH(b, BLOCKS) x.blocks[b] = (HALF ? rows[b] * inverse_of(x.unit) : rows[b]).packed<QKV_DTYPE>();
  return x;
}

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

DEVICE void Warp::sum_products(Block* sums, const Solver& left, Tile<C>& right) const {
  EACH(b, BLOCKS) {
    if (b > block) break;
    EACH(j, D / 16) sums[j].add_product<QKV_DTYPE>(left.blocks[b], load_transposed(right.down(16 * b, 16 * j)));
  }
}

DEVICE void Warp::store_sums(Rows out, const Block* sums, float lift) const {
  sync_warp();
  EACH(j, D / 16) store_matrices(s.k.down(top, 16 * j), (sums[j] * lift).packed<QKV_DTYPE>());
  sync_warp();
  store_rows<32, 16>(out, s.k, top);
}

// W, and the first D channels of U. The warps find U while W waits to be measured.
DEVICE void Warp::solve_keys(const Solver& solver) const {
  Block sums[D / 16];
  sum_products(sums, solver, s.decayed.k_in);
  const float of_sums = solver.unit * unit(K_IN);
  if (MEASURES) {
    report(W, largest_of(sums) * of_sums);
    solve_values(solver, 0);
    sync_block();
  }
  store_sums(scratch(args.W), sums, of_sums * lift(W));
  if (!MEASURES) solve_values(solver, 0);
}

// D channels of U, from `left` on.
DEVICE void Warp::solve_values(const Solver& solver, int left) const {
  Block sums[D / 16];
  sum_products(sums, solver, s.q);
  if (!HALF) return store_sums(scratch(args.U, 2 * VALUES).right_of(left), sums, 1);
  const Rows U = scratch(args.U, 4 * VALUES);
  EACH(j, D / 16) {
    const Block x = sums[j] * solver.unit;
    EACH(w, 4)
      if (const int channel = left + 16 * j + column_of(2 * w); is_value(channel))
        at<Vec<float, 2>>(U[row_of(2 * w)], channel / 2) = {x[2 * w], x[2 * w + 1]};
  }
}
