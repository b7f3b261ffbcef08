// What the stages of grad_keys.cu share: its arguments, its shared memory and a warp's registers.
#pragma once
#include "frames.cuh"
#include "grad_operands.cuh"
#include "panels.cuh"

constexpr bool WGMMA = !HALF && D == 128;  // whether four warps make the sums over V together
// Whether the kernel itself goes back through the solve. With several slices of V, that is slower than grad_values.py.
constexpr bool SOLVES = WGMMA && VALUES == D;

struct Arguments {
  Problem p;
  const i64* table;
  View d_o, dq, dk, dv, dg;  // dq and dk have a head for each value head
  Numbers<BETA_DTYPE> dbeta;
  State<FP32> initial, d_final;
  char *states, *d_states, *D, *dR;  // If it SOLVES, dR comes as dD.
  float *scalars, *decay;
  char *inverse, *Akk;              // if it SOLVES
  char *dAqk, *dAkk;                // if it does not, mirrored about the diagonal
  float* dbeta_so_far;              // likewise
  float *units, *d_units, *shares;  // for fp16 inputs: see scaled.py
  float* gate_sums;
};

constexpr int WARPS = D / 16, THREADS = 32 * WARPS;
constexpr int TURNS = 4 * C / THREADS;  // in which the threads go over four numbers of each token
enum { BETA, Q, K, DIAGONAL };
enum { S_DO, S_DR, DS_D, S_DS };  // the sums over V
struct Shared {
  Panel<D, C> d_o, dR, rows_D;
  Tile<C> q, k;
  Tile<C, GATE_BYTES> g;  // and then dg
  Tile<2 * C> S, dS;      // D rows of each, and room for what `set_aside` keeps
  Tile<C, SCORE_BYTES> dAqk, dAkk;
  float factors[4][C];         // beta, the factors that scale q and k, and the diagonal of dAqk
  float partial[3][WARPS][C];  // a warp's share of dbeta, of q . dq and of k . dk
  float along[3][C];           // dbeta so far, and the multiples of raw q and k that the norm takes off their gradients
  float raw_strength[C];
  Chunk chunk;  // Registers are too short to keep it from the loads to the stores.
  u32 shares[4][HALF ? D / 2 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE int token_of(int e) { return e % 2 + e / 4 * 2; }  // which of a lane's four

// A row of blocks += x y^T, for 16 columns of y from `left` on. See `start_product`.
DEVICE void start_products(Block* row, Words x, const Panel<D, C>& y, int left) {
  EACH(h, 2) start_product(row[2 * h].x, row[2 * h + 1].x, x, y.columns(left, 32 * h));
}
DEVICE void pin_all(Block* row) {
  EACH(b, BLOCKS) pin(row[b].x);
}

struct Warp {
  const Arguments& args;
  const Problem& p;
  const Chunk& c;
  Shared& s;
  const int left;  // its first channel

  Gate gates[2];
  float totals[BLOCKS][2], steps[BLOCKS][2];
  Block L[BLOCKS];                                            // see frames.cuh
  Decayed q_rows[BLOCKS], k_rows[BLOCKS], k_columns[BLOCKS];  // q and k as they read, and k as it is read
  Block dq[BLOCKS], dk[BLOCKS], dG[BLOCKS];                   // G is the running sum of the gates
  float dG_last[2];                                           // what reaches G's last row through the next state
  u32 steep;                                                  // a bit for each block

  DEVICE int channel(int half) const { return left + row_of(2 * half); }
  DEVICE Block raw(Tile<C>& tile, int b) const {
    return block_of<QKV_DTYPE>(load_transposed(tile.across(16 * b, left)));
  }
  DEVICE const float* shares(int sum) const { return args.shares + (c.block * 4 + sum) * (VALUES + 2); }
  DEVICE bool exists(int b, int e) const { return 16 * b + column_of(e) < c.count; }
  DEVICE float& wide_gate(int b, int e) const {
    return at<float>(s.g.rows[16 * b + column_of(e)], channel(half_holding(e)));
  }
  DEVICE Block raw_gates(int b) const {
    if (!WIDE_GATE) return block_of<G_DTYPE>(load_transposed(s.g.across(16 * b, left)));
    Block x;
    EACH(e, 8) x[e] = wide_gate(b, e);
    return x;
  }

  // Store x [2][token] of blocks b and b + 1, which a lane has summed over its two channels, as sums over the warp's.
  DEVICE void share(int which, int b, float* x, bool adds = false) const {
    const int mine = lane() / 4;
    const int token = 16 * (b + mine / 4) + column_of(mine % 2 + (mine & 2) * 2);
    float& sum = s.partial[which][left / 16][token];
    sum = sum_across_lanes<8, 4>(x) + (adds ? sum : 0);
  }

  // Registers are short, and the warp's own columns of the states are free once it has multiplied them.
  DEVICE Floats& spare(Tile<2 * C>& tile, int b, int e) const { return at<Floats>(tile.across(32 * b + 4 * e, left)); }
  DEVICE void set_aside(Tile<2 * C>& tile, int b, const Block& x) const {
    spare(tile, b, 0) = {x[0], x[1], x[2], x[3]}, spare(tile, b, 4) = {x[4], x[5], x[6], x[7]};
  }
  DEVICE Block take_back(Tile<2 * C>& tile, int b) const {
    const Floats x = spare(tile, b, 0), y = spare(tile, b, 4);
    return {x[0], x[1], x[2], x[3], y[0], y[1], y[2], y[3]};
  }

  // grad_loading.cuh
  DEVICE void begin_with_the_solve(float* state_product);
  DEVICE void start_loading_values(int first) const;
  DEVICE void begin_after_the_solve(float* state_product);

  // grad_values.cuh
  DEVICE void through_inverse();

  // grad_decays.cuh
  DEVICE Block running_sums(int b, float* total) const;
  DEVICE void sum_gates();
  DEVICE float exact_state_product(int key, int first) const;
  DEVICE Block state_products();
  DEVICE Block state_products_alone();
  DEVICE void through_state(int first, float* state_product);
  DEVICE void leave_units();
  DEVICE void settle(int b);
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
