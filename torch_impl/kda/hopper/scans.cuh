// What the warps of scans.cu share: its arguments and its shared memory.
#pragma once
#include "walk.cuh"
#include "wgmma.cuh"

struct Arguments {
  TensorMap q_in, k_out, W, Aqk, U, states, d_states, dD;  // D takes the place of U.
  const float* decay;
  Sequences sequences;
};

constexpr int KEY_PANELS = D / SIDE;
constexpr int TEAMS = SLICE / SIDE;  // of four warps, which take 64 channels of V together
constexpr int LOADING_WARP = 4 * TEAMS, STORING_WARP = LOADING_WARP + 1, THREADS = 128 * (TEAMS + 1);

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
      reading.set_up(1 + 32, 4 * TEAMS), writing.set_up(1, 4 * TEAMS);
      written.expect(4 * TEAMS), stored.expect(1);
    }
    finish_writing();
    sync_block();
  }
};
static_assert(sizeof(Shared<false>) <= SHARED_BYTES && sizeof(Shared<true>) <= SHARED_BYTES);
