// What producers and consumers share: the arguments, a program's sequence, and the stages in shared memory.
#pragma once
#include "operands.cuh"
#include "panels.cuh"

struct Indices {  // int64 if `wide`, and else int32
  char* data;     // null if absent
  i64 stride, wide;
  DEVICE i64 operator[](i64 i) const { return wide ? ((i64*)data)[i * stride] : ((int*)data)[i * stride]; }
};
struct Arguments {
  Problem p;
  View o;
  State<INITIAL_DTYPE> initial;
  State<FINAL_DTYPE> final;
  Indices cu_seqlens, slots;
  const bool* has_initial_state;  // null if absent
  i64 pool_size, in_place;
};

// One sequence and head, and a slice of V. The tokens after the last packed sequence count as one more, of padding.
struct Sequence {
  i64 index, slot, batch, start;  // The slot is negative for padding.
  int length, head, key_head, first_value;

  DEVICE Sequence(const Arguments& args, u32 program) {
    const Problem& p = args.p;
    const u32 whole = program / (VALUES / SLICE);
    first_value = program % (VALUES / SLICE) * SLICE;
    index = whole / u32(p.HV), head = whole % u32(p.HV), key_head = u32(head) / u32(p.group);
    slot = index == p.N ? -1 : args.slots.data ? args.slots[index] : index;
    if (args.slots.data && slot >= args.pool_size) slot = -1;
    batch = index, start = 0, length = int(p.T);
    if (args.cu_seqlens.data) {
      const auto bound = [&](i64 i) {
        const i64 x = i > p.N ? p.T : args.cu_seqlens[i];
        return x < 0 ? 0 : x < p.T ? x : p.T;
      };
      batch = 0, start = bound(index), length = int(bound(index + 1) - start);
    }
    if (args.in_place && length <= 0) slot = -1;  // Its slot may be a stale one, which another sequence is updating.
  }
  DEVICE bool reads_state(const Arguments& args) const {
    return args.initial.numbers.data && (!args.has_initial_state || args.has_initial_state[index]);
  }
  DEVICE i64 offset(Strides s, int of_head, int token) const {
    return batch * s.batch + (start + token) * s.token + of_head * s.head;
  }
  DEVICE Rows tokens(View x, int of_head, int first) const {
    return {x.data + offset(x.strides, of_head, first), x.strides.token, length - first};
  }
  DEVICE Rows values(View x, int first) const { return tokens(x, head, first).right_of(first_value); }
};

// With L the running sum of the gates in a block, to base 2, a token reads with 2^(L + LIFT). Without the lift, that
// would come close to underflow in a block that is not yet steep.
constexpr float LIFT = 32, LIFTED = 0x1p32f;

#if CLUSTER > 1  // relay.cu
template <int COLUMNS>
using Keys = Panel<COLUMNS>;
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
  Tile<16, 2 * SLICE> v;  // and then o
  Barrier full, empty;
};

constexpr int THREADS = 384;
template <class T, int MOST, int ROOM = (SHARED_BYTES - 4 * D) / sizeof(T)>
constexpr int FITTING = ROOM < MOST ? ROOM : MOST;  // beside dt_bias

DEVICE void clear_outputs(const Arguments& args, const Sequence& c) {
  constexpr int PIECES = SLICE / 8;
  const Rows o = c.values(args.o, 0);
  for (int row = threadIdx.x / PIECES; row < o.count; row += THREADS / PIECES) {
    at<Words>(o[row], threadIdx.x % PIECES) = {};
  }
}
