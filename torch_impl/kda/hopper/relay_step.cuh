// A consumer's step in relay.cu. Four warps make the large products together, and decay the state meanwhile.
#pragma once
#include "forward.cuh"

static_assert(QKV_DTYPE == BF16);

DEVICE void step_together(Block (&rows)[1][D / 16], int top, Stage& stage, bool) {
  Block* const S = rows[0];
  void* const values = stage.v.across(0, top);
  Block surprise = block_of<BF16>(load_transposed(values)), recalled, o, written;
  const PerColumn k_factor(stage.k_factor, 0);
  const Right solve = Right::load(stage.small.solve, 0, 0);
  finish_products();  // None is under way, but ptxas does not see that, and would put a wait before the decay.
  PerColumn decay[D / 16];
  Words state[D / 16];
  EACH(j, D / 16) decay[j] = {stage.decay, j};
  EACH(j, D / 16) state[j] = S[j].packed(), pin(state[j]);
  pin(recalled.x), pin(o.x), begin_products();
  EACH(j, D / 16) start_product(recalled.x, o.x, state[j], stage.kq->columns(j));
  end_products();
  EACH(j, D / 16) {
    EACH(e, 8) S[j][e] *= decay[j][e];
    pin(S[j].x);
  }
  finish_products(), pin(recalled.x), pin(o.x);

  const PerColumn q_factor(stage.q_factor, 0);
  EACH(e, 8) surprise[e] -= recalled[e] * k_factor[e];
  add_product(written, Operand(surprise), solve);
  add_product(o, Operand(written), Right::load(stage.small.Aqk, 0, 0));
  Words writes = written.packed();
  pin(writes), begin_products();
  EACH(j, D / 32) start_product(S[2 * j].x, S[2 * j + 1].x, writes, stage.k_out->columns(j));
  end_products();
  EACH(e, 8) o[e] *= q_factor[e];
  store_transposed(values, o.packed());
  finish_products();
  EACH(j, D / 16) pin(S[j].x);
}
