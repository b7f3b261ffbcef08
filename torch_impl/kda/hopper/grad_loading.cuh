// The first half of grad_keys.cu: its loads, and the products that sum over V. It comes in two forms. Each leaves the
// results of `through_state` in the warps' registers, and the tiles of q, k, g, dAqk and dAkk filled or on their way.
#pragma once
#include "grad_decays.cuh"
#include "grad_values.cuh"

// What a thread loads of a chunk into its registers. Those of one token are on their way to shared memory.
struct Scalars {
  float factors[TURNS], dbeta;
  u32 raw_strength;
  Gate gates[2];
  RowOfAkk Akk;

  Scalars() = default;
  DEVICE Scalars(const Arguments& args, const Chunk& c) {
    const u32 thread = thread_anew(), token = thread % C;
    const float diagonal = SOLVES ? 0 : Numbers<SCORE_DTYPE>{c.scratch(args.dAqk, SCORE_BYTES)[token]}[token];
    const float* scalars = args.scalars + c.block * 3 * C + thread;
    EACH(turn, TURNS) factors[turn] = turn * THREADS + thread < DIAGONAL * C ? scalars[turn * THREADS] : diagonal;
    dbeta = SOLVES ? 0 : args.dbeta_so_far[c.block * C + token];
    raw_strength = args.p.beta.bits(index_of_beta(args.p, c, token));
    EACH(h, 2) gates[h] = Gate(args.p, c.head, channel(h));
    if (SOLVES) Akk = RowOfAkk(c.scratch(args.Akk, 4 * C));
    sync_warp();  // ptxas would put those loads off until the copies have arrived.
  }
  DEVICE void store(Warp& warp) const {
    Shared& s = warp.s;
    if (GATE != GIVEN)
      EACH(h, 2) warp.kept(Warp::A_LOG, h) = gates[h].A_log, warp.kept(Warp::BIAS, h) = gates[h].bias;
    const u32 thread = thread_anew();
    EACH(turn, TURNS) at<float>(s.factors, turn * THREADS + thread) = factors[turn];
    if (thread >= C) return;
    s.raw_strength[thread] = warp.p.beta.widened(raw_strength);
    if (!SOLVES) s.along[BETA][thread] = dbeta;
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
  start_loading<THREADS, D>(target, 0, c.scratch(states, 2 * KEYS, VALUES).from(first));
}
DEVICE void start_loading_keys(const Arguments& args, const Chunk& c, Shared& s) {
  start_loading<THREADS, C>(s.q, 0, c.tokens(args.p.q, c.key_head));
  start_loading<THREADS, C>(s.k, 0, c.tokens(args.p.k, c.key_head));
  if (const int key = 4 * threadIdx.x; key < D)
    start_copy(decay_in(s) + key, args.decay + c.block * KEYS + key, is_key(key));
}

// If the kernel SOLVES, each chunk starts the loads of the next as it frees their tiles. They come in small parts,
// since a warp stalls if it starts many more copies than have arrived.
struct NextChunk {
  const Arguments& args;
  const Chunk& c;
  Shared& s;

  DEVICE bool exists() const { return SOLVES && c.count > 0; }
  DEVICE void after_the_products() const {
    if (!exists()) return;
    start_loading_block(s.dR, c, args.dR);
    start_loading<THREADS, C>(values_in(s), 0, c.tokens(args.p.v, c.head));
  }
  DEVICE void after_the_scores() const {
    if (!exists()) return;
    start_loading<THREADS, C>(s.d_o, 0, c.tokens(args.d_o, c.head));
    start_loading_block(s.rows_D, c, args.D);
  }
  DEVICE Scalars after_the_gates() const {
    if (!exists()) return {};
    start_loading<THREADS, C>(inverse_in(s), 0, c.scratch(args.inverse, 2 * C));
    end_copy_group();
    const Scalars scalars(args, c);
    start_loading_state(s.S, c, args.states);
    return scalars;
  }
  DEVICE void at_the_end() const {
    if (!exists()) return;
    start_loading_state(s.dS, c, args.d_states);
    end_copy_group();
  }
};

DEVICE void Warp::begin_with_the_solve(const Scalars& scalars, float* state_product) {
  scalars.store(*this);
  await_tiles<1>();

  if (threadIdx.x == 0) s.chunk = s.next;
  start_loading<THREADS, C>(s.g, 0, s.next.tokens(p.g, s.next.head));
  end_copy_group();
  through_inverse();
  await_tiles<1, true>();

  if (threadIdx.x == 0) s.next = s.later[s.taken++];
  ScoreRow scores;
  scores.start(s);
  store_rows<THREADS, C>(c.tokens(args.dv, c.head), values_in(s), 0);
  start_loading_keys(args, c, s);
  end_copy_group();
  scores.finish(s, scalars.Akk);
  through_state(0, state_product);
}

DEVICE void Warp::start_loading_values(int first) const {
  start_loading_state(s.S, c, args.states, first), start_loading_state(s.dS, c, args.d_states, first);
  start_loading<THREADS, C>(s.d_o, 0, c.tokens(args.d_o, c.head).right_of(first));
  start_loading_block(s.dR, c, args.dR, first), start_loading_block(s.rows_D, c, args.D, first);
  end_copy_group();
  if (!HALF) return;
  const int sum = threadIdx.x / (D / 2), pair = threadIdx.x % (D / 2);
  const auto x = is_value(first + 2 * pair) ? at<Vec<float, 2>>(shares(sum) + first, pair) : Vec<float, 2>{};
  s.shares[sum][pair] = pair_fp16(x[0], x[1]);
}

// grad_values.py has already gone back through the solve.
DEVICE void Warp::begin_after_the_solve(float* state_product) {
  start_loading<THREADS, C>(s.g, 0, c.tokens(p.g, c.head));
  end_copy_group();
  const Scalars scalars(args, c);
  start_loading_values(0);
  await_tiles<1>();
  scalars.store(*this);
  sum_gates();

  start_loading_keys(args, c, s);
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
