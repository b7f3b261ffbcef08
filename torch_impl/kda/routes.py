"""Which kernels a call of `chunk_kda` takes: a path for its forward, and for the two parts of the chunkwise form.

The backward is always chunkwise. `CHUNK_KERNELS` work inside each chunk, and `SCANS` walk from one to the next.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..buffers import Array
from ..launch import card, ceil_div
from . import hopper
from .paths import Path, choose
from .prepare import FOR_FORWARD, prepare
from .problem import Problem
from .scan_paths import BOTH_WAYS, ONE_SCAN
from .walks import scan_outputs


@dataclass(frozen=True, kw_only=True)
class Forward(Path):
    launch: Callable[[Problem], tuple[Array, Array]]  # It returns o and the final state.


def _long_chunks_refusal(p: Problem) -> str | None:
    """Long chunks halve the states in memory, but with K above 128 they need Hopper's shared memory."""
    fits = p.sizes[4] > 128 and p.sizes[4] % 8 == 0 and card(p.q.device).hopper
    return None if fits else "it needs an H100 or H200, and K a multiple of 8 above 128"


CUDA_CHUNKS = Path(name="cuda-chunks", refusal=hopper.forward_refusal, needs_aligned_rows=True)
LONG_TRITON_CHUNKS = Path(name="long-triton-chunks", refusal=_long_chunks_refusal)
TRITON_CHUNKS = Path(name="triton-chunks")
CHUNK_KERNELS = (CUDA_CHUNKS, LONG_TRITON_CHUNKS, TRITON_CHUNKS)
SCANS = BOTH_WAYS


def with_chunk_kernels(p: Problem) -> Problem:
    """Return the problem with its path of `CHUNK_KERNELS`, on which the dtype and the size of its blocks depend."""
    path = choose(CHUNK_KERNELS, p)
    return p._replace(cuda_chunks=path is CUDA_CHUNKS, long_chunks=path is LONG_TRITON_CHUNKS)


def _chunkwise(p: Problem) -> tuple[Array, Array]:
    p = with_chunk_kernels(p)
    chunks = p.chunks()
    return scan_outputs(p, chunks, prepare(p, chunks, FOR_FORWARD))


def _chunkwise_is_fast(p: Problem) -> bool:
    """A few long sequences are faster in two steps than in forward.cu, since the first step has the whole card."""
    if hopper.forward_refusal(p):
        return True
    few = 28 if p.gate == "bounded" else 32  # where the two meet on an H100: other gates cost the one kernel more
    return p.sequences * p.sizes[3] <= few and p.long_sequences and p.sizes[4] > 64


def _segments_are_fast(p: Problem) -> bool:
    """The slowdowns were timed on an H100, against the path that the call would take otherwise."""
    K, V = p.sizes[4:]
    if K != V or p.q.dtype != torch.bfloat16:
        return hopper.segments_save_time(p, slowdown=7)
    if K == 64:
        return hopper.segments_save_time(p, slowdown=3)
    return hopper.segments_save_time(p, slowdown=6 if hopper.all_run_at_once(hopper.CLUSTERS[0], p) else 4)


def _relay(cluster: hopper.Cluster) -> Forward:
    return Forward(
        name=f"relay-{cluster.senders}-to-{cluster.receivers}x{cluster.width}",
        refusal=functools.partial(hopper.forward_refusal, values=cluster.values, dtypes=(torch.bfloat16,)),
        is_fast=lambda p: p.averages(cluster.shortest) and hopper.all_run_at_once(cluster, p),
        launch=functools.partial(hopper.relay, cluster=cluster),
    )


def _fused(width: int, is_fast: Callable[[Problem], bool]) -> Forward:
    return Forward(
        name=f"fused-{width}",
        refusal=functools.partial(hopper.forward_refusal, values=width),
        is_fast=is_fast,
        launch=functools.partial(hopper.forward, width=width),
    )


RELAYS = tuple(map(_relay, hopper.CLUSTERS))
SEGMENTED = Forward(
    name="segmented", refusal=hopper.segments_refusal, is_fast=_segments_are_fast, launch=hopper.segmented
)
NARROW_SEGMENTS = Forward(
    name="narrow-segments",
    refusal=hopper.narrow_segments_refusal,
    is_fast=hopper.narrow_segments_save_time,
    launch=functools.partial(hopper.segmented, narrow=True),
)
CHUNKWISE = Forward(name="chunkwise", is_fast=_chunkwise_is_fast, launch=_chunkwise)
# Each slice of V prepares every block again, so slices are narrow only while wide ones leave the card idle.
FUSED_128 = _fused(128, lambda p: not p.fits_the_card(slices=ceil_div(p.sizes[5], 64)))
FUSED_64 = _fused(64, lambda p: True)
FORWARDS = (NARROW_SEGMENTS, SEGMENTED, *RELAYS, CHUNKWISE, FUSED_128, FUSED_64)
PATHS = {path.name: path for path in (*FORWARDS, *CHUNK_KERNELS, *SCANS)}


def forward(p: Problem) -> tuple[Array, Array]:
    """Plan the forward, and return o and the final state."""
    return choose(FORWARDS, p).launch(p)


def forward_route(p: Problem) -> tuple[str, ...]:
    """Return the names of the paths that a checked problem takes in its forward."""
    first = choose(FORWARDS, p)
    if first is not CHUNKWISE:
        return (first.name,)
    return first.name, choose(CHUNK_KERNELS, p).name, choose(ONE_SCAN, with_chunk_kernels(p)).name


def backward_route(p: Problem) -> tuple[str, ...]:
    """Return the names of the paths that a checked problem takes in its backward."""
    return choose(CHUNK_KERNELS, p).name, choose(BOTH_WAYS, with_chunk_kernels(p)).name
