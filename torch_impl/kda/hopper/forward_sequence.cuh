// The arguments of forward.cu and relay.cu, and the tokens that a program takes.
#pragma once
#include "problem.cuh"

// The build defines PASS. A program takes a whole sequence, or one of its segments: see segments.py.
#define WHOLE 0
#define MAPS 1
#define REPLAY 2
constexpr bool OUTPUTS = PASS != MAPS;
// A segment's M is what becomes of the identity when no values are written. It follows B, as further channels of V.
constexpr int WIDTH = OUTPUTS ? VALUES : VALUES + D;
constexpr int SLICES = (WIDTH + SLICE - 1) / SLICE, SLICE_OF_V = OUTPUTS || SLICE < VALUES ? SLICE : VALUES;

struct Indices {  // int64 if `wide`, and else int32
  char* data;     // null if absent
  i64 stride, wide;
  DEVICE i64 operator[](i64 i) const { return wide ? ((i64*)data)[i * stride] : ((int*)data)[i * stride]; }
};
struct Segments {
  const i64* table;         // as for chunks in sequences.py, or null if each sequence has `each` segments
  i64 length, count, each;  // Each map is transposed, as the state is.
  float* added;
  char* carried;
  float* diagonal;
};
struct Arguments {
  Problem p;
  View o;
  State<INITIAL_DTYPE> initial;
  State<FINAL_DTYPE> final;
  Indices cu_seqlens, slots;
  const bool* has_initial_state;  // null if absent
  i64 pool_size, in_place;
#if PASS != WHOLE
  Segments segments;
#endif
};

// One sequence and head, and a slice of V. The tokens after the last packed sequence count as one more, of padding.
struct Sequence {
  i64 index, slot, batch, start;  // The slot is negative for padding.
  int length, head, key_head, first_value;
  int segment, earlier = 0, later = 0;  // its number among all segments, and how many of its sequence lie on each side

  DEVICE Sequence(const Arguments& args, u32 program) {
    const Problem& p = args.p;
    const u32 whole = program / SLICES;
    first_value = program % SLICES * SLICE;
    segment = whole / u32(p.HV), head = whole % u32(p.HV), key_head = u32(head) / u32(p.group);
    locate(args);
    slot = index == p.N ? -1 : args.slots.data ? args.slots[index] : index;
    if (args.slots.data && slot >= args.pool_size) slot = -1;
    if (args.in_place && length <= 0) slot = -1;  // Its slot may be a stale one, which another sequence is updating.
    // Nothing needs the last segment's map. The initial state takes its place, since the replay may overwrite that.
    if (PASS == MAPS && !later) length = 0;
  }

#if PASS == WHOLE
  DEVICE void locate(const Arguments& args) {
    const Problem& p = args.p;
    batch = index = segment, start = 0, length = int(p.T);
    if (!args.cu_seqlens.data) return;
    const auto bound = [&](i64 i) {
      const i64 x = i > p.N ? p.T : args.cu_seqlens[i];
      return x < 0 ? 0 : x < p.T ? x : p.T;
    };
    batch = 0, start = bound(index), length = int(bound(index + 1) - start);
  }
#else
  DEVICE void locate(const Arguments& args) {
    const Segments& all = args.segments;
    const i64 N = args.p.N;
    i64 end = args.p.T;
    if (all.table) {
      index = segment < all.count ? all.table[2 * (N + 1) + segment] : N;
      batch = 0, start = all.table[index], earlier = segment - int(all.table[N + 1 + index]);
      if (index < N) end = all.table[index + 1], later = int(all.table[N + 2 + index]) - segment - 1;
    } else {
      batch = index = segment / int(all.each), start = 0;
      earlier = segment % int(all.each), later = int(all.each) - earlier - 1;
    }
    start += earlier * all.length;
    length = int(end - start < all.length ? end - start : all.length);
  }
#endif

  DEVICE bool reads_state(const Arguments& args) const {
    return args.initial.numbers.data && (!args.has_initial_state || args.has_initial_state[index]);
  }
  // Whether this channel of the slice belongs to M.
  DEVICE bool carries(int channel) const { return !OUTPUTS && first_value + channel >= VALUES; }
  DEVICE i64 offset(Strides s, int of_head, int token) const {
    return batch * s.batch + (start + token) * s.token + of_head * s.head;
  }
  DEVICE Rows tokens(View x, int of_head, int first) const {
    return x.rows(offset(x.strides, of_head, first), length - first);
  }
  DEVICE Rows values(View x, int first) const { return tokens(x, head, first).right_of(first_value); }
};
