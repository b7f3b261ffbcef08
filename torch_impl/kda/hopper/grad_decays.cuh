// Backward through the state and the decays to the chunk's two ends.
#pragma once
#include "grad_keys.cuh"

// In fp16 a gate errs by 2^-11 of itself, which bf16 cannot see, and the running sum is a product. fp16 inputs
// would see it, and get the rest too.
DEVICE Block Warp::running_sums(int b, float* total) const {
  const u32 ones = pair_fp16(1, 1), triangle = pair_fp16(column_of(0) <= row_of(0), column_of(1) <= row_of(0));
  Block x = raw_gates(b), sums;
  EACH(e, 8) x[e] = exponent_of(gate(half_holding(e)).log_decay(x[e]));
  EACH(e, 8) x[e] = exists(b, e, c.count) ? x[e] : 0;
  EACH(part, HALF ? 2 : 1) {
    const Words g = x.packed<FP16>();
    sums.add_product<FP16>(g, {triangle, 0, ones, triangle});
    mma_fp16(total, g, ones, ones);
    EACH(e, 8) x[e] -= block_of<FP16>(g)[e];
  }
  return sums;
}

DEVICE void Warp::sum_gates() {
  EACH(b, BLOCKS) {
    float sums[4] = {};
    L[b] = running_sums(b, sums);
    totals[b][0] = sums[0], totals[b][1] = sums[2];
  }
}

// In a short sequence S . dS is most of ddt_bias, and rounded states would be most of its error.
DEVICE float Warp::exact_state_product(int key, int first) const {
  constexpr int AT_ONCE = 16;
  const auto load = [&](float* x, int v, State<FP32> exact, bool use, Tile<2 * C>& rounded, const float* units) {
    if (use && exact.numbers.data) {
      const i64 index = exact.index(c.sequence, c.head, key, first + v);
      EACH(i, AT_ONCE)
        x[i] = is_key(key) && is_value(first + v + 4 * i) ? exact.numbers[index + 4 * i * exact.value] : 0;
    } else {
      EACH(i, AT_ONCE) x[i] = rounded.number<QKV_DTYPE>(v + 4 * i, key);
      if (HALF)
        EACH(i, AT_ONCE) x[i] *= is_value(first + v + 4 * i) ? units[c.block * 2 * VALUES + first + v + 4 * i] : 0;
    }
  };
  float sum = 0;
  UNROLLED(1)
  for (int v = lane() % 4; v < D; v += 4 * AT_ONCE) {
    float S[AT_ONCE], dS[AT_ONCE];
    load(S, v, args.initial, c.opens, s.S, args.units), load(dS, v, args.d_final, c.closes, s.dS, args.d_units);
    EACH(i, AT_ONCE) sum += S[i] * dS[i];
  }
  return sum_over_columns(sum);
}

// The products of `through_state`. Both return S dS^T, of which only the diagonal counts.
DEVICE Block Warp::state_products() {
  Words S[D / 16], dS[D / 16];
  Block d_decay;
  EACH(j, D / 16) {
    S[j] = load_transposed(s.S.across(16 * j, left)), dS[j] = load_transposed(s.dS.across(16 * j, left));
    d_decay.add_row_products<BF16>(S[j], dS[j]);
  }
  EACH(j, D / 16) pin(S[j]), pin(dS[j]);
  pin(d_decay.x), pin_all(dq), pin_all(dk), pin_all(dG), begin_products();
  EACH(j, D / 16) {
    start_square_product(dq->x, S[j], s.d_o.columns(j));
    start_square_product(dk->x, S[j], s.dR.columns(j));
    start_square_product(dG->x, dS[j], s.rows_D.columns(j));
  }
  end_products();
  finish_products(), pin_all(dq), pin_all(dk), pin_all(dG);
  return d_decay;
}
DEVICE Block Warp::state_products_alone() {
  Block d_decay;
  UNROLLED(2)
  for (int v = 0; v < D; v += 16) {
    const Words S = load_transposed(s.S.across(v, left)), dS = load_transposed(s.dS.across(v, left));
    const auto in = [&](int sum, Words x) {  // the sum's own unit
      if (HALF)
        EACH(w, 4) x[w] = multiply_pairs_fp16(x[w], s.shares[sum][(v + column_of(2 * w)) / 2]);
      return x;
    };
    const Words for_do = in(S_DO, S), for_dR = in(S_DR, S), for_D = in(DS_D, dS);
    d_decay.add_row_products<QKV_DTYPE>(in(S_DS, S), dS);
    EACH(b, BLOCKS) {
      dq[b].add_product<QKV_DTYPE>(for_do, load_matrices(s.d_o.across(16 * b, v)));
      dk[b].add_product<QKV_DTYPE>(for_dR, load_matrices(s.dR.across(16 * b, v)));
      dG[b].add_product<QKV_DTYPE>(for_D, load_matrices(s.rows_D.across(16 * b, v)));
    }
  }
  return HALF ? d_decay * shares(S_DS)[VALUES] : d_decay;
}

// q_in reads the state, k_in recalls from it, k_out writes to it and the chunk's decay scales it.
// This adds the gradient of q_in to dq, that of k_in, negated and without beta, to dk, and that of k_out to dG.
DEVICE void Warp::through_state(int first, float* state_product) {
  const Block d_decay = WGMMA ? state_products() : state_products_alone();
  const bool exact = (c.opens && args.initial.numbers.data) || (c.closes && args.d_final.numbers.data);
  EACH(h, 2) state_product[h] += exact ? exact_state_product(channel(h), first) : d_decay.diagonal(h);
  sync_warp();
}

DEVICE void Warp::leave_units() {
  EACH(b, BLOCKS) {
    dq[b] = dq[b] * shares(S_DO)[VALUES], dk[b] = dk[b] * shares(S_DR)[VALUES], dG[b] = dG[b] * shares(DS_D)[VALUES];
  }
}

// ptxas puts off a value until its use, even where its operands then spill. This loop never runs, but needs the block's
// values to be finished, which halves the spills.
DEVICE void Warp::settle(int b) {
  UNROLLED(1)
  for (i64 never = p.T; never < 0; ++never) {
    const ScoreGradients any(s.dAqk, 0, 0);
    add_product(dk[b], q_rows[b], any), add_product(dk[b], k_rows[b], any), add_product(dG[b], k_columns[b], any);
  }
}

// Take those three back to q, k, beta and G, and make the operands of the scores.
DEVICE void Warp::through_decays() {
  float dbeta[4 * BLOCKS] = {}, through_out[2] = {};
  Frame frames[2];
  EACH(b, BLOCKS) {
    float start[2], end[2];
    EACH(h, 2) {
      float after = 0;
      EACH(later, BLOCKS)
        if (later > b) after += totals[later][h];
      frames[h].enter(totals[b][h]);
      start[h] = two_to(frames[h].start), end[h] = two_to(frames[h].end + after);
      kept(STEPS + b, h) = two_to(frames[h].step);
    }
    steep |= u32(in_any_lane(frames[0].steep || frames[1].steep)) << b;
    const Block raw_q = raw(s.q, b), raw_k = raw(s.k, b);
    const PerColumn beta(s.factors[BETA], b), q_factor(s.factors[Q], b), k_factor(s.factors[K], b);
    const PerColumn diagonal(s.factors[DIAGONAL], b);
    Block decay, growth, q, k, columns;
    EACH(e, 8) {
      const int h = half_holding(e);
      const Frame& f = frames[h];
      const float unit_q = raw_q[e] * q_factor[e], unit_k = raw_k[e] * k_factor[e];
      decay[e] = two_to(f.row + L[b][e]), growth[e] = two_to(f.column - L[b][e]);
      q[e] = unit_q * decay[e], k[e] = unit_k * decay[e], columns[e] = unit_k * growth[e];

      const float since_start = decay[e] * start[h], dq_in = dq[b][e] * since_start, dk_in = -dk[b][e] * since_start;
      const float dk_out = dG[b][e] * (growth[e] * end[h]);
      // The last token's k_out and Aqk's diagonal have no decay. They stay out of dG, where they would only cancel.
      const float leaving = exists(b, e, c.count - 1) ? dk_out * unit_k : 0;
      through_out[h] += leaving;
      dbeta[4 * b + token_of(e)] += dk_in * unit_k;
      dG[b][e] = dq_in * unit_q + (dk_in * beta[e] * unit_k - leaving);
      dq[b][e] = dq_in + diagonal[e] * unit_k;
      dk[b][e] = dk_in * beta[e] + dk_out + diagonal[e] * unit_q;
    }
    q_rows[b] = Decayed(q), k_rows[b] = Decayed(k), k_columns[b] = Decayed(columns);
    set_aside(DECAYS, b, decay), set_aside(GROWTHS, b, growth), set_aside(DQ, b, dq[b]);
    if (b % 2) share(BETA, b - 1, dbeta + 4 * (b - 1), SOLVES);
    settle(b);
  }
  EACH(h, 2) kept(THROUGH_K_OUT, h) = sum_over_columns(through_out[h]);
}
