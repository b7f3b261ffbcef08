"""Where each sequence and each chunk lies, for a batch or for sequences packed with `cu_seqlens`."""

import itertools
import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import INTEGERS, expect
from ..buffers import Array
from ..launch import ceil_div

_last_checked: list[tuple[weakref.ref[Tensor], int, int]] = []


def check_packing(cu_seqlens: Array, batch: int, device: torch.device | None) -> None:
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
    table: Array | None  # int64: [N+1] first tokens, [N+1] first chunks, [slots] sequence of each chunk (N: unused)
    each: int = 0  # the chunks of each sequence, if there is no table


@triton.jit(do_not_specialize=["N", "T", "size", "at_least", "slots"])
def table_kernel(
    cu_seqlens: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    size: tl.tensor,
    at_least: tl.tensor,
    slots: tl.tensor,
    BLOCK: tl.constexpr,
):
    """Each program walks over all sequences, and finds those of its own slots. Bad bounds are clamped."""
    j = tl.arange(0, BLOCK)
    slot = tl.program_id(0) * BLOCK + j
    owner = tl.full([BLOCK], -1, tl.int32)
    reached = tl.cast(0, tl.int32)
    chunks = tl.cast(0, tl.int32)
    for done in range(0, N + 1, BLOCK):
        i = done + j
        given = tl.load(cu_seqlens + i, mask=i <= N, other=0)
        bound = tl.minimum(tl.maximum(given, reached), T).to(tl.int32)
        before = tl.max(tl.where(j[None, :] < j[:, None], bound[None, :], reached), 1)
        bound = tl.maximum(bound, before)
        counts = tl.maximum(tl.cdiv(bound - before, size), at_least)
        first = chunks + tl.cumsum(tl.where((i > 0) & (i <= N), counts, 0), 0)
        owner += tl.sum(((first[None, :] <= slot[:, None]) & (i[None, :] <= N)).to(tl.int32), 1)
        reached, chunks = tl.max(bound, 0), tl.max(first, 0)
        if tl.program_id(0) == 0:
            tl.store(table + i, bound, mask=i <= N)
            tl.store(table + N + 1 + i, first, mask=i <= N)
    tl.store(table + 2 * (N + 1) + slot, owner, mask=slot < slots)


def plan_chunks(batch: int, tokens: int, size: int, cu_seqlens: Array | None, at_least: int = 0) -> Chunks:
    """Plan the table of the chunks. With `at_least=1`, an empty sequence has one too."""
    if cu_seqlens is None:
        each = ceil_div(tokens, size) if tokens else at_least
        return Chunks(size, batch, batch * each, None, each)
    N = cu_seqlens.shape[0] - 1
    slots = (tokens + N * (size - 1 + at_least)) // size
    table = cu_seqlens.new_empty((2 * (N + 1) + slots,), dtype=torch.int64)
    cu_seqlens.plan.launch(
        table_kernel, slots // 128 + 1, cu_seqlens, table, N, tokens, size, at_least, slots, BLOCK=128
    )
    return Chunks(size, N, slots, table)


def chunk_counts(batch: int, tokens: int, size: int, cu_seqlens: Tensor | None) -> list[int]:
    """Of each sequence, on the host."""
    lengths = [tokens] * batch if cu_seqlens is None else cu_seqlens.diff().tolist()
    return [ceil_div(length, size) for length in lengths]


def by_token(blocks: Tensor, batch: int, tokens: int, cu_seqlens: Tensor | None) -> Tensor:
    """Blocks [chunks, HV, C, ...] as [B, T, HV, ...], with zeros after the last packed sequence."""
    rows, size = blocks.movedim(2, 1).flatten(0, 1), blocks.shape[2]
    if cu_seqlens is None:
        return rows.unflatten(0, (batch, ceil_div(tokens, size) * size))[:, :tokens].clone()
    out, first = rows.new_zeros((1, tokens, *rows.shape[1:])), 0
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        out[0, start:end] = rows[first:][: end - start]
        first += ceil_div(end - start, size) * size
    return out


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
def locate_segment(i_segment: tl.tensor, table: tl.tensor, N: tl.tensor, each: tl.tensor):
    """Return a segment's sequence, and how many segments of that lie before it and after it: under 0 if unused."""
    if table is None:
        i_seq, earlier = i_segment // each, i_segment % each
        later = each - 1 - earlier
    else:
        i_seq = tl.minimum(tl.load(table + 2 * (N + 1) + i_segment), N - 1)
        earlier = i_segment - tl.load(table + N + 1 + i_seq)
        later = tl.load(table + N + 2 + i_seq) - 1 - i_segment
    return i_seq, earlier, later


@triton.jit
def cut_to_segment(sequence: tl.tuple, earlier: tl.tensor, size: tl.tensor, C: tl.constexpr):
    """What `locate_sequence` gives, for one of the sequence's segments of `size` tokens."""
    i_batch, start, length, first = sequence
    before = earlier * size
    return i_batch, start + before, tl.minimum(length - before, size), first + before // C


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
