// A consumer warp: it holds some rows of the transposed state [V, K] in registers, and walks over the blocks.
#pragma once
#include "forward.cuh"

// With KEYS_ADJACENT, two keys of an fp32 state move in one access. Apart, each would fill only half of its sectors.
template <int DTYPE>
DEVICE void load_pair(State<DTYPE> state, i64 i, float* x) {
  Vec<float, 2> both;
  if (KEYS_ADJACENT && DTYPE == FP32) both = at<Vec<float, 2>>(state.numbers.data + 4 * i);
  else both = {state.numbers[i], state.numbers[i + state.key]};
  x[0] = both[0], x[1] = both[1];
}
template <int DTYPE>
DEVICE void store_pair(State<DTYPE> state, i64 i, const float* x) {
  if (KEYS_ADJACENT && DTYPE == FP32) at<Vec<float, 2>>(state.numbers.data + 4 * i) = {x[0], x[1]};
  else state.numbers.set(i, x[0]), state.numbers.set(i + state.key, x[1]);
}

struct Consumer {
  static constexpr int ROWS = SLICE / 16 / CONSUMERS;  // of blocks
  const int top;                                       // its first channel in the slice of V
  Block S[ROWS][D / 16];

  // Call `visit` with this lane's entries of the state, two neighbouring keys at a time, and the first one's index.
  template <int DTYPE, class Visit>
  DEVICE void each_pair(State<DTYPE> state, const Sequence& c, i64 slot, Visit visit) {
    const i64 first = state.index(slot, c.head, column_of(0), c.first_value + top + row_of(0));
    EACH(j, D / 16)
      EACH(w, 4)
        EACH(m, ROWS) {
          const int key = 16 * j + w / 2 * 8, value = 16 * m + w % 2 * 8;
          visit(S[m][j].x + 2 * w, first + key * state.key + value * state.value);
        }
  }

  DEVICE void step(Stage& stage) {
    Block recalled[ROWS], o[ROWS];
    EACH(j, D / 16) {
      const Right k = Right::load(stage.k, 16 * j), q = Right::load(stage.q, 16 * j);
      EACH(m, ROWS) {
        const Operand state(S[m][j]);
        add_product(recalled[m], state, k), add_product(o[m], state, q);
      }
    }
    const PerColumn k_factor(stage.k_factor, 0), q_factor(stage.q_factor, 0);
    const Right solve = Right::load(stage.small.solve, 0), Aqk = Right::load(stage.small.Aqk, 0);
    Block written[ROWS];
    EACH(m, ROWS) {
      Block surprise = block_of<QKV_DTYPE>(load_transposed(stage.v.across(0, top + 16 * m)));
      EACH(e, 8) surprise[e] -= recalled[m][e] * k_factor[e];
      add_product(written[m], Operand(surprise), solve);
    }
    EACH(m, ROWS) add_product(o[m], Operand(written[m]), Aqk);
    EACH(j, D / 16) {
      const PerColumn decay(stage.decay, j);
      const Right k_out = Right::load(stage.k_out, 16 * j);
      EACH(m, ROWS) {
        EACH(e, 8) S[m][j][e] *= decay[e];
        add_product(S[m][j], Operand(written[m]), k_out);
      }
    }
    EACH(m, ROWS) {
      EACH(e, 8) o[m][e] *= q_factor[e];
      store_transposed(stage.v.across(0, top + 16 * m), o[m].packed<QKV_DTYPE>());
    }
  }
};

DEVICE void consume(const Arguments& args, const Sequence& c, Shared& s, int warp) {
  Consumer consumer = {16 * Consumer::ROWS * warp};
  if (args.initial.numbers.data) {
    consumer.each_pair(args.initial, c, c.slot, [&](float* x, i64 i) { load_pair(args.initial, i, x); });
  }
  UNROLLED(1)
  for (u32 block = 0; 16 * int(block) < c.length; ++block) {
    Stage& stage = s.stages[block % STAGES];
    wait_for(stage.full, block / STAGES);
    consumer.step(stage);
    arrive(stage.empty);
  }
  const i64 target = args.in_place ? c.slot : c.index;
  if (args.final.numbers.data) {
    consumer.each_pair(args.final, c, target, [&](float* x, i64 i) { store_pair(args.final, i, x); });
  }
}
