// What the stages of grad_keys.cu share: its arguments, its shared memory and a warp's registers.
#pragma once
#include "frames.cuh"
#include "grad_operands.cuh"
#include "panel.cuh"

constexpr bool WGMMA = !HALF && D == 128;  // whether four warps make the sums over V together
// Whether the kernel itself goes back through the solve. With several slices of V, that is slower than grad_values.py.
constexpr bool SOLVES = WGMMA && VALUES <= D;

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
  i64 blocks, programs;
};

constexpr int WARPS = D / 16, THREADS = 32 * WARPS;
constexpr int TURNS = 4 * C / THREADS;       // in which the threads go over four numbers of each token
constexpr int MOST_CHUNKS = SOLVES ? 8 : 1;  // that a program takes, one after another
enum { BETA, Q, K, DIAGONAL };
enum { S_DO, S_DR, DS_D, S_DS };  // the sums over V
struct Shared {
  Strips<D, C> d_o, dR, rows_D;
  Tile<C> q, k;
  Tile<SOLVES ? C : 1> v;  // and then dv
  Tile<C, GATE_BYTES> g;   // and then dg
  Tile<2 * C> S, dS;       // D rows of each, and room for what `set_aside` keeps
  Tile<C, SCORE_BYTES> dAqk, dAkk;
  float factors[4][C];         // beta, the factors that scale q and k, and the diagonal of dAqk
  float partial[3][WARPS][C];  // a warp's share of dbeta, of q . dq and of k . dk
  float along[3][C];           // dbeta so far, and the multiples of raw q and k that the norm takes off their gradients
  float raw_strength[C];
  // Registers are too short to hold these, or even an index. Past the program's last chunk, they have no tokens.
  Chunk chunk, next, later[MOST_CHUNKS];
  int taken;  // of the later ones
  u32 shares[4][HALF ? D / 2 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE float* decay_in(Shared& s) { return &at<float>(s.along + Q); }  // in its last two rows, until `gather`
DEVICE int channel(int half) { return threadIdx.x / 32 * 16 + row_of(2 * half); }  // one of a lane's two
// Whether entry e of block b is among the first `count` tokens.
DEVICE bool exists(int b, int e, int count) { return 16 * b + columns_on(e) < count - column_of(0); }
DEVICE int token_of(int e) { return e % 2 + e / 4 * 2; }  // which of a lane's four

struct Scalars;
struct Warp {
  const Arguments& args;
  const Problem& p;
  const Chunk& c;
  Shared& s;
  const int left;  // its first channel

  float totals[BLOCKS][2];
  Block L[BLOCKS];                                            // see frames.cuh
  Decayed q_rows[BLOCKS], k_rows[BLOCKS], k_columns[BLOCKS];  // q and k as they read, and k as it is read
  Block dq[BLOCKS], dk[BLOCKS], dG[BLOCKS];                   // G is the running sum of the gates
  u32 steep;                                                  // a bit for each block

  DEVICE Block raw(Tile<C>& tile, int b) const {
    return block_of<QKV_DTYPE>(load_transposed(tile.across(16 * b, left)));
  }
  DEVICE const float* shares(int sum) const { return args.shares + (c.block * 4 + sum) * (VALUES + 2); }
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

  // A register that spills comes back only after all copies that are under way. So these numbers of each channel wait
  // in the warp's shares for the norm, which are found last. G's last row gets those of the state and of k_out.
  enum { A_LOG, BIAS, THROUGH_STATE, THROUGH_K_OUT, STEPS };
  DEVICE float& kept(int what, int half) const {
    return s.partial[Q + what / 4][left / 16][what % 4 * 16 + row_of(2 * half)];
  }
  DEVICE Gate gate(int half) const { return {kept(A_LOG, half), kept(BIAS, half), float(p.lower_bound)}; }

  // Registers are short, and the warp's own columns of the states are free once it has multiplied them. So are the
  // pieces of do and D that this thread will load again.
  enum Spare { DECAYS, GROWTHS, DQ };
  DEVICE Floats& spare(Spare what, int b, int half) const {
    if (what != DQ) return at<Floats>((what == DECAYS ? s.S : s.dS).across(32 * b + 16 * half, left));
    constexpr int PIECES = D / 8;
    return at<Floats>((half ? s.d_o : s.rows_D).piece(threadIdx.x / PIECES + 16 * b, threadIdx.x % PIECES));
  }
  DEVICE void set_aside(Spare what, int b, const Block& x) const {
    EACH(half, 2) spare(what, b, half) = four_of(x, half);
  }
  DEVICE Block take_back(Spare what, int b) const { return joined(spare(what, b, 0), spare(what, b, 1)); }

  // grad_loading.cuh
  DEVICE void begin_with_the_solve(const Scalars& numbers, float* state_product);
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
