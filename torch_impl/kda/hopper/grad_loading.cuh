// The first half of grad_keys.cu: its loads, and the products that sum over V. It comes in two forms. Each leaves the
// gates summed, the tiles of q, k, dAqk and dAkk filled, and the results of `through_state` in the warps' registers.
#pragma once
#include "grad_decays.cuh"
#include "grad_values.cuh"

// A thread's numbers of one token, on their way to shared memory.
struct Scalars {
  float factors[TURNS], diagonal, dbeta, raw_strength;

  DEVICE static int which(int turn) { return int(turn * THREADS + threadIdx.x) / C; }
  DEVICE Scalars(Warp& warp) {
    const Arguments& args = warp.args;
    const Chunk& c = warp.c;
    const int token = threadIdx.x % C;
    EACH(turn, TURNS) factors[turn] = args.scalars[(c.block * 3 + which(turn) % 3) * C + token];
    diagonal = SOLVES ? 0 : Numbers<SCORE_DTYPE>{c.scratch(args.dAqk, SCORE_BYTES)[token]}[token];
    dbeta = SOLVES ? 0 : args.dbeta_so_far[c.block * C + token];
    raw_strength = raw_beta(args.p, c, token);
    EACH(h, 2) warp.gates[h] = Gate(args.p, c.head, warp.channel(h));
    EACH(h, 2) warp.dG_last[h] = args.decay[c.block * D + warp.channel(h)];
    sync_warp();  // ptxas would put those loads off until the copies have arrived.
  }
  DEVICE void store(Shared& s) const {
    const int token = threadIdx.x % C;
    EACH(turn, TURNS) s.factors[which(turn)][token] = which(turn) == DIAGONAL ? diagonal : factors[turn];
    if (threadIdx.x >= C) return;
    s.raw_strength[token] = raw_strength;
    if (!SOLVES) s.along[BETA][token] = dbeta;
  }
};

// Wait for the copies of all threads, except their latest groups.
template <int PENDING, bool FOR_WGMMA = false>
DEVICE void await_tiles() {
  finish_copies<PENDING>();
  if (FOR_WGMMA) finish_writing();
  sync_block();
}

// The blocks whose products sum over V come D of its channels at a time, from `first` on.
template <class Target>
DEVICE void start_loading_block(Target& target, const Chunk& c, char* blocks, int first = 0) {
  start_loading<THREADS, C>(target, 0, c.scratch(blocks, 2 * VALUES).right_of(first));
}
DEVICE void start_loading_state(Tile<2 * C>& target, const Chunk& c, char* states, int first = 0) {
  start_loading<THREADS, D>(target, 0, c.scratch(states, 2 * D, VALUES).from(first));
}
DEVICE void start_loading_keys(const Problem& p, const Chunk& c, Shared& s) {
  start_loading<THREADS, C>(s.q, 0, c.tokens(p.q, c.key_head));
  start_loading<THREADS, C>(s.k, 0, c.tokens(p.k, c.key_head));
}

// A warp stalls if it starts many more copies than have arrived. So each stage starts only those of the next one.
DEVICE void Warp::begin_with_the_solve(float* state_product) {
  start_loading<THREADS, C>(inverse_in(s), 0, c.scratch(args.inverse, 2 * C));
  start_loading_block(s.dR, c, args.dR);
  start_loading<THREADS, C>(s.q, 0, c.tokens(p.v, c.head));
  end_copy_group();
  const Scalars scalars(*this);
  start_loading<THREADS, C>(s.d_o, 0, c.tokens(args.d_o, c.head));
  start_loading_block(s.rows_D, c, args.D);
  end_copy_group();
  ScoreRow scores[TURNS];
  EACH(turn, TURNS) scores[turn].take(turn), scores[turn].load_Akk(c.scratch(args.Akk, 4 * C));
  scalars.store(s);
  await_tiles<1>();

  start_loading_state(s.S, c, args.states);
  end_copy_group();
  through_inverse();
  await_tiles<1, true>();

  start_loading_state(s.dS, c, args.d_states);
  end_copy_group();
  EACH(turn, TURNS) scores[turn].start(s);
  store_rows<THREADS, C>(c.tokens(args.dv, c.head), s.q, 0);
  EACH(turn, TURNS) scores[turn].finish(s);
  start_loading<THREADS, C>(s.g, 0, c.tokens(p.g, c.head));
  end_copy_group();
  await_tiles<1, true>();

  start_loading_keys(p, c, s);
  end_copy_group();
  through_state(0, state_product);
  await_tiles<1>();
  sum_gates();
}

DEVICE void Warp::start_loading_values(int first) const {
  start_loading_state(s.S, c, args.states, first), start_loading_state(s.dS, c, args.d_states, first);
  start_loading<THREADS, C>(s.d_o, 0, c.tokens(args.d_o, c.head).right_of(first));
  start_loading_block(s.dR, c, args.dR, first), start_loading_block(s.rows_D, c, args.D, first);
  end_copy_group();
  if (!HALF) return;
  const int sum = threadIdx.x / (D / 2), pair = threadIdx.x % (D / 2);
  const auto x = at<Vec<float, 2>>(shares(sum) + first, pair);
  s.shares[sum][pair] = pair_fp16(x[0], x[1]);
}

// grad_values.py has already gone back through the solve.
DEVICE void Warp::begin_after_the_solve(float* state_product) {
  start_loading<THREADS, C>(s.g, 0, c.tokens(p.g, c.head));
  end_copy_group();
  const Scalars scalars(*this);
  start_loading_values(0);
  await_tiles<1>();
  sum_gates();
  scalars.store(s);

  start_loading_keys(p, c, s);
  start_loading<THREADS, C>(s.dAqk, 0, c.scratch(args.dAqk, SCORE_BYTES));
  start_loading<THREADS, C>(s.dAkk, 0, c.scratch(args.dAkk, SCORE_BYTES));
  end_copy_group();
  await_tiles<1, WGMMA>();
  UNROLLED(1)
  for (int first = 0; first < VALUES; first += D) {
    if (first) {
      sync_block();
      start_loading_values(first);
      await_tiles<0, WGMMA>();
    }
    through_state(first, state_product);
  }
}
