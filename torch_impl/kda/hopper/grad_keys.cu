// All that grad_keys.py, grad_gate.py and grad_inputs.py do, in one pass over memory. A program takes a chunk of one
// head, and each of its warps 16 channels of K. Blocks are held transposed, [channel, token], so that the decayed
// q and k are the left operand of every product and never leave their registers.
#include "grad_decays.cuh"
#include "grad_inputs.cuh"
#include "grad_scores.cuh"

KERNEL(THREADS, TURNS) grad_keys(const Arguments args) {
  const Problem& p = args.p;
  const Chunk c(p, args.table, blockIdx.x);
  if (c.count <= 0) {
    if (GATE != GIVEN) args.gate_sums[c.block * 2 * D + threadIdx.x] = 0;
    return;
  }
  Shared& s = at<Shared>(shared_memory());
  Warp warp = {args, p, c, s, int(threadIdx.x) / 32 * 16};

  start_loading<THREADS, C>(s.g, 0, c.tokens(p.g, c.head));
  end_copy_group();
  EACH(h, 2) warp.gates[h] = Gate(p, c.head, warp.channel(h));
  const int token = threadIdx.x % C;
  const auto which = [](int turn) { return int(turn * THREADS + threadIdx.x) / C; };
  float factors[TURNS];
  EACH(turn, TURNS) factors[turn] = args.scalars[(c.block * 3 + which(turn) % 3) * C + token];
  const float diagonal = Numbers<SCORE_DTYPE>{c.scratch(args.dAqk, SCORE_BYTES)[token]}[token];
  const float raw_strength = raw_beta(p, c, token), dbeta = args.dbeta_so_far[c.block * C + token];
  EACH(h, 2) warp.dG_last[h] = args.decay[c.block * D + warp.channel(h)];
  sync_warp();  // ptxas would put those loads off until the copies have arrived.
  warp.start_loading_values(0);
  finish_copies<1>();
  sync_block();
  warp.sum_gates();
  EACH(turn, TURNS) s.factors[which(turn)][token] = which(turn) == DIAGONAL ? diagonal : factors[turn];

  start_loading<THREADS, C>(s.q, 0, c.tokens(p.q, c.key_head));
  start_loading<THREADS, C>(s.k, 0, c.tokens(p.k, c.key_head));
  start_loading<THREADS, C>(s.dAqk, 0, c.scratch(args.dAqk, SCORE_BYTES));
  start_loading<THREADS, C>(s.dAkk, 0, c.scratch(args.dAkk, SCORE_BYTES));
  end_copy_group();
  finish_copies<1>();
  sync_block();
  float state_product[2] = {};
  UNROLLED(1)
  for (int first = 0; first < VALUES; first += D) {
    if (first) {
      sync_block();
      warp.start_loading_values(first);
      finish_copies<0>();
      sync_block();
    }
    warp.through_state(first, state_product);
  }
  EACH(h, 2) warp.dG_last[h] *= state_product[h];
  if (HALF) warp.leave_units();
  finish_copies<0>();
  sync_block();
  warp.through_decays();
  warp.through_scores();
  EACH(b, BLOCKS)
    if (warp.steep >> b & 1) warp.through_scores_exactly(b);
  warp.through_gates();
  warp.share_for_norm(Q, s.q, warp.dq), warp.share_for_norm(K, s.k, warp.dk);
  sync_block();
  EACH(turn, TURNS) gather(args, c, s, which(turn), raw_strength, dbeta);
  store_rows<THREADS, C>(c.tokens(args.dg, c.head), s.g, 0);
  sync_block();
  warp.through_norm(Q, s.q, warp.dq), warp.through_norm(K, s.k, warp.dk);
  sync_block();
  store_rows<THREADS, C>(c.tokens(args.dq, c.head), s.q, 0);
  store_rows<THREADS, C>(c.tokens(args.dk, c.head), s.k, 0);
}
