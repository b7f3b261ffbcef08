// Backward through the scores below the diagonal.
#pragma once
#include "grad_keys.cuh"

DEVICE void Warp::step(Block& x, int into) const {
  EACH(e, 8) x[e] *= kept(STEPS + into, half_holding(e));
}

// A pair adds one product to dG at its later token and takes it off at its earlier one, and the two must cancel in
// the running sum that gives dg. So both are formed from the rounded operands that the tensor cores saw.
DEVICE void Warp::through_scores() {
  EACH(a, BLOCKS) {
    const auto qk = [&](int b) { return ScoreGradients(s.dAqk, 16 * a, 16 * b); };
    const auto kk = [&](int b) { return ScoreGradients(s.dAkk, 16 * a, 16 * b); };
    Block dq_rows, dk_rows, dk_columns;
    EACH(b, a) {
      add_product(dq_rows, k_columns[b], qk(b)), add_product(dk_rows, k_columns[b], kk(b));
      step(dq_rows, b + 1), step(dk_rows, b + 1);
    }
    EACH(done, BLOCKS - 1 - a) {
      const int b = BLOCKS - 1 - done;
      add_product(dk_columns, q_rows[b], qk(b)), add_product(dk_columns, k_rows[b], kk(b));
      step(dk_columns, b);
    }
    const bool mild = !(steep >> a & 1);
    const auto earlier = [=](int i, int j) { return mild && j < i; };
    const auto later = [=](int i, int j) { return mild && j > i; };
    const ScoreGradients own_qk = qk(a), own_kk = kk(a);
    add_product(dq_rows, k_columns[a], own_qk.only(earlier)), add_product(dk_rows, k_columns[a], own_kk.only(earlier));
    add_product(dk_columns, q_rows[a], own_qk.only(later)), add_product(dk_columns, k_rows[a], own_kk.only(later));
    const Block decay = take_back(DECAYS, a), growth = take_back(GROWTHS, a);
    dq[a] = take_back(DQ, a);
    EACH(e, 8) {
      dq[a][e] += dq_rows[e] * decay[e];
      dk[a][e] = dk[a][e] + dk_rows[e] * decay[e] + dk_columns[e] * growth[e];
      dG[a][e] = dG[a][e] + dq_rows[e] * q_rows[a][e] + dk_rows[e] * k_rows[a][e] - dk_columns[e] * k_columns[a][e];
    }
  }
}

// The pairs inside a steep block, one by one.
DEVICE void Warp::through_scores_exactly(int b) {
  const auto unit = [&](int which, int token, int h) {
    return (which == Q ? s.q : s.k).number<QKV_DTYPE>(16 * b + token, channel(h)) * s.factors[which][16 * b + token];
  };
  float unused[4] = {};
  const Block sums = running_sums(b, unused);
  Block dq_rows, dk_rows, dk_columns;
  UNROLLED(1)
  for (int j = 0; j < 16; ++j) {
    EACH(h, 2) {
      const float* x = sums.x + 2 * h;
      const float L_j = from_lane(j < 8 ? (j % 2 ? x[1] : x[0]) : (j % 2 ? x[5] : x[4]), lane() / 4 * 4 + j % 8 / 2);
      const float q_j = unit(Q, j, h), k_j = unit(K, j, h);
      EACH(token, 4) {
        const int e = token % 2 + 2 * h + token / 2 * 4, i = column_of(e);
        const float qk = s.dAqk.number<SCORE_DTYPE>(16 * b + i, 16 * b + j);
        const float kk = s.dAkk.number<SCORE_DTYPE>(16 * b + i, 16 * b + j);
        const float between = two_to(j < i ? sums[e] - L_j : L_j - sums[e]);
        if (j < i) dq_rows[e] += qk * (k_j * between), dk_rows[e] += kk * (k_j * between);
        if (j > i) dk_columns[e] += (qk * q_j + kk * k_j) * between;
      }
    }
  }
  EACH(e, 8) {
    const int i = column_of(e), h = half_holding(e);
    dq[b][e] += dq_rows[e];
    dk[b][e] += dk_rows[e] + dk_columns[e];
    dG[b][e] += dq_rows[e] * unit(Q, i, h) + (dk_rows[e] - dk_columns[e]) * unit(K, i, h);
  }
}
