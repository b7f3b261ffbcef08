// The whole forward in one pass over memory, with no scratch. A program takes one sequence, one head and a slice of V,
// in blocks of 16 tokens. Producer warps take the blocks in turn, and each prepares its own in a stage of shared
// memory. Four consumer warps hold the state, and go from stage to stage.
#include "forward_consumer.cuh"
#include "forward_producer.cuh"

constexpr bool WIDE = SLICE * D > 8192;  // The state then needs more than an even share of the registers.

KERNEL(THREADS, 1) forward(const Arguments args) {
  const Sequence c(args, blockIdx.x);
  if (c.slot < 0) {
    constexpr int PIECES = SLICE / 8;
    const Rows o = c.values(args.o, 0);
    for (int row = threadIdx.x / PIECES; row < o.count; row += THREADS / PIECES) {
      at<Words>(o[row], threadIdx.x % PIECES) = {};
    }
    return;
  }
  Shared& s = at<Shared>(shared_memory());
  if (threadIdx.x < STAGES) {
    s.stages[threadIdx.x].full.expect(1);
    s.stages[threadIdx.x].empty.expect(CONSUMERS);
  }
  if (threadIdx.x < D) s.dt_bias[threadIdx.x] = args.p.dt_bias[c.head * D + threadIdx.x];
  sync_block();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMERS) {
    if (WIDE) take_registers<200>();
    consume(args, c, s, warp);
  } else {
    if (WIDE) give_registers<152>();
    if (warp - CONSUMERS < PRODUCERS) produce(args, c, s, warp - CONSUMERS);
  }
}
