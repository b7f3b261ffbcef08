// The activations, and q and k decayed. A lane takes four channels of its warp's tokens.
#pragma once
#include "units.cuh"

// The running sums of the gates. Rows past the end do not decay.
DEVICE void Warp::sum_gates(Floats* L, const Gate* gates) const {
  const auto log_decay = [&](int i) {
    Floats x = widened<G_DTYPE>(at<RawGates>(s.g.rows[top + i], lane()));
    EACH(d, 4) x[d] = gates[d].log_decay(x[d]);
    return x;
  };
  EACH(i, 16) {
    const Floats x = log_decay(i);
    EACH(d, 4) {
      const float before = i ? L[i - 1][d] : 0, sum = before + exponent_of(x[d]);
      L[i][d] = top + i < c.count ? sum : before;
    }
  }
  s.totals[block][lane()] = L[15];
  if (args.keep != FOR_TRACE || !is_key(4 * lane())) return;
  UNROLLED(1)
  for (int i = 0; i < 16; ++i) at<Floats>(scratch(args.g, 4 * KEYS)[i], lane()) = log_decay(i);
}

DEVICE void Warp::find_factors(float raw_strength) const {
  Block q, k;
  EACH(j, D / 16) {
    const Words b_q = load_matrices(s.q.down(top, 16 * j)), b_k = load_matrices(s.k.down(top, 16 * j));
    q.add_row_products<QKV_DTYPE>(b_q, b_q);
    k.add_row_products<QKV_DTYPE>(b_k, b_k);
  }
  const float squares[2][2] = {{q.diagonal(0), k.diagonal(0)}, {q.diagonal(1), k.diagonal(1)}};
  const auto norm = [&](int i) {
    return p.l2norm ? inverse_root((lane() % 2 ? squares[1][i] : squares[0][i]) + 1e-6f) : 1;
  };
  const Factors x = {write_strength(p, raw_strength), float(p.scale) * norm(0), norm(1)};
  if (lane() % 4 < 2) {
    s.factors[own_token()] = x;
    float* scalars = (float*)args.scalars + c.block * 3 * C + own_token();
    scalars[0] = x.beta, scalars[C] = x.q, scalars[2 * C] = x.k;
  }
}

DEVICE void store_operand(Tile<C>& tile, Tile<C>& rest, int row, Floats x) {
  const Pairs rounded = at<Pairs>(tile.rows[row], lane()) = packed(x);
  EACH(d, 4) x[d] -= widened<BF16>(rounded)[d];
  if (HALF) at<Pairs>(rest.rows[row], lane()) = packed(x);
}

// Write q_in, k_in, k_out and the three operands of the scores. Returns whether the block is steep in any channel.
// For fp16 inputs, the first three are `held` instead.
DEVICE bool Warp::decay_operands(const Floats* L, Decayed& held) const {
  Frame frames[4];
  Floats total = {}, after = {}, start, step, end;
  EACH(b, BLOCKS) {
    const Floats x = s.totals[b][lane()];
    EACH(d, 4) {
      total[d] += x[d];
      if (b == 0 || b <= block) frames[d].enter(x[d]);
      else after[d] += x[d];
    }
  }
  bool steep = false;
  EACH(d, 4) {
    start[d] = two_to(frames[d].start), step[d] = two_to(frames[d].step), end[d] = two_to(frames[d].end + after[d]);
    total[d] = two_to(total[d]);
    steep |= frames[d].steep;
  }
  s.steps[block][lane()] = packed(step);
  const bool real = is_key(4 * lane());
  if (block == 0 && real) at<Floats>(args.decay + c.block * 4 * KEYS, lane()) = total;

  EACH(i, 16) {
    const Factors f = s.factors[top + i];
    const auto raw = [&](Tile<C>& tile) { return widened<QKV_DTYPE>(at<Pairs>(tile.rows[top + i], lane())); };
    Floats q = raw(s.q), k = raw(s.k), columns;
    EACH(d, 4) {
      const float decay = two_to(frames[d].row + L[i][d]), unit_k = k[d] * f.k;
      q[d] *= f.q * decay;
      k[d] = unit_k * decay;
      columns[d] = unit_k * two_to(frames[d].column - L[i][d]);
    }
    store_operand(s.q, s.decayed.k_in, top + i, q), store_operand(s.k, rests().k, top + i, k);
    store_operand(s.decayed.columns, rests().columns, top + i, columns);
    if (HALF) {
      held.q[i] = q, held.k[i] = k, held.columns[i] = columns;
    } else {
      if (real) at<Pairs>(scratch(args.q_in)[i], lane()) = times(q, start);
      if (real) at<Pairs>(scratch(args.k_out)[i], lane()) = packed(columns * end);
      at<Pairs>(s.decayed.k_in.rows[top + i], lane()) = times(k * f.beta, start);
    }
  }
  if (HALF) {
    held.start = start, held.end = end;
    report(Q_IN, largest_of(held.q) * start), report(K_IN, largest_of(held.k) * start);
    report(K_OUT, largest_of(held.columns) * end);
  }
  return in_any_lane(steep);
}

// The tile of k_in is not free yet, so the lane's part of it is returned.
DEVICE void Warp::store_in_units(const Decayed& held, Pairs* k_in) const {
  const Floats to_q_in = held.start * lift(Q_IN), to_k_in = held.start * lift(K_IN), to_k_out = held.end * lift(K_OUT);
  EACH(i, 16) k_in[i] = packed<FP16>(held.k[i] * to_k_in);
  if (!is_key(4 * lane())) return;
  EACH(i, 16) {
    at<Pairs>(scratch(args.q_in)[i], lane()) = packed<FP16>(held.q[i] * to_q_in);
    at<Pairs>(scratch(args.k_out)[i], lane()) = packed<FP16>(held.columns[i] * to_k_out);
  }
}
