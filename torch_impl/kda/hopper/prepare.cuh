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
static_assert(D == 128 && VALUES % D == 0);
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
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Pairs packed(Floats x) { return {pair(x[0], x[1]), pair(x[2], x[3])}; }
DEVICE Floats widened(Pairs x) { return {half_of(x[0], 0), half_of(x[0], 1), half_of(x[1], 0), half_of(x[1], 1)}; }
DEVICE Floats widened(Words x) { return {as_float(x[0]), as_float(x[1]), as_float(x[2]), as_float(x[3])}; }
DEVICE Pairs times(Pairs x, Pairs y) { return {multiply_pairs(x[0], y[0]), multiply_pairs(x[1], y[1])}; }

template <class T>
DEVICE T channels(Rows x, int row) {
  return row < x.count ? at<T>(x[row], lane()) : T{};
}

struct Warp {
  const Arguments& args;
  const Problem& p;
  const Chunk& c;
  Shared& s;
  const int block, top;  // its block of tokens, and that block's first row

  DEVICE Rows tokens(View x, int head) const { return c.tokens(x, head).from(top); }
  DEVICE Rows scratch(char* x, int bytes = 2 * D) const { return c.scratch(x, bytes).from(top); }

  DEVICE int own_token() const { return top + lane() / 4 + lane() % 2 * 8; }

  // decays.cuh
  DEVICE void sum_gates(Floats* L, const Gate* gates) const;
  DEVICE void find_factors(float raw_strength) const;
  DEVICE bool decay_operands(const Floats* L) const;

  // scores.cuh
  DEVICE void score(Tile<C>& tile) const;
  DEVICE void score_exactly() const;
  DEVICE void finish_scores() const;

  // values.cuh
  DEVICE void scale_values() const;
  DEVICE void apply_inverse(const Words* inverse, Tile<C>& right, Rows out) const;
};
