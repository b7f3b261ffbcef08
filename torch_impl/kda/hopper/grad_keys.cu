// All that grad_keys.py, grad_gate.py and grad_inputs.py do, in one pass over memory. A program takes a chunk of one
// head, and each of its eight warps 16 channels of K. Blocks are held transposed, [channel, token], so that the decayed
// q and k are the left operand of every product and never leave their registers.
#include "grad_decays.cuh"
#include "grad_inputs.cuh"
#include "grad_scores.cuh"

KERNEL(THREADS, 1) grad_keys(const Arguments args) {
  const Problem& p = args.p;
  const Chunk c(p, blockIdx.x);
  if (c.count <= 0) {
    if (GATE != GIVEN) args.gate_sums[c.block * 2 * D + threadIdx.x] = 0;
    return;
  }
  Shared& s = at<Shared>(shared_memory());
  Warp warp = {args, p, c, s, int(threadIdx.x) / 32 * 16};

  if (!WIDE_GATE) start_loading<THREADS, C>(s.g, 0, c.tokens(p.g, c.head));
  end_copy_group();
  EACH(h, 2) warp.gates[h] = Gate(p, c.head, warp.channel(h));
  const int which = threadIdx.x / C, token = threadIdx.x % C;
  const float factor = args.scalars[(c.block * 3 + which % 3) * C + token];
  const u16 diagonal = at<u16>(c.scratch(args.dAqk, 2 * C)[token], token);
  const float raw_strength = raw_beta(p, c, token), dbeta = args.dbeta_so_far[c.block * C + token];
  EACH(h, 2) warp.dG_last[h] = args.decay[c.block * D + warp.channel(h)];
  sync_warp();  // ptxas would put those loads off until the copies have arrived.
  start_loading<THREADS, D>(s.S, 0, c.scratch(args.states, 2 * D, D));
  start_loading<THREADS, D>(s.dS, 0, c.scratch(args.d_states, 2 * D, D));
  start_loading<THREADS, C>(s.d_o, 0, c.tokens(args.d_o, c.head));
  start_loading<THREADS, C>(s.dR, 0, c.scratch(args.dR, 2 * D));
  start_loading<THREADS, C>(s.rows_D, 0, c.scratch(args.D, 2 * D));
  end_copy_group();
  finish_copies<1>();
  sync_block();
  warp.sum_gates();
  s.factors[which][token] = which == DIAGONAL ? half_of(diagonal, 0) : factor;

  start_loading<THREADS, C>(s.q, 0, c.tokens(p.q, c.key_head));
  start_loading<THREADS, C>(s.k, 0, c.tokens(p.k, c.key_head));
  start_loading<THREADS, C>(s.dAqk, 0, c.scratch(args.dAqk, 2 * C));
  start_loading<THREADS, C>(s.dAkk, 0, c.scratch(args.dAkk, 2 * C));
  end_copy_group();
  finish_copies<1>();
  sync_block();
  warp.through_state();
  finish_copies<0>();
  sync_block();
  warp.through_decays();
  warp.through_scores();
  EACH(b, BLOCKS)
    if (warp.steep >> b & 1) warp.through_scores_exactly(b);
  warp.through_gates();
  warp.share_for_norm(Q, s.q, warp.dq), warp.share_for_norm(K, s.k, warp.dk);
  sync_block();
  gather(args, c, s, raw_strength, dbeta);
  if (!WIDE_GATE) store_rows<THREADS, C>(c.tokens(args.dg, c.head), s.g, 0);
  sync_block();
  warp.through_norm(Q, s.q, warp.dq), warp.through_norm(K, s.k, warp.dk);
  sync_block();
  store_rows<THREADS, C>(c.tokens(args.dq, c.head), s.q, 0);
  store_rows<THREADS, C>(c.tokens(args.dk, c.head), s.k, 0);
}
