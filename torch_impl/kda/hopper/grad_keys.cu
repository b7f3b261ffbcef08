// All that grad_values.py, grad_keys.py, grad_gate.py and grad_inputs.py do, in one pass over memory. A program takes a
// few chunks in turn, and each of its warps 16 channels of K. Blocks are held transposed, [channel, token], so that the
// decayed q and k are the left operand of every product and never leave their registers.
#include "grad_inputs.cuh"
#include "grad_loading.cuh"
#include "grad_scores.cuh"

DEVICE void find_chunks(const Arguments& args, Shared& s) {
  const auto block = [&](int i) { return blockIdx.x + i * args.programs; };
  const auto chunk = [&](int i) -> Chunk& { return i ? s.later[i - 1] : SOLVES ? s.next : s.chunk; };
  if (const int i = threadIdx.x; i <= MOST_CHUNKS) {
    if (block(i) < args.blocks) chunk(i) = Chunk(args.p, args.table, block(i));
    else chunk(i).count = 0;
    s.taken = 0;
  }
  sync_block();
  if (GATE == GIVEN) return;
  UNROLLED(1)
  for (int i = 0; block(i) < args.blocks; ++i)  // Unused slots come last, and their sums must be zeros.
    if (chunk(i).count <= 0 && is_key(threadIdx.x / 2)) args.gate_sums[block(i) * 2 * KEYS + threadIdx.x] = 0;
}

// Returns the scalars of the next chunk.
DEVICE Scalars take_chunk(const Arguments& args, Shared& s, const Scalars& scalars) {
  const Chunk& c = s.chunk;
  const NextChunk next = {args, s.next, s};
  Warp warp = {args, args.p, c, s, int(threadIdx.x) / 32 * 16};

  float state_product[2] = {};
  if (SOLVES) warp.begin_with_the_solve(scalars, state_product);
  else warp.begin_after_the_solve(state_product);
  EACH(h, 2) warp.kept(Warp::THROUGH_STATE, h) = state_product[h];
  if (HALF) warp.leave_units();
  await_tiles<0>();
  next.after_the_products();
  if (SOLVES) warp.sum_gates();
  warp.through_decays();
  warp.through_scores();
  next.after_the_scores();
  if (warp.steep)
    EACH(b, BLOCKS)
      if (warp.steep >> b & 1) warp.through_scores_exactly(b);
  warp.through_gates();
  if (args.p.l2norm) warp.share_for_norm(Q, s.q, warp.dq), warp.share_for_norm(K, s.k, warp.dk);
  sync_block();

  EACH(turn, TURNS) gather(args, c, s, turn * THREADS + thread_anew());
  store_rows<THREADS, C>(c.tokens(args.dg, c.head), s.g, 0);
  sync_block();
  const Scalars following = next.after_the_gates();
  warp.through_norm(Q, s.q, warp.dq), warp.through_norm(K, s.k, warp.dk);
  next.at_the_end();
  sync_block();
  store_rows<THREADS, C>(c.tokens(args.dq, c.head), s.q, 0);
  store_rows<THREADS, C>(c.tokens(args.dk, c.head), s.k, 0);
  return following;
}

KERNEL(THREADS, TURNS) grad_keys(const Arguments args) {
  Shared& s = at<Shared>(shared_memory());
  find_chunks(args, s);
  if (!SOLVES) {
    if (s.chunk.count > 0) take_chunk(args, s, {});
    return;
  }
  const NextChunk first = {args, s.next, s};
  first.after_the_products(), first.after_the_scores();
  Scalars scalars = first.after_the_gates();
  first.at_the_end();
  UNROLLED(1)
  while (in_any_lane(s.next.count > 0)) scalars = take_chunk(args, s, scalars);
}
