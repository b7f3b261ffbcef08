// What producers and consumers share: the stages in shared memory.
#pragma once
#include "forward_sequence.cuh"
#include "operands.cuh"
#include "panel.cuh"

// With L the running sum of the gates in a block, to base 2, a token reads with 2^(L + LIFT). Without the lift, that
// would come close to underflow in a block that is not yet steep.
constexpr float LIFT = 32, LIFTED = 0x1p32f;

#if CLUSTER > 1  // relay.cu
template <int COLUMNS>
using Keys = Strips<COLUMNS, 32>;
#else
template <int COLUMNS>
using Keys = Tile<32, 2 * COLUMNS>;
#endif

// One block of 16 tokens. q and k stay raw but for their decays: the norm and beta are in the factors and the solve.
struct Prepared {
  Keys<D> kq[PARTS];      // k above q: at first raw, and then as they read
  Keys<64> k_out[PARTS];  // k decayed to the block's end, with each run of 32 channels transposed
  alignas(16) float decay[D], q_factor[16], k_factor[16], strength[16];
  union {
    Tile<16, GATE_BYTES> g;
    struct {
      Tile<16, 32> solve[PARTS], Aqk[PARTS];
      Tile<16, 64> A;  // No consumer reads from here on.
    } small;
  };
};
struct Stage : Prepared {
  Tile<16, 2 * SLICE_OF_V> v;  // and then o
  Barrier full, empty;
};

constexpr int THREADS = 384;
template <class T, int MOST, int ROOM = (SHARED_BYTES - 4 * D) / sizeof(T)>
constexpr int FITTING = ROOM < MOST ? ROOM : MOST;  // beside dt_bias

DEVICE void clear_outputs(const Arguments& args, const Sequence& c) {
  if (!OUTPUTS) return;
  constexpr int PIECES = SLICE / 8;
  const Rows o = c.values(args.o, 0);
  for (int row = threadIdx.x / PIECES; o.count_from(row, threadIdx.x % PIECES) > 0; row += THREADS / PIECES) {
    at<Words>(o[row], threadIdx.x % PIECES) = {};
  }
}
