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
      start_copy(&to[team].piece(row, lane() % 8), from[row] + 16 * piece, from.count_from(row, piece) > 0);
    }
}

template <bool BACK>
DEVICE void load_chunks(const Walk<BACK>& walk, Shared<BACK>& s) {
  constexpr int STAGES = Shared<BACK>::STAGES;
  const Arguments& args = walk.args;
  UNROLLED(1)
  for (int step = 0; step < walk.steps; ++step) {
    const int slot = step % STAGES, block = walk.block(step);
    auto& stage = s.stages[slot];
    Barrier& filled = s.filled[slot];
    if (step >= STAGES) wait_for(s.emptied[slot], step / STAGES - 1);
    arrive_expecting(filled, sizeof(stage) - BACK * sizeof(stage.values));
    if (lane() == 0) {
      start_block_copy(stage.k_out, args.k_out, block, 0, filled);
      start_block_copy(stage.W, args.W, block, 0, filled);
      if constexpr (BACK) {
        start_block_copy(stage.q_in, args.q_in, block, 0, filled);
        start_panel_copy(stage.Aqk, args.Aqk, block, 0, 0, filled);
      } else {
        start_block_copy(stage.values, args.U, block, walk.first_value, filled);
      }
    }
    if (BACK) start_token_copy(stage.values, walk.d_o(step));
    if (const int key = 4 * lane(); key < D)
      start_copy(s.decay[slot] + key, args.decay + i64(block) * KEYS + key, is_key(key));
    arrive_after_copies(filled);
  }
  end_copy_group();
  finish_copies<0>();
}

template <bool BACK>
DEVICE void store_results(const Walk<BACK>& walk, Shared<BACK>& s) {
  const TensorMap &states = BACK ? walk.args.d_states : walk.args.states, &rows = BACK ? walk.args.dD : walk.args.U;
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
