"""Where each sequence and each chunk lies, for a batch or for sequences packed with `cu_seqlens`."""

import itertools
import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import INTEGERS, expect
from ..launch import ceil_div

_last_checked: list[tuple[weakref.ref[Tensor], int, int]] = []


def check_packing(cu_seqlens: Tensor, batch: int, device: torch.device) -> None:
    """The checks that need no values."""
    expect("cu_seqlens", cu_seqlens, ["N+1"], {}, INTEGERS, device)
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens: expected at least 2 entries, got {cu_seqlens.shape[0]}")
    if batch != 1:
        raise ValueError(f"cu_seqlens: expected packed inputs with batch size 1, got batch size {batch}")


def check_bounds(cu_seqlens: Tensor, tokens: int) -> None:
    """Check the values. Reading them waits for the GPU, so the layers that share one tensor pay once.

    Nothing can be read during graph capture. The kernels clamp the values, so bad ones cannot reach other memory.
    """
    if cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    versioned = not cu_seqlens.is_inference()
    if versioned and any(x() is cu_seqlens and (v, t) == (cu_seqlens._version, tokens) for x, v, t in _last_checked):
        return
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens: expected 0 as the first entry, got {bounds[0]}")
    for i, (start, end) in enumerate(itertools.pairwise(bounds), 1):
        if end < start:
            raise ValueError(f"cu_seqlens: expected entries that never decrease, got {end} after {start} at index {i}")
    if bounds[-1] > tokens:
        raise ValueError(f"cu_seqlens: expected a last entry of at most T={tokens}, got {bounds[-1]}")
    if versioned:
        _last_checked[:] = [(weakref.ref(cu_seqlens), cu_seqlens._version, tokens)]


class Chunks(NamedTuple):
    """Chunks are numbered through all sequences; each sequence starts a new one."""

    size: int
    sequences: int
    slots: int  # With packing this is an upper bound, since the true count is known on the device only.
    table: Tensor | None  # int64: [N+1] first tokens, [N+1] first chunks, [slots] sequence of each chunk (N: unused)


def plan_chunks(batch: int, tokens: int, size: int, cu_seqlens: Tensor | None) -> Chunks:
    if cu_seqlens is None:
        return Chunks(size, batch, batch * ceil_div(tokens, size), None)
    sequences = cu_seqlens.shape[0] - 1
    slots = (tokens + sequences * (size - 1)) // size
    bounds = cu_seqlens.long().clamp(0, tokens).cummax(0).values
    first = ((bounds.diff(prepend=bounds[:1]) + (size - 1)) // size).cumsum(0)
    owner = torch.searchsorted(first[1:], torch.arange(slots, device=first.device), right=True)
    return Chunks(size, sequences, slots, torch.cat([bounds, first, owner]))


def by_token(blocks: Tensor, chunks: Chunks, batch: int, tokens: int) -> Tensor:
    """Blocks [chunks, HV, C, ...] as [B, T, HV, ...], with zeros after the last packed sequence."""
    rows = blocks.movedim(2, 1).flatten(0, 1)
    if chunks.table is None:
        return rows.unflatten(0, (batch, ceil_div(tokens, chunks.size) * chunks.size))[:, :tokens].clone()
    bounds, first = chunks.table[: 2 * chunks.sequences + 2].view(2, -1).tolist()
    out = rows.new_zeros((1, tokens, *rows.shape[1:]))
    for (start, end), chunk in zip(itertools.pairwise(bounds), first, strict=False):
        out[0, start:end] = rows[chunk * chunks.size :][: end - start]
    return out


def token_output(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, packed: bool) -> Tensor:
    """Room for a per-token result. No program writes the tokens after the last packed sequence: they are zero."""
    return (torch.zeros if packed else torch.empty)(shape, dtype=dtype, device=device)


@triton.jit
def locate_sequence(i_seq: tl.tensor, table: tl.tensor, N: tl.tensor, T: tl.tensor, C: tl.constexpr):
    """A sequence's batch row, first token, length and first chunk, all int64. i_seq is int64."""
    if table is None:
        i_batch = i_seq
        start = i_seq * 0
        length = start + T
        first = i_seq * tl.cdiv(T, C)
    else:
        i_batch = i_seq * 0
        start = tl.load(table + i_seq)
        length = tl.load(table + i_seq + 1) - start
        first = tl.load(table + N + 1 + i_seq)
    return i_batch, start, length, first


@triton.jit
def sequence_of(i_chunk: tl.tensor, table: tl.tensor, N: tl.tensor, T: tl.tensor, C: tl.constexpr):
    """The sequence that a chunk belongs to. Unused slots count as lying past the end of the last one."""
    if table is None:
        i_seq = i_chunk // tl.cdiv(T, C)
    else:
        i_seq = tl.minimum(tl.load(table + 2 * (N + 1) + i_chunk), N - 1)
    return i_seq


@triton.jit
def chunk_of(i_batch: tl.tensor, start: tl.tensor, length: tl.tensor, n: tl.tensor, C: tl.constexpr):
    """The tokens of a sequence's chunk n, as `locate_chunk` gives them."""
    before = tl.cast(n, tl.int64) * C
    return i_batch, start + before, tl.arange(0, C) < tl.minimum(length - before, C).to(tl.int32)


@triton.jit
def locate_chunk(i_chunk: tl.tensor, table: tl.tensor, N: tl.tensor, T: tl.tensor, C: tl.constexpr):
    """A chunk's tokens: (batch row, first token, mask [C]). An unused slot has none. i_chunk is int64."""
    i_batch, start, length, first = locate_sequence(sequence_of(i_chunk, table, N, T, C), table, N, T, C)
    return chunk_of(i_batch, start, length, i_chunk - first, C)
