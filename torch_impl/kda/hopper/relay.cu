// The forward of forward.cu, spread over a cluster of programs, for calls that would leave most of the card idle.
// A cluster takes one sequence and one head. Each of its RECEIVERS holds the state of a slice of V. Every warp of its
// SENDERS is a producer: it prepares a block at a desk of its own, and copies that into a stage of each receiver.
//
// Beside a receiver's consumers, porter warps take the blocks in turn. A porter moves v in and o out, and tells the
// block's producer when its stage has room, and when the block has been taken, so that the desk is free again.
#include "forward_consumer.cuh"
#include "forward_prefetch.cuh"
#include "forward_producer.cuh"
#include "relay_step.cuh"

constexpr int SENDERS = CLUSTER - RECEIVERS, CONSUMERS = SLICE / 16, PORTERS = 4;
struct Desk : Prepared {
  Barrier room, taken;
};
constexpr int DESKS = FITTING<Desk, THREADS / 32>, PRODUCERS = SENDERS * DESKS;
constexpr int STAGES = 2 * PORTERS;
static_assert(STAGES <= PRODUCERS, "or a desk could hear of room for two blocks at once");

struct Sender {
  Desk desks[DESKS];
  float dt_bias[D];
};
struct Receiver {
  Stage stages[STAGES];
};
static_assert(sizeof(Sender) <= SHARED_BYTES && sizeof(Receiver) <= SHARED_BYTES);

// Programs address each other's shared memory by the same place in their own.
DEVICE Sender& sender() { return at<Sender>(shared_memory()); }
DEVICE Receiver& receiver() { return at<Receiver>(shared_memory()); }
DEVICE u32 bytes_sent(const Prepared& x) { return (char*)&x.small.A - (char*)&x; }

DEVICE void produce(const Problem& p, const Sequence& c, int sender_index, int warp) {
  Desk& desk = sender().desks[warp];
  Producer producer = {p, c, sender().dt_bias};
  UNROLLED(1)
  for (u32 round = 0, block = SENDERS * warp + sender_index; 16 * int(block) < c.length; ++round, block += PRODUCERS) {
    const int first = 16 * block;
    producer.load_strengths(first);
    producer.start_copies(desk, first);
    prefetch_keys(p, c, first + 16 * PRODUCERS);
    finish_copies<0>();
    producer.prepare(desk, first);
    Stage& stage = receiver().stages[block % STAGES];
    finish_writing();
    wait_for(desk.room, round);
    if (lane() < RECEIVERS) send(lane(), &stage, &desk, bytes_sent(desk), stage.full);
    wait_for(desk.taken, round);
  }
}

DEVICE void tell_producer(u32 block, Barrier Desk::* what) {
  arrive_in(RECEIVERS + block % SENDERS, sender().desks[block / SENDERS % DESKS].*what);
}

DEVICE void carry(const Arguments& args, const Sequence& c, int porter) {
  UNROLLED(1)
  for (u32 block = porter;; block += PORTERS) {
    Stage& stage = receiver().stages[block % STAGES];
    const int round = block / STAGES, first = 16 * block;
    const Rows done = c.values(args.o, first - 16 * STAGES);  // the stage's block of the round before
    if (done.count <= 0) return;
    if (round) wait_for(stage.empty, round - 1), tell_producer(block - STAGES, &Desk::taken);
    if (first < c.length) tell_producer(block, &Desk::room);
    if (round) store_rows<32, 16>(done, stage.v, 0);
    if (first >= c.length) continue;
    sync_warp();
    start_loading<32, 16>(stage.v, 0, c.values(args.p.v, first));
    end_copy_group();
    prefetch_values(args.p, c, first + 16 * STAGES);
    finish_copies<0>();
    arrive_expecting(stage.full, bytes_sent(stage));
  }
}

KERNEL(THREADS, 1) relay(const Arguments args) {
  const int rank = blockIdx.x % CLUSTER, warp = uniform(threadIdx.x / 32);
  const bool receives = rank < RECEIVERS;
  const Sequence c(args, blockIdx.x / CLUSTER * RECEIVERS + (receives ? rank : 0));
  if (c.slot < 0) return receives ? clear_outputs(args, c) : void();
  if (receives && threadIdx.x < STAGES) {
    receiver().stages[threadIdx.x].full.expect(1);
    receiver().stages[threadIdx.x].empty.expect(CONSUMERS);
  }
  if (!receives && threadIdx.x < DESKS) {
    sender().desks[threadIdx.x].room.expect(RECEIVERS);
    sender().desks[threadIdx.x].taken.expect(RECEIVERS);
  }
  if (!receives && threadIdx.x < D) sender().dt_bias[threadIdx.x] = bias_of(args.p, c.head, threadIdx.x);
  sync_cluster();
  if (!receives) {
    if (warp < DESKS) produce(args.p, c, rank - RECEIVERS, warp);
  } else if (warp < CONSUMERS) {
    consume<1, step_together>(args, c, receiver().stages, warp);
  } else if (warp - CONSUMERS < PORTERS) {
    carry(args, c, warp - CONSUMERS);
  }
}
