// The chunks that one program of a scan takes. The build defines SLICE, its channels of V, and the TOKENS of a chunk.
#pragma once
#include "views.cuh"

constexpr int SLICES = (VALUES + SLICE - 1) / SLICE;

// The sequences, and what they bring to either walk. For the table, see sequences.py.
struct Sequences {
  const i64* table;
  i64 N, T, HV;
  View d_o;
  State<FP32> initial, d_final, d_initial;

  DEVICE u32 programs_each_way() const { return N * HV * SLICES; }
};

// One direction's walk over one sequence and head, for a slice of V.
template <bool BACK>
struct Walk {
  const Sequences& all;
  i64 sequence, batch, start, length, first_chunk;
  int head, first_value, steps;

  DEVICE Walk(const Sequences& all, u32 program) : all(all) {
    first_value = program % SLICES * SLICE;
    head = program / SLICES % u32(all.HV), sequence = program / SLICES / u32(all.HV);
    if (const i64* table = all.table) {
      batch = 0, start = table[sequence], length = table[sequence + 1] - start;
      first_chunk = table[all.N + 1 + sequence];
    } else {
      batch = sequence, start = 0, length = all.T;
      first_chunk = sequence * ((length + TOKENS - 1) / TOKENS);
    }
    steps = uniform(int((length + TOKENS - 1) / TOKENS));
  }
  DEVICE int chunk(int step) const { return BACK ? steps - 1 - step : step; }
  DEVICE int block(int step) const { return int((first_chunk + chunk(step)) * all.HV + head); }  // in the scratch
  DEVICE Rows d_o(int step) const {                                                              // with all channels
    const Strides s = all.d_o.strides;
    const i64 before = i64(chunk(step)) * TOKENS;
    const i64 offset = batch * s.batch + (start + before) * s.token + head * s.head;
    return all.d_o.rows(offset, step ? TOKENS : int(length - before));
  }

  // x is a row of blocks of the transposed state. It starts at that channel of the slice, and at that key.
  template <int COUNT>
  DEVICE void load_first_state(Block (&x)[COUNT], int top, int left) const {
    each_entry(x, top, left, BACK ? all.d_final : all.initial, [](float& mine, float& given) { mine = given; });
  }
  template <int COUNT>
  DEVICE void store_last_state(Block (&x)[COUNT], int top, int left) const {
    if (BACK) each_entry(x, top, left, all.d_initial, [](float& mine, float& result) { result = mine; });
  }
  template <int COUNT, class Visit>
  DEVICE void each_entry(Block (&x)[COUNT], int top, int left, State<FP32> y, Visit visit) const {
    if (!y.numbers.data) return;
    EACH(j, COUNT)
      EACH(e, 8) {
        const int key = left + 16 * j + column_of(e), value = first_value + top + row_of(e);
        if (!is_key(key) || !is_value(value)) continue;
        visit(x[j][e], at<float>(y.numbers.data + 4 * y.index(sequence, head, key, value)));
      }
  }
};

// The barriers of the steps' blocks, which take these slots in turn.
template <int SLOTS>
struct Ring {
  Barrier filled[SLOTS], emptied[SLOTS];

  DEVICE void set_up(int fillers, int readers) {
    EACH(i, SLOTS) filled[i].expect(fillers), emptied[i].expect(readers);
  }
  DEVICE Barrier& start_filling(int step, u32 bytes) {
    if (step >= SLOTS) wait_for(emptied[step % SLOTS], step / SLOTS - 1);
    arrive_expecting(filled[step % SLOTS], bytes);
    return filled[step % SLOTS];
  }
  DEVICE void wait_until_filled(int step) { wait_for(filled[step % SLOTS], step / SLOTS); }
  DEVICE void release(int step) { arrive(emptied[step % SLOTS]); }
};
