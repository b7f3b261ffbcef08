"""The weighted sum over each token's slots: in fp32 and in slot order, so it is repeatable."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["T", "slots"])
def combine_kernel(
    per_pair: tl.tensor,
    ids: tl.tensor,
    weights: tl.tuple,
    y: tl.tensor,
    T: tl.tensor,
    slots: tl.tensor,
    E: tl.tensor,
    H: tl.constexpr,
    BT: tl.constexpr,
    BH: tl.constexpr,
):
    column_tiles = tl.cdiv(H, BH)
    t = (tl.program_id(0) // column_tiles).to(tl.int64) * BT + tl.arange(0, BT)
    d = (tl.program_id(0) % column_tiles * BH + tl.arange(0, BH))[None, :]
    total = tl.zeros([BT, BH], tl.float32)
    for slot in range(slots):
        pairs = t * slots + slot
        expert = tl.load(ids + pairs, mask=t < T, other=-1)
        # A skipped pair's row was never written and its weight may be anything: neither is read.
        routed = (expert >= 0) & (expert < E)
        weight = tl.load(weights[0] + t * weights[1] + tl.cast(slot, tl.int64) * weights[2], mask=routed, other=0.0)
        row = tl.load(per_pair + pairs[:, None] * H + d, mask=routed[:, None] & (d < H), other=0.0)
        total += weight.to(tl.float32)[:, None] * row.to(tl.float32)
    tl.store(y + t[:, None] * H + d, total.to(y.dtype.element_ty), mask=(t[:, None] < T) & (d < H))
