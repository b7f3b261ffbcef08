// A consumer's step in forward.cu. Each warp works alone, unlike in relay_step.cuh: the producers beside it fill its
// waits, and leave it few registers.
#pragma once
#include "forward.cuh"

template <int ROWS>
DEVICE void step_alone(Block (&S)[ROWS][D / 16], int top, Stage& stage, bool carries) {
  Block recalled[ROWS], o[ROWS];
  EACH(j, D / 16) {
    const Right k = Right::load(stage.kq, 0, 16 * j), q = OUTPUTS ? Right::load(stage.kq, 16, 16 * j) : k;
    EACH(m, ROWS) {
      const Operand state(S[m][j]);
      add_product(recalled[m], state, k);
      if (OUTPUTS) add_product(o[m], state, q);
    }
  }
  const PerColumn k_factor(stage.k_factor, 0), q_factor(stage.q_factor, 0);
  const Right solve = Right::load(stage.small.solve, 0, 0), Aqk = OUTPUTS ? Right::load(stage.small.Aqk, 0, 0) : solve;
  Block written[ROWS];
  EACH(m, ROWS) {
    Block surprise = block_of<QKV_DTYPE>(carries ? Words{} : load_transposed(stage.v.across(0, top + 16 * m)));
    EACH(e, 8) surprise[e] -= recalled[m][e] * k_factor[e];
    add_product(written[m], Operand(surprise), solve);
  }
  if (OUTPUTS)
    EACH(m, ROWS) add_product(o[m], Operand(written[m]), Aqk);
  EACH(j, D / 16) {
    const PerColumn decay(stage.decay, j);
    const Right k_out = Right::load(stage.k_out, j % 2 * 16, j / 2 * 16);
    EACH(m, ROWS) {
      EACH(e, 8) S[m][j][e] *= decay[e];
      add_product(S[m][j], Operand(written[m]), k_out);
    }
  }
  if (!OUTPUTS) return;
  EACH(m, ROWS) {
    EACH(e, 8) o[m][e] *= q_factor[e];
    store_transposed(stage.v.across(0, top + 16 * m), o[m].template packed<QKV_DTYPE>());
  }
}
