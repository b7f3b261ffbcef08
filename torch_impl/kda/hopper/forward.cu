// The whole forward in one pass over memory, with no scratch. A program takes one sequence, one head and a slice of V,
// in blocks of 16 tokens. Producer warps take the blocks in turn, and each prepares its own in a stage of shared
// memory. Consumer warps hold the state, and go from stage to stage.
//
// The same program serves both passes over the segments of a long sequence. The first has no outputs, and reads no q.
#include "forward_consumer.cuh"
#include "forward_prefetch.cuh"
#include "forward_producer.cuh"
#include "forward_step.cuh"

constexpr int CONSUMERS = SLICE > 128 ? 8 : 4, ROWS = SLICE / 16 / CONSUMERS;
constexpr bool WIDE = SLICE * D > 8192;  // The state then needs more than an even share of the registers.
constexpr int CONSUMER_REGISTERS = CONSUMERS == 8 ? 184 : 200, PRODUCER_REGISTERS = CONSUMERS == 8 ? 136 : 152;

// With more stages than producers, a producer need not wait for the consumers to take the block that it just made.
constexpr int STAGES = FITTING<Stage, 32>, PRODUCERS = FITTING<Stage, THREADS / 32 - CONSUMERS>;
struct Shared {
  Stage stages[STAGES];
  float dt_bias[D];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A short sequence mostly waits for its first reads. It leaves the last warp without a block, so that one fetches for
// a program that starts soon. Much further ahead, the lines would have left L2 before their use.
constexpr int LAST = THREADS / 32 - 1, AHEAD = 32;

// A producer here also loads its blocks' values, and stores their outputs.
DEVICE void produce(const Arguments& args, const Sequence& c, Shared& s, int warp) {
  Producer producer = {args.p, c, s.dt_bias};
  UNROLLED(1)
  for (u32 block = warp;; block += PRODUCERS) {
    Stage& stage = s.stages[block % STAGES];
    const int round = block / STAGES, first = 16 * block, count = c.length - first;
    const Rows done = c.values(args.o, first - 16 * STAGES);  // the stage's block of the round before
    if ((OUTPUTS ? done.count : count) <= 0) return;
    if (round) wait_for(stage.empty, round - 1);
    if (count > 0) producer.start_copies(stage, first);
    if (OUTPUTS && round) store_rows<32, 16>(done, stage.v, 0);
    if (count <= 0) continue;
    producer.load_strengths(first);
    sync_warp();
    if (!c.carries(0)) start_loading<32, 16>(stage.v, 0, c.values(args.p.v, first));
    end_copy_group();
    prefetch_keys(args.p, c, first + 16 * PRODUCERS);
    finish_copies<1>();
    producer.prepare(stage, first);
    finish_copies<0>();
    arrive(stage.full);
  }
}

KERNEL(THREADS, 1) forward(const Arguments args) {
  if (PASS == MAPS) let_the_next_kernel_start();
  const Sequence c(args, blockIdx.x);
  if (c.slot < 0) {
    if (PASS == REPLAY) wait_for_the_kernel_before();
    return clear_outputs(args, c);
  }
  Shared& s = at<Shared>(shared_memory());
  if (threadIdx.x < STAGES) {
    s.stages[threadIdx.x].full.expect(1);
    s.stages[threadIdx.x].empty.expect(CONSUMERS);
  }
  if (threadIdx.x < D) s.dt_bias[threadIdx.x] = bias_of(args.p, c.head, threadIdx.x);
  sync_block();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMERS) {
    if (WIDE) take_registers<CONSUMER_REGISTERS>();
    consume<ROWS, step_alone<ROWS>>(args, c, s.stages, warp);
  } else {
    if (WIDE) give_registers<PRODUCER_REGISTERS>();
    if (PASS == WHOLE && warp == LAST && c.length <= 16 * (LAST - CONSUMERS)) prefetch_start(args, blockIdx.x + AHEAD);
    if (warp - CONSUMERS < PRODUCERS) produce(args, c, s, warp - CONSUMERS);
  }
}
