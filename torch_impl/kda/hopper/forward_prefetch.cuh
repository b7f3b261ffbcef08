// A warp asks L2 for what will be read soon. Nothing here changes a value.
#pragma once
#include "forward.cuh"

// Of the block that starts at token `first`.
DEVICE void prefetch_keys(const Problem& p, const Sequence& c, int first) {
  prefetch_rows<GATE_BYTES>(c.tokens(p.g, c.head, first));
  if (OUTPUTS) prefetch_rows<2 * D>(c.tokens(p.q, c.key_head, first));
  prefetch_rows<2 * D>(c.tokens(p.k, c.key_head, first));
}
DEVICE void prefetch_values(const Problem& p, const Sequence& c, int first) {
  if (!c.carries(0)) prefetch_rows<2 * SLICE_OF_V>(c.values(p.v, first));
}

// What another program reads first: two blocks, and its state.
DEVICE void prefetch_start(const Arguments& args, u32 program) {
  if (program >= args.p.N * args.p.HV * SLICES) return;
  const Sequence c(args, program);
  if (c.slot < 0) return;
  EACH(block, 2) prefetch_keys(args.p, c, 16 * block), prefetch_values(args.p, c, 16 * block);
  if (!args.initial.numbers.data) return;
  constexpr int SIZE = INITIAL_DTYPE == FP32 ? 4 : 2, LINE = 128 / SIZE, DENSE = KEYS_ADJACENT ? D : SLICE;
  UNROLLED(4)
  for (u32 i = lane() * LINE; i < D * SLICE; i += 32 * LINE) {
    const int key = KEYS_ADJACENT ? i % DENSE : i / DENSE, value = KEYS_ADJACENT ? i / DENSE : i % DENSE;
    prefetch(args.initial.numbers.data + SIZE * args.initial.index(c.slot, c.head, key, c.first_value + value));
  }
}
