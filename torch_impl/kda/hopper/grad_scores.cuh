// Backward through the scores below the diagonal.
#pragma once
#include "grad_keys.cuh"

DEVICE void Warp::step(Block& x, int into) const {
  EACH(e, 8) x[e] *= steps[into][half_holding(e)];
}

// A pair adds one product to dG at its later token and takes it off at its earlier one, and the two must cancel in
// the running sum that gives dg. So both are formed from the rounded operands that the tensor cores saw.
DEVICE void Warp::through_scores() {
  const u32 earlier = pair_mask(column_of(0) < row_of(0), column_of(1) < row_of(0));
  const u32 later = pair_mask(column_of(0) > row_of(0), column_of(1) > row_of(0));
  EACH(a, BLOCKS) {
    Block dq_rows, dk_rows, dk_columns;
    EACH(b, a) {
      dq_rows.add_product(k_columns[b], load_matrices(s.dAqk.across(16 * a, 16 * b)));
      dk_rows.add_product(k_columns[b], load_matrices(s.dAkk.across(16 * a, 16 * b)));
      step(dq_rows, b + 1), step(dk_rows, b + 1);
    }
    EACH(done, BLOCKS - 1 - a) {
      const int b = BLOCKS - 1 - done;
      dk_columns.add_product(q_rows[b], load_matrices(s.dAqk.across(16 * a, 16 * b)));
      dk_columns.add_product(k_rows[b], load_matrices(s.dAkk.across(16 * a, 16 * b)));
      step(dk_columns, b);
    }
    const u32 mild = steep >> a & 1 ? 0 : ~0u;
    Words qk = load_matrices(s.dAqk.across(16 * a, 16 * a)), kk = load_matrices(s.dAkk.across(16 * a, 16 * a));
    EACH(w, 4) qk[w] &= mild, kk[w] &= mild;
    dq_rows.add_product(k_columns[a], {qk[0] & earlier, 0, qk[2], qk[3] & earlier});
    dk_rows.add_product(k_columns[a], {kk[0] & earlier, 0, kk[2], kk[3] & earlier});
    dk_columns.add_product(q_rows[a], {qk[0] & later, qk[1], 0, qk[3] & later});
    dk_columns.add_product(k_rows[a], {kk[0] & later, kk[1], 0, kk[3] & later});
    const Block decay = take_back(s.S, a), growth = take_back(s.dS, a);
    EACH(e, 8) {
      dq[a][e] += dq_rows[e] * decay[e];
      dk[a][e] = dk[a][e] + dk_rows[e] * decay[e] + dk_columns[e] * growth[e];
      dG[a][e] = dG[a][e] + dq_rows[e] * entry(q_rows[a], e) + dk_rows[e] * entry(k_rows[a], e) -
                 dk_columns[e] * entry(k_columns[a], e);
    }
  }
}

// The pairs inside a steep block, one by one.
DEVICE void Warp::through_scores_exactly(int b) {
  const auto unit = [&](int which, int token, int h) {
    return (which == Q ? s.q : s.k).number(16 * b + token, channel(h)) * s.factors[which][16 * b + token];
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
        const float qk = s.dAqk.number(16 * b + i, 16 * b + j), kk = s.dAkk.number(16 * b + i, 16 * b + j);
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
