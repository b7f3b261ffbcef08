// All that decays.py and prepare.py do, in one pass over memory. A program takes a chunk of one head, and each of its
// four warps a block of 16 tokens. Two tiles are used again and again:
//
//        at first    for the scores    for the solve    for W and U
//   q    raw q       q, as it reads    Aqk              beta * v
//   k    raw k       k, as it reads    Akk, inverses    the result on its way out
#include "decays.cuh"
#include "scores.cuh"
#include "values.cuh"

KERNEL(128, HALF ? 2 : 3) prepare(const Arguments args) {
  const Problem& p = args.p;
  const Chunk c(p, args.table, blockIdx.x);
  if (c.count <= 0) return;
  Shared& s = at<Shared>(shared_memory());
  // Later blocks have more work, so the schedulers take turns at them.
  const int block = (threadIdx.x / 32 + blockIdx.x) % BLOCKS, top = 16 * block;
  const Warp warp = {args, p, c, s, block, top};

  const Rows v = warp.tokens(p.v, c.head);
  start_loading<32, 16>(s.g, top, warp.tokens(p.g, c.head));
  end_copy_group();
  Gate gates[4];
  EACH(d, 4) gates[d] = Gate(p, c.head, 4 * lane() + d);
  const float raw_strength = p.beta[index_of_beta(p, c, warp.own_token())];
  sync_warp();  // ptxas would put those loads off until the copies have arrived.
  start_loading<32, 16>(s.q, top, warp.tokens(p.q, c.key_head));
  start_loading<32, 16>(s.k, top, warp.tokens(p.k, c.key_head));
  end_copy_group();
  finish_copies<1>();
  sync_warp();
  Floats L[16];
  warp.sum_gates(L, gates);
  finish_copies<0>();
  sync_warp();
  warp.find_factors(raw_strength);
  sync_block();

  prefetch_rows<2 * D>(v);
  Decayed held;
  const bool steep = warp.decay_operands(L, held);
  sync_block();

  Pairs k_in[16];
  if (HALF) warp.store_in_units(held, k_in);
  UNROLLED(1)
  for (int i = 0; i < 2; ++i) warp.score(i ? s.k : s.q, i ? warp.rests().k : s.decayed.k_in);
  sync_warp();
  if (HALF)
    EACH(i, 16) at<Pairs>(s.decayed.k_in.rows[top + i], lane()) = k_in[i];
  if (steep) warp.score_exactly();
  sync_warp();
  Floats Aqk[8];
  warp.finish_scores(Aqk);
  sync_warp();
  start_loading<32, 16>(s.q, top, v);
  end_copy_group();
  if (args.keep == FOR_TRACE) store_rows<32, 16>(warp.scratch(args.k_in), s.decayed.k_in, top);
  invert_diagonal(s.k, top, [](float x) { return to_tf32(x); });
  sync_block();

  const float lift = warp.lift(AQK);
  if (HALF)
    EACH(step, 8) warp.store_scores(step, Aqk[step] * lift);
  Block inverse[BLOCKS];
  invert_row(inverse, s.k, block);
  if (HALF) warp.report(INVERSE, largest_of(inverse));
  else warp.store_inverse(inverse);
  const Solver solver = warp.solver(inverse);
  finish_copies<0>();
  warp.scale_values();
  sync_block();
  if (HALF) warp.store_inverse(inverse);
  warp.solve_keys(solver);
  if (HALF) warp.store_units();
  UNROLLED(1)
  for (int left = D; left < VALUES; left += D) {
    sync_block();
    start_loading<32, 16>(s.q, top, v.right_of(left));
    end_copy_group();
    finish_copies<0>();
    warp.scale_values();
    sync_block();
    warp.solve_values(solver, left);
  }
}
