// All that grad_values.py, grad_keys.py, grad_gate.py and grad_inputs.py do, in one pass over memory. A program takes a
// chunk of one head, and each of its warps 16 channels of K. Blocks are held transposed, [channel, token], so that the
// decayed q and k are the left operand of every product and never leave their registers.
#include "grad_inputs.cuh"
#include "grad_loading.cuh"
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

  if (threadIdx.x == 0) s.chunk = c;
  float state_product[2] = {};
  if (SOLVES) warp.begin_with_the_solve(state_product);
  else warp.begin_after_the_solve(state_product);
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
  EACH(turn, TURNS) gather(args, s, Scalars::which(turn));
  store_rows<THREADS, C>(s.chunk.tokens(args.dg, s.chunk.head), s.g, 0);
  sync_block();
  warp.through_norm(Q, s.q, warp.dq), warp.through_norm(K, s.k, warp.dk);
  sync_block();
  store_rows<THREADS, C>(s.chunk.tokens(args.dq, s.chunk.head), s.q, 0);
  store_rows<THREADS, C>(s.chunk.tokens(args.dk, s.chunk.head), s.k, 0);
}
