// What the stages of grad_keys.cu share: its arguments, its shared memory and a warp's registers.
#pragma once
#include "frames.cuh"
#include "problem.cuh"

// The caller's own state, in fp32.
struct State {
  const float* data;  // null if absent
  i64 sequence, head, key, value;
};
struct Arguments {
  Problem p;
  View d_o, dq, dk, dg;  // dq and dk have a head for each value head
  Numbers<BETA_DTYPE> dbeta;
  State initial, d_final;
  char *states, *d_states, *D, *dR, *dAqk, *dAkk;  // The last two come mirrored about the diagonal.
  float *scalars, *decay, *dbeta_so_far, *gate_sums;
};

constexpr int WARPS = D / 16, THREADS = 32 * WARPS;
enum { BETA, Q, K, DIAGONAL };
struct Shared {
  Tile<C> q, k, g, d_o, dR, rows_D;
  Tile<D> S, dS;
  Tile<C, 2 * C> dAqk, dAkk;
  float factors[4][C];         // beta, the factors that scale q and k, and the diagonal of dAqk
  float partial[3][WARPS][C];  // a warp's share of dbeta, of q . dq and of k . dk
  float along[3][C];           // the multiples of raw q and k that the norm takes off their gradients
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One number for each of a lane's tokens in a block, by entry.
struct PerToken {
  Vec<float, 2> x[2];
  DEVICE PerToken(const float* all, int b)
      : x{at<Vec<float, 2>>(all + 16 * b + column_of(0)), at<Vec<float, 2>>(all + 16 * b + column_of(4))} {}
  DEVICE float operator[](int e) const { return x[e / 4][e % 2]; }
};
DEVICE int token_of(int e) { return e % 2 + e / 4 * 2; }  // which of a lane's four

DEVICE float sum_over_tokens(float x) {
  x += exchange(x, 1);
  return x + exchange(x, 2);
}

struct Warp {
  const Arguments& args;
  const Problem& p;
  const Chunk& c;
  Shared& s;
  const int left;  // its first channel

  Gate gates[2];
  float totals[BLOCKS][2], steps[BLOCKS][2];
  Block L[BLOCKS];                                          // see frames.cuh
  Words q_rows[BLOCKS], k_rows[BLOCKS], k_columns[BLOCKS];  // q and k as they read, and k as it is read
  Block dq[BLOCKS], dk[BLOCKS], dG[BLOCKS];                 // G is the running sum of the gates
  float dG_last[2];                                         // what reaches G's last row through the next state
  u32 steep;                                                // a bit for each block

  DEVICE int channel(int half) const { return left + row_of(2 * half); }
  DEVICE Words block_of(Tile<C>& tile, int b) const { return load_transposed(tile.across(16 * b, left)); }
  DEVICE bool exists(int b, int e) const { return 16 * b + column_of(e) < c.count; }
  DEVICE float& wide_entry(View x, int b, int e) const {
    return at<float>(c.tokens(x, c.head)[c.nearest(16 * b + column_of(e))], channel(half_holding(e)));
  }
  DEVICE Block raw_gates(int b) const {
    const Words narrow = WIDE_GATE ? Words{} : block_of(s.g, b);
    Block x;
    EACH(e, 8) x[e] = WIDE_GATE ? wide_entry(p.g, b, e) : entry(narrow, e);
    return x;
  }

  // Store x [2][token] of blocks b and b + 1, which a lane has summed over its two channels, as sums over the warp's.
  DEVICE void share(int which, int b, float* x) const {
    const int mine = lane() / 4;
    s.partial[which][left / 16][16 * (b + mine / 4) + column_of(mine % 2 + (mine & 2) * 2)] = sum_across_lanes<8, 4>(x);
  }

  // Registers are short, and the warp's own columns of the states are free once it has multiplied them.
  DEVICE Floats& spare(Tile<D>& tile, int b, int e) const { return at<Floats>(tile.across(32 * b + 4 * e, left)); }
  DEVICE void set_aside(Tile<D>& tile, int b, const Block& x) const {
    spare(tile, b, 0) = {x[0], x[1], x[2], x[3]}, spare(tile, b, 4) = {x[4], x[5], x[6], x[7]};
  }
  DEVICE Block take_back(Tile<D>& tile, int b) const {
    const Floats x = spare(tile, b, 0), y = spare(tile, b, 4);
    return {x[0], x[1], x[2], x[3], y[0], y[1], y[2], y[3]};
  }

  // grad_decays.cuh
  DEVICE Block running_sums(int b, float* total) const;
  DEVICE void sum_gates();
  DEVICE float exact_state_product(int key) const;
  DEVICE void through_state();
  DEVICE void through_decays();

  // grad_scores.cuh
  DEVICE void step(Block& x, int into) const;
  DEVICE void through_scores();
  DEVICE void through_scores_exactly(int b);

  // grad_inputs.cuh
  DEVICE void through_gates();
  DEVICE void share_for_norm(int which, Tile<C>& tile, const Block* gradient) const;
  DEVICE void through_norm(int which, Tile<C>& tile, const Block* gradient) const;
};
