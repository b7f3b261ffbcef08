// What the stages of prepare.cu share: its arguments, its shared memory and a warp's place.
#pragma once
#include "frames.cuh"
#include "problem.cuh"
#include "solve.cuh"

struct Arguments {
  Problem p;
  const i64* table;
  char *q_in, *k_in, *k_out, *W, *U, *Aqk, *decay, *scalars, *Akk, *inverse, *g;  // as in `Prepared`
  i64 keep;
};
static_assert(D == 128 && !(HALF && PADDED));
enum { FOR_FORWARD, FOR_BACKWARD, FOR_TRACE };

using Pairs = Vec<u32, 2>;  // a lane's four channels of one token
using RawGates = Vec<u32, WIDE_GATE ? 4 : 2>;
struct alignas(16) Factors {
  float beta, q, k;
};
struct Shared {
  Tile<C> q, k;
  union {
    Tile<C, 32 * sizeof(RawGates)> g;
    struct {
      Tile<C> columns, k_in;  // `columns` is k as it is read
    } decayed;
  };
  Floats totals[BLOCKS][32];  // of the gates
  Pairs steps[BLOCKS][32];    // 2^Frame::step
  Factors factors[C];
};
// The scores' operands need the range of bf16. For fp16 inputs, each has a second part: what its rounding left out.
constexpr int PARTS = HALF ? 2 : 1;
struct Rests {  // They follow `Shared`. That of q is where k_in will be.
  Tile<C> k, columns;
};
static_assert(sizeof(Shared) + HALF * sizeof(Rests) <= SHARED_BYTES);

template <int DTYPE = BF16>
DEVICE Pairs packed(Floats x, float lift = 1) {
  return {pair_in<DTYPE>(x[0] * lift, x[1] * lift), pair_in<DTYPE>(x[2] * lift, x[3] * lift)};
}
template <int DTYPE>
DEVICE Floats widened(Pairs x) {
  return {half_of<DTYPE>(x[0], 0), half_of<DTYPE>(x[0], 1), half_of<DTYPE>(x[1], 0), half_of<DTYPE>(x[1], 1)};
}
template <int DTYPE>
DEVICE Floats widened(Words x) {
  return {as_float(x[0]), as_float(x[1]), as_float(x[2]), as_float(x[3])};
}
// x y as part of a block that goes out.
DEVICE Pairs times(Floats x, Floats y) {
  if (!HALF) return {multiply_pairs(packed(x)[0], packed(y)[0]), multiply_pairs(packed(x)[1], packed(y)[1])};
  EACH(d, 4) x[d] *= y[d] * BLOCK_LIFT;
  return packed<FP16>(x);
}

template <class T>
DEVICE T channels(Rows x, int row) {
  return row < x.count && is_key(4 * lane()) ? at<T>(x[row], lane()) : T{};
}

struct Warp {
  const Arguments& args;
  const Problem& p;
  const Chunk& c;
  Shared& s;
  const int block, top;  // its block of tokens, and that block's first row

  DEVICE Rows tokens(View x, int head) const { return c.tokens(x, head).from(top); }
  DEVICE Rows scratch(char* x, int bytes = 2 * KEYS) const { return c.scratch(x, bytes).from(top); }

  DEVICE Rests& rests() const { return at<Rests>(&s + 1); }
  DEVICE int own_token() const { return top + lane() / 4 + lane() % 2 * 8; }

  // decays.cuh
  DEVICE void sum_gates(Floats* L, const Gate* gates) const;
  DEVICE void find_factors(float raw_strength) const;
  DEVICE bool decay_operands(const Floats* L, Pairs* k_in) const;

  // scores.cuh
  DEVICE void score(Tile<C>& tile, Tile<C>& rest) const;
  DEVICE void score_exactly() const;
  DEVICE void finish_scores() const;

  // values.cuh
  DEVICE void scale_values() const;
  DEVICE void sum_products(Block* sums, const Words* inverse, Tile<C>& right) const;
  DEVICE void apply_inverse(const Words* inverse, Tile<C>& right, Rows out) const;
  DEVICE void solve_values(const Words* inverse, int left) const;
};
