// What the stages of prepare.cu share: its arguments, its shared memory and a warp's place.
#pragma once
#define FEWEST_CHANNELS 128  // A lane takes four.
#include "frames.cuh"
#include "problem.cuh"
#include "solve.cuh"

struct Arguments {
  Problem p;
  const i64* table;
  char *q_in, *k_in, *k_out, *W, *U, *Aqk, *decay, *scalars, *Akk, *inverse, *g;  // as in `Prepared`
  i64 keep;
  float* units;  // for fp16 inputs
};
static_assert(D == 128);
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
enum { Q_IN, K_OUT, AQK, W, INVERSE, K_IN };  // The blocks that have units, as in scaled.py. k_in does not go out.
struct Rests {                                // They follow `Shared`. That of q is where k_in will be.
  Tile<C> k, columns;
  Floats largest[K_IN + 1];  // of each block, by warp
};
static_assert(sizeof(Shared) + HALF * sizeof(Rests) <= SHARED_BYTES);

template <int DTYPE = BF16>
DEVICE Pairs packed(Floats x) {
  return {pair_in<DTYPE>(x[0], x[1]), pair_in<DTYPE>(x[2], x[3])};
}
template <int DTYPE>
DEVICE Floats widened(Pairs x) {
  return {half_of<DTYPE>(x[0], 0), half_of<DTYPE>(x[0], 1), half_of<DTYPE>(x[1], 0), half_of<DTYPE>(x[1], 1)};
}
template <int DTYPE>
DEVICE Floats widened(Words x) {
  return {as_float(x[0]), as_float(x[1]), as_float(x[2]), as_float(x[3])};
}
DEVICE Floats operator*(Floats x, Floats y) { return {x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]}; }
DEVICE Floats operator*(Floats x, float y) { return x * Floats{y, y, y, y}; }
// x y in bf16.
DEVICE Pairs times(Floats x, Floats y) {
  return {multiply_pairs(packed(x)[0], packed(y)[0]), multiply_pairs(packed(x)[1], packed(y)[1])};
}

// In fp16, a lane holds its part of q_in, k_in and k_out until all warps have found their largest entries.
struct Decayed {
  Floats q[16], k[16], columns[16];  // the operands of the scores
  Floats start, end;                 // q_in is q start, k_in is k start with no beta, and k_out is columns end.
};

// A warp's rows of the inverse, as the left operand of W and U. In fp16 they are times beta, since beta v could
// overflow.
struct Solver {
  Words blocks[BLOCKS];
  float unit;
};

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

  // units.cuh
  DEVICE void report(int which, Floats largest) const;
  DEVICE float unit(int which) const;
  DEVICE float lift(int which) const;
  DEVICE void store_units() const;

  // decays.cuh
  DEVICE void sum_gates(Floats* L, const Gate* gates) const;
  DEVICE void find_factors(float raw_strength) const;
  DEVICE bool decay_operands(const Floats* L, Decayed& held) const;
  DEVICE void store_in_units(const Decayed& held, Pairs* k_in) const;

  // scores.cuh
  DEVICE void score(Tile<C>& tile, Tile<C>& rest) const;
  DEVICE void score_exactly() const;
  DEVICE void finish_scores(Floats (&held)[8]) const;
  DEVICE void store_scores(int step, Floats Aqk) const;

  // values.cuh
  DEVICE void store_inverse(const Block* inverse) const;
  DEVICE Solver solver(const Block* inverse) const;
  DEVICE void scale_values() const;
  DEVICE void sum_products(Block* sums, const Solver& left, Tile<C>& right) const;
  DEVICE void store_sums(Rows out, const Block* sums, float lift) const;
  DEVICE void solve_keys(const Solver& solver) const;
  DEVICE void solve_values(const Solver& solver, int left) const;
};
