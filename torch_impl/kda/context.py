"""Context parallelism's layout: which part of a pack of sequences this rank holds, and whom it shares them with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..arguments import INTEGERS, expect
from .sequences import check_bounds, check_packing


@dataclass(frozen=True, eq=False)
class CPContext:
    """One rank's view. The fields have fla-core's names, so that a layer which reads them need not change."""

    group: Any
    cu_seqlens: Tensor  # the bounds within this rank's tokens, without empty sequences
    cu_seqlens_cpu: Tensor
    pre_num_ranks: int  # how many earlier ranks hold a part of this rank's first sequence
    post_num_ranks: int  # how many later ranks hold a part of its last
    pre_num_conv_tokens: int  # how many tokens of its first sequence lie on earlier ranks
    conv1d_kernel_size: int | None = None
    layout: str = "contiguous"

    @property
    def is_first_rank(self) -> bool:
        return not self.pre_num_ranks

    @property
    def is_last_rank(self) -> bool:
        return not self.post_num_ranks


def part_of(bounds: Sequence[int], rank: int, ranks: int) -> tuple[list[int], int, int, int]:
    """Return a rank's own bounds, and then the three counts of `CPContext`."""
    length, rest = divmod(bounds[-1], ranks)
    if rest or not length:
        raise ValueError(
            f"cu_seqlens: expected a last entry that is a positive multiple of the {ranks} ranks, got {bounds[-1]}. "
            "Pad the pack with one more sequence."
        )
    start, end = rank * length, (rank + 1) * length
    began, ends = max(x for x in bounds if x <= start), min(x for x in bounds if x >= end)
    own = sorted({0, length, *(x - start for x in bounds if start < x < end)})
    return own, rank - began // length, (ends - 1) // length - rank, start - began


def build_cp_context(
    cu_seqlens: Tensor,
    group: Any = None,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> CPContext:
    """Build the `cp_context` of `chunk_kda`. It communicates nothing, and one serves all layers.

    Args:
        cu_seqlens: [N + 1] bounds of the whole pack, the same on every rank. Rank r holds the r-th of equal,
            contiguous parts of its tokens.
        group: A process group, or a DeviceMesh of one dimension. None is the default group.
        conv1d_kernel_size: It is only kept in the context, for a convolution that reads it.
        cu_seqlens_cpu: The same values on the host, so that reading them does not wait for the GPU.
        use_tf32x3_affine_chain: It is ignored, since the maps are always composed with the accuracy of fp32.
        layout: fla-core's "zigzag" is refused.

    Returns:
        This rank's view of the pack, with the fields of fla-core's context.

    Example:
        >>> context = torch_impl.build_cp_context(torch.tensor([0, 3000, 8192], device="cuda"))
        >>> o, _ = torch_impl.chunk_kda(q, k, v, g, beta, cp_context=context)  # on this rank's tokens
    """
    if layout != "contiguous":
        raise NotImplementedError(f'layout: expected "contiguous", got {layout!r}')
    check_packing(cu_seqlens, 1, None)
    if cu_seqlens_cpu is not None:
        expect("cu_seqlens_cpu", cu_seqlens_cpu, ["N+1"], {"N+1": len(cu_seqlens)}, INTEGERS, None)
    if not dist.is_initialized():
        raise RuntimeError("build_cp_context needs a process group: call torch.distributed.init_process_group first")
    group = group.get_group() if isinstance(group, dist.DeviceMesh) else group or dist.group.WORLD
    if dist.get_rank(group) < 0:
        raise ValueError(f"group: expected one that holds this process, which is rank {dist.get_rank()}")
    on_host = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).cpu()
    check_bounds(on_host, 2**31 - 1)
    bounds, earlier, later, tokens_before = part_of(on_host.tolist(), dist.get_rank(group), dist.get_world_size(group))
    own = torch.tensor(bounds, dtype=torch.int32, device="cpu")
    on_device = own.to(cu_seqlens.device, non_blocking=True)
    return CPContext(group, on_device, own, earlier, later, tokens_before, conv1d_kernel_size)


def without_padding(context: Any, use_graph: bool) -> CPContext:
    """Return our context or fla-core's, without the empty sequences at either end of this rank's bounds.

    The first sequence is then the one that earlier ranks began, and the last the one that later ranks go on with.
    fla-core pads a context for CUDA graphs, and keeps its counts on the device, so that a replay can change them.
    """
    if not all(hasattr(context, name) for name in ("group", "cu_seqlens", "pre_num_ranks", "post_num_ranks")):
        raise TypeError(f"cp_context: expected the result of build_cp_context, got {type(context).__name__}")
    if getattr(context, "layout", "contiguous") != "contiguous":
        raise NotImplementedError("cp_context cannot be combined with a layout other than contiguous parts")
    bounds, on_host = context.cu_seqlens, getattr(context, "cu_seqlens_cpu", None)
    earlier, later = getattr(context, "pre_num_ranks_dev", None), getattr(context, "post_num_ranks_dev", None)
    for_replays = use_graph or earlier is not None or later is not None
    if for_replays and bounds.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "cp_context: a CUDA graph cannot be captured with use_graph, pre_num_ranks_dev or post_num_ranks_dev, "
            "since kerntwin reads the context on the host and a replay would not see it change"
        )
    if for_replays or on_host is None or on_host.shape != bounds.shape:  # Only the device's copy need be current.
        on_host = bounds.cpu()
    values = on_host.tolist()
    kept = slice(values.count(values[0]) - 1, values.index(values[-1]) + 1)
    if values[0] == values[-1]:
        raise ValueError(f"cp_context: expected bounds that hold this rank's tokens, got {values}")
    return CPContext(
        context.group,
        bounds[kept],
        on_host[kept],
        pre_num_ranks=int(context.pre_num_ranks if earlier is None else earlier),
        post_num_ranks=int(context.post_num_ranks if later is None else later),
        pre_num_conv_tokens=getattr(context, "pre_num_conv_tokens", 0),
    )
