// A producer's pass over the channels of its block, 16 at a time: the decayed operands, and the two score matrices.
#pragma once
#include "forward.cuh"
#include "frames.cuh"

// Gates [channel, token] in fp16, so that their sums are products. tf32 would see that rounding, and gets the rest too.
struct Gates {
  static constexpr float UNIT = 128;  // keeps a slow gate out of the subnormals
  Words parts[PARTS];

  // [token i, channel]: `start`, and the gates of the tokens j for which `covers(i, j)`.
  template <class Covers>
  DEVICE Block summed(float start, Covers covers) const {
    Block span, sum;
    EACH(e, 8) span[e] = covers(row_of(e), column_of(e)) ? 1 / UNIT : 0, sum[e] = start;
    EACH(h, PARTS)
      EACH(n, 2) mma_fp16(sum.x + 4 * n, span.packed<FP16>(), parts[h][n], parts[h][n + 2]);
    return sum;
  }
  // Of the channels in this lane's two rows.
  DEVICE Vec<float, 2> totals() const {
    const u32 ones = pair_fp16(1 / UNIT, 1 / UNIT);
    float sum[4] = {};
    EACH(h, PARTS) mma_fp16(sum, parts[h], ones, ones);
    return {sum[0], sum[2]};
  }
};

DEVICE Operand decayed(const Block& x, const Block& decay) {
  Block product;
  EACH(e, 8) product[e] = x[e] * decay[e];
  return Operand(product);
}
DEVICE Block powers(const Block& exponents) {
  Block x;
  EACH(e, 8) x[e] = two_to(exponents[e]);
  return x;
}

struct Scores {
  Prepared& stage;
  Block qk, kk;                                // What lies above the diagonal is meaningless.
  float q_squares[2] = {}, k_squares[2] = {};  // a lane's share, for its two rows

  // Two runs of 16 channels at a time hide each other's latencies. With all eight unrolled, the kernel was 20% slower.
  DEVICE void add_all(Gate gate, const float* dt_bias, int count) {
    UNROLLED(1)
    for (int left = 0; left < D; left += 32) {
      const Gates g[2] = {gates(gate, dt_bias, count, left), gates(gate, dt_bias, count, left + 16)};
      if (in_any_lane(whole_decay(g[0], left) | whole_decay(g[1], left + 16))) {
        UNROLLED(1)
        for (int j = 0; j < 2; ++j) add(j ? Gates(g[1]) : Gates(g[0]), left + 16 * j, true);
      } else {
        EACH(j, 2) add(g[j], left + 16 * j, false);
      }
    }
  }

  // Rows past the end do not decay.
  DEVICE Gates gates(Gate gate, const float* dt_bias, int count, int left) const {
    Block x;
    if (WIDE_GATE)
      EACH(e, 8) x[e] = at<float>(stage.g.rows[column_of(e)], left + row_of(e));
    else x = block_of<G_DTYPE>(load_transposed(stage.g.across(0, left)));
    EACH(e, 8) {
      gate.bias = dt_bias[left + row_of(e)];
      x[e] = gate.log_decay(x[e], LOG2_E * Gates::UNIT);
    }
    const auto least = [&](int e) { return column_of(e) < count ? FLOOR * LOG2_E * Gates::UNIT : 0; };
    Gates g;
    EACH(h, PARTS) {
      EACH(w, 4) g.parts[h][w] = max_or_nan_fp16(x.packed<FP16>()[w], pair_fp16(least(2 * w), least(2 * w + 1)));
      EACH(e, 8) x[e] -= block_of<FP16>(g.parts[h])[e];
    }
    return g;
  }

  // Store the decay over the whole block, and return whether it is steep in this lane's channels.
  DEVICE bool whole_decay(const Gates& g, int left) const {
    const Vec<float, 2> totals = g.totals();
    const float total = lane() % 2 ? totals[1] : totals[0], decay = two_to(total);
    if (lane() % 4 < 2) stage.decay[left + row_of(2 * (lane() % 2))] = decay;
    return total < -REACH;
  }

  DEVICE void add(const Gates& g, int left, bool steep) {
    const Block q = block_of<QKV_DTYPE>(OUTPUTS ? load_matrices(stage.kq->down(16, left)) : Words{});
    const Block k = block_of<QKV_DTYPE>(load_matrices(stage.kq->down(0, left)));
    EACH(e, 8) q_squares[half_holding(e)] += q[e] * q[e], k_squares[half_holding(e)] += k[e] * k[e];
    const Block L = g.summed(LIFT, [](int i, int j) { return j <= i; }), decay = powers(L);
    const Operand q_rows = decayed(q, decay), k_rows = decayed(k, decay);
    if (OUTPUTS) q_rows.store(stage.kq, 16, left);
    k_rows.store(stage.kq, 0, left);
    if (steep) return add_by_halves(g, q, k, left);
    Block columns, to_end;
    EACH(e, 8) columns[e] = k[e] * two_to(-L[e]), to_end[e] = from_lane(decay[e | 2], 28 + lane() % 4);
    if (OUTPUTS) add_product(qk, q_rows, Operand(columns));
    add_product(kk, k_rows, Operand(columns));
    store_k_out(decayed(columns, to_end), left);
  }
  DEVICE void store_k_out(const Operand& x, u32 left) { store_transpose(x, stage.k_out, left % 32, left / 32 * 16); }

  // As in spans.py: tokens in different halves of a span decay to its middle, so no factor is above 1.
  DEVICE void add_by_halves(const Gates& g, const Block& q, const Block& k, int left) {
    store_k_out(decayed(k, powers(g.summed(0, [](int i, int j) { return j > i; }))), left);
    float own[2] = {};
    EACH(e, 8) own[half_holding(e)] += q[e] * k[e];
    if (OUTPUTS)
      EACH(h, 2) own[h] = sum_over_columns(own[h]);
    EACH(e, 8) qk[e] += row_of(e) == column_of(e) ? own[half_holding(e)] : 0;
    EACH(level, 4) {
      const auto to_middle = [=](int i, int j) { return (i ^ j) >> level == 0 && (j <= i) == (i >> level & 1); };
      const Block decay = powers(g.summed(0, to_middle));
      const Operand keys = decayed(k, decay);
      Block with_q, with_k;
      if (OUTPUTS) add_product(with_q, decayed(q, decay), keys);
      add_product(with_k, keys, keys);
      EACH(e, 8)
        if ((row_of(e) ^ column_of(e)) >> level == 1) qk[e] += with_q[e], kk[e] += with_k[e];
    }
  }
};
