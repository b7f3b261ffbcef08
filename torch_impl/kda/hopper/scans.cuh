// What the warps of scans.cu share: its arguments, the chunks that a program takes, and its shared memory.
#pragma once
#include "views.cuh"
#include "wgmma.cuh"

struct Arguments {
  TensorMap q_in, k_out, W, Aqk, U, states, d_states, dD;  // D takes the place of U.
  const float* decay;
  const i64* table;
  i64 N, T, HV;
  View d_o;
  State<FP32> initial, d_final, d_initial;
};

constexpr int KEY_PANELS = D / SIDE, SLICES = (VALUES + SLICE - 1) / SLICE;
constexpr int TEAMS = SLICE / SIDE;  // of four warps, which take 64 channels of V together
constexpr int LOADING_WARP = 4 * TEAMS, STORING_WARP = LOADING_WARP + 1, THREADS = 128 * (TEAMS + 1);

// One direction's walk over one sequence and head, for a slice of V. For the table, see sequences.py.
template <bool BACK>
struct Walk {
  const Arguments& args;
  i64 sequence, batch, start, length, first_chunk;
  int head, first_value, steps;

  DEVICE Walk(const Arguments& args, u32 program) : args(args) {
    first_value = program % SLICES * SLICE;
    head = program / SLICES % u32(args.HV), sequence = program / SLICES / u32(args.HV);
    if (const i64* table = args.table) {
      batch = 0, start = table[sequence], length = table[sequence + 1] - start;
      first_chunk = table[args.N + 1 + sequence];
    } else {
      batch = sequence, start = 0, length = args.T;
      first_chunk = sequence * ((length + C - 1) / C);
    }
    steps = uniform(int((length + C - 1) / C));
  }
  DEVICE int chunk(int step) const { return BACK ? steps - 1 - step : step; }
  DEVICE int block(int step) const { return int((first_chunk + chunk(step)) * args.HV + head); }  // in the scratch
  DEVICE Rows d_o(int step) const {
    const Strides s = args.d_o.strides;
    const i64 before = i64(chunk(step)) * C, offset = batch * s.batch + (start + before) * s.token + head * s.head;
    return args.d_o.rows(offset, step ? C : int(length - before)).right_of(first_value);
  }
};

// A step has two phases: it reads the state, and then it writes it. The blocks of each phase come and go by themselves,
// so that loads overlap with work even if there is room for one step only.
// `values` is U in the forward walk, and the gradient of o in the backward one.
template <bool BACK>
struct ForReading {
  Panel keys[KEY_PANELS], values[TEAMS];  // `keys` is W
};
template <>
struct ForReading<true> {
  Panel keys[KEY_PANELS], values[TEAMS], Aqk;  // `keys` is k_out
};
template <bool BACK>
struct ForWriting {
  Panel keys[KEY_PANELS];  // k_out
};
template <>
struct ForWriting<true> {
  Panel keys[KEY_PANELS], q_in[KEY_PANELS];  // `keys` is W
};
// What a step leaves: the state that it starts from, and D. In the backward walk, their gradients.
struct Results {
  Panel state[TEAMS][KEY_PANELS], rows[TEAMS];
};

// The barriers of one phase's blocks, which take these slots in turn.
template <int SLOTS>
struct Ring {
  Barrier filled[SLOTS], emptied[SLOTS];

  DEVICE void set_up(int fillers) {
    EACH(i, SLOTS) filled[i].expect(fillers), emptied[i].expect(4 * TEAMS);
  }
  DEVICE Barrier& start_filling(int step, u32 bytes) {
    if (step >= SLOTS) wait_for(emptied[step % SLOTS], step / SLOTS - 1);
    arrive_expecting(filled[step % SLOTS], bytes);
    return filled[step % SLOTS];
  }
  DEVICE void wait_until_filled(int step) { wait_for(filled[step % SLOTS], step / SLOTS); }
  DEVICE void release(int step) { arrive(emptied[step % SLOTS]); }
};

template <bool BACK>
struct Shared {
  static constexpr int A_STEP = sizeof(ForReading<BACK>) + sizeof(ForWriting<BACK>) + 4 * D;
  static constexpr int ROOM = (SHARED_BYTES - sizeof(Results) - 1024) / A_STEP, SLOTS = ROOM < 4 ? ROOM : 4;
  ForReading<BACK> for_reading[SLOTS];
  ForWriting<BACK> for_writing[SLOTS];
  Results results;
  alignas(16) float decay[SLOTS][D];  // It comes with the blocks for reading.
  Ring<SLOTS> reading, writing;
  Barrier written, stored;

  DEVICE void set_up() {
    if (threadIdx.x == 0) {
      reading.set_up(1 + 32), writing.set_up(1);
      written.expect(4 * TEAMS), stored.expect(1);
    }
    finish_writing();
    sync_block();
  }
};
static_assert(sizeof(Shared<false>) <= SHARED_BYTES && sizeof(Shared<true>) <= SHARED_BYTES);
