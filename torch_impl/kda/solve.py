"""The inverse of a unit lower triangular block, by block substitution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import FLOATS, expect
from ..launch import MMA_SYNC, dot_precision, strided
from ..no_backward import refuse_backward, refuse_tangents
from ..plan import plan_for
from ..tile_math import dot
from .padding import token_output
from .sequences import check_bounds, check_packing, locate_chunk, plan_chunks
from .spans import other_half
from .tiles import load_tokens, store_tokens


@triton.jit
def invert(A: tl.tensor, C: tl.constexpr, LEVELS: tl.constexpr, OPERANDS: tl.constexpr, PRECISION: tl.constexpr):
    """(I + A)^-1 for a strictly lower fp32 tile [C, C], by products in the dtype OPERANDS.

    With the diagonal blocks X and Y inverted, the block below them is -Y^-1 A X^-1. Each level does that for all pairs
    of blocks at once. No power of A is formed: on correlated keys those grow huge and then have to cancel.
    """
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(j == (i ^ 1), -A, 0.0))
    minus_A = (-A).to(OPERANDS)
    for level in range(1, LEVELS):
        blocks = inverse.to(OPERANDS)
        below = other_half(i, 1 << level, C) * dot(blocks, minus_A, None, PRECISION)
        inverse = dot(below.to(OPERANDS), blocks, inverse, PRECISION)
    return inverse


@triton.jit(do_not_specialize=["N", "T"])
def solve_kernel(
    A: tl.tuple,
    out: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    C: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    i_head = pid % H
    tokens = locate_chunk(pid // H, table, N, T, C)
    i = tl.arange(0, C)
    b_A = tl.where(i[None, :] < i[:, None], load_tokens(A, tokens, i_head, i, C).to(tl.float32), 0.0)
    store_tokens(out, tokens, T, i_head, H, i, C, invert(b_A, C, LEVELS, tl.float32, PRECISION))


def _plan(buffers: Sequence[Any], options: tuple[torch.dtype, str]) -> list[Any]:
    (A, cu_seqlens), (output_dtype, precision) = buffers, options
    B, T, H, C = A.shape
    chunks = plan_chunks(B, T, C, cu_seqlens)
    out = token_output(A, chunks, output_dtype)
    A.plan.launch(
        solve_kernel, chunks.slots * H, strided(A), out, chunks.table, chunks.sequences, T, H,
        C=C, LEVELS=C.bit_length() - 1, PRECISION=precision, num_warps=C // 16, **MMA_SYNC,
    )  # fmt: skip
    return [out]


@torch.library.custom_op("kerntwin::solve_tril", mutates_args=())
def _solve_tril(
    A: Tensor, cu_seqlens: Tensor | None, output_dtype: torch.dtype, as_fine_as_fp32: bool = False
) -> Tensor:
    if cu_seqlens is not None:
        check_bounds(cu_seqlens, A.shape[1])
    # A caller who asks for more than bf16 gets more, whatever the input's dtype.
    precision = dot_precision(torch.float32 if A.dtype == torch.float32 else output_dtype)
    if as_fine_as_fp32:
        precision = "tf32x3"
    tensors = (A, None if cu_seqlens is None else cu_seqlens.contiguous())
    return plan_for(_plan, tensors, (output_dtype, precision), varying={0: (0, 1), 1: (0,)}).run(tensors)[0]


@_solve_tril.register_fake
def _(A: Tensor, cu_seqlens: Tensor | None, output_dtype: torch.dtype, as_fine_as_fp32: bool = False) -> Tensor:
    return A.new_empty(A.shape, dtype=output_dtype)


refuse_backward(_solve_tril, "solve_tril has no backward. Detach A, or train with chunk_kda.")


def validate(A: Tensor, cu_seqlens: Tensor | None, output_dtype: torch.dtype | None) -> None:
    expect("A", A, ["B", "T", "H", "C"], {}, FLOATS, None)
    if A.shape[-1] not in (16, 32, 64):
        raise ValueError(f"A: expected a last axis C of 16, 32 or 64, got shape {list(A.shape)}")
    if output_dtype is not None and output_dtype not in FLOATS:
        raise TypeError(f"output_dtype: expected one of {FLOATS} or None, got {output_dtype}")
    if cu_seqlens is not None:
        check_packing(cu_seqlens, A.shape[0], A.device)


def _also_in_flas_order(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """fla's third positional argument is `chunk_indices`, and its fourth the dtype."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 2 and (len(args) > 3 or isinstance(args[2], Tensor) or "output_dtype" in kwargs):
            return function(*args[:2], *args[3:], chunk_indices=args[2], **kwargs)
        return function(*args, **kwargs)

    return either


@_also_in_flas_order
def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    *,
    chunk_indices: Tensor | None = None,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
) -> Tensor:
    """Return (I + A)^-1 for every chunk and head.

    Args:
        A: [B, T, H, C] with C in 16, 32 or 64. Each run of C tokens holds the rows of one strictly lower block. What
            lies on or above the diagonal is ignored.
        cu_seqlens: [N + 1] bounds of packed sequences, each of which starts a new block.
        output_dtype: None is A's dtype.
        chunk_indices: fla-core's table of the blocks. It follows from `cu_seqlens`, so it is not read. It may also
            come third, before the dtype, as in fla-core.
        dot_precision: any of fla-core's values but "tf32" makes the products as fine as fp32, whatever torch allows.
        method, use_graph: fla-core's speed hints, which are ignored.

    Returns:
        The inverses in A's layout. There is no backward.

    Example:
        >>> inverse = torch_impl.solve_tril(torch.randn(1, 128, 2, 64, device="cuda") / 64)
    """
    validate(A, cu_seqlens, output_dtype)
    if chunk_indices is not None and not isinstance(chunk_indices, Tensor):
        raise TypeError(f"chunk_indices: expected a tensor or None, got {type(chunk_indices).__name__}")
    if dot_precision not in (None, "tf32", "ieee", "tf32x3", "bf16x3"):
        raise ValueError(f'dot_precision: expected "ieee", "tf32", "tf32x3", "bf16x3" or None, got {dot_precision!r}')
    refuse_tangents("solve_tril", (A,))
    return _solve_tril(A, cu_seqlens, output_dtype or A.dtype, dot_precision not in (None, "tf32"))
