// A consumer warp: it holds some rows of the transposed state [V, K] in registers, and walks over the blocks.
#pragma once
#include "forward.cuh"

// If they are ADJACENT, two keys of an fp32 state move in one access. Apart, each would fill only half of its sectors.
template <bool ADJACENT, int DTYPE>
DEVICE void load_pair(State<DTYPE> state, i64 i, float* x) {
  Vec<float, 2> both;
  if (ADJACENT && DTYPE == FP32) both = at<Vec<float, 2>>(state.numbers.data + 4 * i);
  else both = {state.numbers[i], state.numbers[i + state.key]};
  x[0] = both[0], x[1] = both[1];
}
template <bool ADJACENT, int DTYPE>
DEVICE void store_pair(State<DTYPE> state, i64 i, const float* x) {
  if (ADJACENT && DTYPE == FP32) at<Vec<float, 2>>(state.numbers.data + 4 * i) = {x[0], x[1]};
  else state.numbers.set(i, x[0]), state.numbers.set(i + state.key, x[1]);
}

template <int ROWS>  // of blocks
struct Consumer {
  const int top;  // its first channel in the slice of V
  Block S[ROWS][D / 16];

  // Call `visit` with this lane's entries of the state, two neighbouring keys at a time, and the first one's index.
  template <bool ADJACENT, int DTYPE, class Visit>
  DEVICE void each_pair(State<DTYPE> state, const Sequence& c, i64 slot, Visit visit) {
    if (ADJACENT) state.key = 1;  // The compiler can then fold the keys' offsets into the accesses.
    const i64 first = state.index(slot, c.head, column_of(0), c.first_value + top + row_of(0));
    EACH(j, D / 16)
      EACH(w, 4)
        EACH(m, ROWS) {
          const int key = 16 * j + w / 2 * 8, value = 16 * m + w % 2 * 8;
          if (!is_key(key) || !is_value(c.first_value + top + value)) continue;
          visit(S[m][j].x + 2 * w, first + key * state.key + value * state.value);
        }
  }
  template <bool ADJACENT, int DTYPE>
  DEVICE void load(State<DTYPE> state, const Sequence& c, i64 slot) {
    each_pair<ADJACENT>(state, c, slot, [&](float* x, i64 i) { load_pair<ADJACENT>(state, i, x); });
  }
  template <bool ADJACENT, int DTYPE>
  DEVICE void store(State<DTYPE> state, const Sequence& c, i64 slot) {
    each_pair<ADJACENT>(state, c, slot, [&](float* x, i64 i) { store_pair<ADJACENT>(state, i, x); });
  }

#if PASS != WHOLE
  DEVICE static State<FP32> added(const Arguments& args) {
    return {{(char*)args.segments.added}, args.p.HV * VALUES * D, VALUES * D, 1, D};
  }
#endif

#if PASS == MAPS
  DEVICE int column_of_M(const Sequence& c, int m, int e) const {
    return c.first_value + top - VALUES + 16 * m + row_of(e);
  }
  DEVICE void begin(const Arguments& args, const Sequence& c) {
    if (c.carries(top)) {
      EACH(m, ROWS)
        EACH(j, D / 16)
          EACH(e, 8) S[m][j][e] = column_of_M(c, m, e) == 16 * j + column_of(e);
    } else if (!(c.earlier && c.later) && c.reads_state(args)) {
      load<KEYS_ADJACENT>(args.initial, c, c.slot);
    }
  }
  DEVICE void end(const Arguments& args, const Sequence& c) {
    if (!c.carries(top)) return store<true>(added(args), c, c.segment);
    if (!(c.earlier && c.later)) return;
    const i64 block = c.segment * args.p.HV + c.head;
    EACH(m, ROWS)
      EACH(j, D / 16)
        EACH(w, 4) {
          const int column = column_of_M(c, m, 2 * w), key = 16 * j + column_of(2 * w);
          Vec<float, 2> x = {S[m][j][2 * w], S[m][j][2 * w + 1]};
          EACH(i, 2)
            if (key + i == column) args.segments.diagonal[block * D + column] = x[i], x[i] = 0;
          char* const row = args.segments.carried + (block * D + column) * (HALF ? 4 * D : 2 * D);
          if (HALF) at<Vec<float, 2>>(row, key / 2) = x;
          else at<u32>(row, key / 2) = pair(x[0], x[1]);
        }
  }
#else
  DEVICE void begin(const Arguments& args, const Sequence& c) {
#if PASS == REPLAY
    wait_for_the_kernel_before();  // The producers need no state, so they fill the stages while the maps are composed.
    load<true>(added(args), c, c.earlier ? c.segment - 1 : c.segment + c.later);
#else
    if (c.reads_state(args)) load<KEYS_ADJACENT>(args.initial, c, c.slot);
#endif
  }
  DEVICE void end(const Arguments& args, const Sequence& c) {
    if (args.final.numbers.data && !c.later) store<KEYS_ADJACENT>(args.final, c, args.in_place ? c.slot : c.index);
  }
#endif
};

// STEP advances the state by a stage's block, and leaves o in the place of v.
template <int ROWS, auto STEP, int STAGES>
DEVICE void consume(const Arguments& args, const Sequence& c, Stage (&stages)[STAGES], int warp) {
  Consumer<ROWS> consumer = {16 * ROWS * warp};
  consumer.begin(args, c);
  UNROLLED(1)
  for (u32 block = 0; 16 * int(block) < c.length; ++block) {
    Stage& stage = stages[block % STAGES];
    wait_for(stage.full, block / STAGES);
    STEP(consumer.S, consumer.top, stage, c.carries(consumer.top));
    arrive(stage.empty);
  }
  consumer.end(args, c);
}
