"""Judging a KDA kernel that takes slot 0 of its pool for padding, as vLLM's do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .pools import writes


def _after_a_null_slot(pool: Tensor) -> Tensor:
    """Return a copy of the pool with one more slot in front, which holds NaN. Gaps between the slots stay."""
    shape = (len(pool) + 1, *pool.shape[1:])
    has_slots_outermost = pool.stride(0) == max(pool.stride())
    longer = pool.new_empty_strided(shape, pool.stride()) if has_slots_outermost else pool.new_empty(shape)
    longer[0], longer[1:] = torch.nan, pool
    return longer


def _padding_tokens(is_padding: Tensor, q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Return a mask [B, T] of the tokens that belong to the sequences that are padding."""
    if cu_seqlens is None:
        return is_padding[:, None].expand(q.shape[:2])
    of_sequences = is_padding.repeat_interleave(cu_seqlens.diff())
    return torch.nn.functional.pad(of_sequences, (0, q.shape[1] - len(of_sequences)))[None]


def pads_with_slot_0(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Declare that a kernel for `kda_decode` or `kda_prefill` takes slot 0 for padding, and not for a live slot.

    The kernel then never gets an index below 0 or past the pool. It gets a pool whose slot 0 holds NaN, and 0 as the
    index of all padding. It may write anything to that slot, and to the outputs of the padding.

    Args:
        kernel: A function with the arguments of `fused_recurrent_kda` or `chunk_kda`.

    Returns:
        The kernel to judge.

    Example:
        >>> compare.assert_matches("kda_decode", compare.pads_with_slot_0(my_decode))
    """

    @functools.wraps(kernel)
    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        pool, slots = options["initial_state"], options.get("ssm_state_indices")
        if slots is None:
            return kernel(q, k, v, g, beta, **options)
        is_padding = torch.ones(len(slots), dtype=torch.bool, device=slots.device)
        is_padding[[sequence for sequence, *_ in writes(options | {"q": q})]] = False
        shifted = (slots + 1).where((slots >= 0) & (slots < len(pool)), 0)
        shifted[is_padding] = 0
        given = options | {"initial_state": _after_a_null_slot(pool), "ssm_state_indices": shifted}
        if (accepted := options.get("num_accepted_tokens")) is not None:
            given["num_accepted_tokens"] = accepted.masked_fill(is_padding, 1)
        o = kernel(q, k, v, g, beta, **given)[0]
        pool.copy_(given["initial_state"][1:])
        options.get("out", o)[_padding_tokens(is_padding, q, options.get("cu_seqlens"))] = 0
        return o, pool

    return call
