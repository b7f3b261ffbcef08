// The two warps of scans.cu that move blocks between global and shared memory.
#pragma once
#include "scans.cuh"

template <int COUNT>
DEVICE void start_block_copy(Panel (&to)[COUNT], const TensorMap& blocks, int block, int left, Barrier& filled) {
  EACH(i, COUNT) start_panel_copy(to[i], blocks, block, 0, left + i * SIDE, filled);
}

// The rows past a sequence's end are another's, and may hold NaN. A bulk copy could not leave them out.
DEVICE void start_token_copy(Panel* to, Rows from) {
  EACH(i, C / 4)
    EACH(team, TEAMS) {
      const int row = 4 * i + lane() / 8, piece = 8 * team + lane() % 8;
      start_copy(to[team].piece(row, lane() % 8), from[row] + 16 * piece, from.count_from(row, piece) > 0);
    }
}

template <bool BACK>
DEVICE void load_for_reading(const Arguments& args, const Walk<BACK>& walk, Shared<BACK>& s, int step) {
  const int slot = step % s.SLOTS, block = walk.block(step);
  auto& to = s.for_reading[slot];
  Barrier& filled = s.reading.start_filling(step, sizeof(to) - BACK * sizeof(to.values));
  if (lane() == 0) {
    start_block_copy(to.keys, BACK ? args.k_out : args.W, block, 0, filled);
    if constexpr (BACK) start_panel_copy(to.Aqk, args.Aqk, block, 0, 0, filled);
    else start_block_copy(to.values, args.U, block, walk.first_value, filled);
  }
  if (BACK) start_token_copy(to.values, walk.d_o(step).right_of(walk.first_value));
  for (int key = 4 * lane(); key < D; key += 4 * 32)
    start_copy(s.decay[slot] + key, args.decay + i64(block) * KEYS + key, is_key(key));
  arrive_after_copies(filled);
}

template <bool BACK>
DEVICE void load_for_writing(const Arguments& args, const Walk<BACK>& walk, Shared<BACK>& s, int step) {
  auto& to = s.for_writing[step % s.SLOTS];
  Barrier& filled = s.writing.start_filling(step, sizeof(to));
  if (lane() == 0) {
    start_block_copy(to.keys, BACK ? args.W : args.k_out, walk.block(step), 0, filled);
    if constexpr (BACK) start_block_copy(to.q_in, args.q_in, walk.block(step), 0, filled);
  }
}

// The slices of V share the asking for what they all read. Nothing here changes a value.
template <bool BACK>
DEVICE void prefetch_step(const Arguments& args, const Walk<BACK>& walk, int step) {
  if (step >= walk.steps) return;
  const int block = walk.block(step);
  if (BACK)
    EACH(half, 2) prefetch(walk.d_o(step).right_of(walk.first_value)[32 * half + lane()]);  // Only step 0 can be short.
  if (lane() < 2) prefetch(args.decay + i64(block) * KEYS + walk.first_value % KEYS + 32 * lane());
  if (lane() > 0) return;
  prefetch_panel(BACK ? args.Aqk : args.U, block, 0, BACK ? 0 : walk.first_value);
  for (int key = walk.first_value; key < KEYS; key += VALUES) {
    prefetch_panel(args.k_out, block, 0, key), prefetch_panel(args.W, block, 0, key);
    if (BACK) prefetch_panel(args.q_in, block, 0, key);
  }
}

template <bool BACK>
DEVICE void load_chunks(const Arguments& args, const Walk<BACK>& walk, Shared<BACK>& s) {
  UNROLLED(1)
  for (int step = 0; step < walk.steps; ++step) {
    load_for_reading(args, walk, s, step), load_for_writing(args, walk, s, step);
    if (s.SLOTS == 1) prefetch_step(args, walk, step + 2);
  }
  end_copy_group();
  finish_copies<0>();
}

template <bool BACK>
DEVICE void store_results(const Arguments& args, const Walk<BACK>& walk, Shared<BACK>& s) {
  const TensorMap &states = BACK ? args.d_states : args.states, &rows = BACK ? args.dD : args.U;
  UNROLLED(1)
  for (int step = 0; step < walk.steps; ++step) {
    wait_for(s.written, step);
    if (lane() == 0) {
      EACH(team, TEAMS) {
        const int block = walk.block(step), value = walk.first_value + team * SIDE;
        EACH(i, KEY_PANELS) start_panel_store(states, block, value, i * SIDE, s.results.state[team][i]);
        start_panel_store(rows, block, 0, value, s.results.rows[team]);
      }
      end_store_group();
      finish_stores();
    }
    arrive(s.stored);
  }
}
