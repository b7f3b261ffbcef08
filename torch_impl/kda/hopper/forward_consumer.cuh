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

template <int ROWS>  // of blocks
struct Consumer {
  const int top;  // its first channel in the slice of V
  Block S[ROWS][D / 16];

  // Call `visit` with this lane's entries of the state, two neighbouring keys at a time, and the first one's index.
  template <int DTYPE, class Visit>
  DEVICE void each_pair(State<DTYPE> state, const Sequence& c, i64 slot, Visit visit) {
    if (KEYS_ADJACENT) state.key = 1;  // The compiler can then fold the keys' offsets into the accesses.
    const i64 first = state.index(slot, c.head, column_of(0), c.first_value + top + row_of(0));
    EACH(j, D / 16)
      EACH(w, 4)
        EACH(m, ROWS) {
          const int key = 16 * j + w / 2 * 8, value = 16 * m + w % 2 * 8;
          visit(S[m][j].x + 2 * w, first + key * state.key + value * state.value);
        }
  }
};

// STEP advances the state by a stage's block, and leaves o in the place of v.
template <int ROWS, auto STEP, int STAGES>
DEVICE void consume(const Arguments& args, const Sequence& c, Stage (&stages)[STAGES], int warp) {
  Consumer<ROWS> consumer = {16 * ROWS * warp};
  if (c.reads_state(args)) {
    consumer.each_pair(args.initial, c, c.slot, [&](float* x, i64 i) { load_pair(args.initial, i, x); });
  }
  UNROLLED(1)
  for (u32 block = 0; 16 * int(block) < c.length; ++block) {
    Stage& stage = stages[block % STAGES];
    wait_for(stage.full, block / STAGES);
    STEP(consumer.S, consumer.top, stage);
    arrive(stage.empty);
  }
  const i64 target = args.in_place ? c.slot : c.index;
  if (args.final.numbers.data) {
    consumer.each_pair(args.final, c, target, [&](float* x, i64 i) { store_pair(args.final, i, x); });
  }
}
