"""Calls on a pool of states: their inputs, and what the judge sees of a kernel that updates the pool in place."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from jax_ref import EXACT, Marks
from jax_ref.kda_pool import kda_in_pool

from ...declare import Draw, Inputs
from ..naming import FP32
from .inputs import KdaInputs

_ODD_NAN = -127  # As bits, this is a NaN in all three dtypes, and not the one that a conversion gives.


@dataclass(frozen=True)
class PoolInputs:
    """`tokens`, with a pool for its states. With no `slots`, they are updated in place where they are."""

    tokens: KdaInputs
    size: int
    slots: tuple[int, ...] | tuple[tuple[int, ...], ...] | None = None
    accepted: tuple[int, ...] | None = None
    pool_dtype: torch.dtype = FP32
    v_dtype: torch.dtype | None = None
    beta_per_channel: bool = False
    out: bool = False

    def __call__(self, draw: Draw) -> Inputs:
        x = self.tokens(draw)
        del x["output_final_state"]
        pool = draw.normal(self.size, *x["initial_state"].shape[1:], std=0.5, dtype=self.pool_dtype)
        x |= {"initial_state": pool, "inplace_final_state": True}
        for name, values in (("ssm_state_indices", self.slots), ("num_accepted_tokens", self.accepted)):
            if values is not None:
                x[name] = torch.tensor(values, dtype=torch.int64 if self.tokens.v_first else torch.int32)
        if self.v_dtype:
            x["v"] = draw.normal(*x["v"].shape, dtype=self.v_dtype)
        if self.beta_per_channel:
            x["beta"] = draw.normal(*x["v"].shape)
        return x | ({"out": draw.normal(*x["v"].shape)} if self.out else {})


def writes(x: Inputs) -> list[tuple[int, int, list[int]]]:
    """For each sequence that is no padding: its number, the slot that it starts from, and the slots that it writes."""
    (B, T), size = x["q"].shape[:2], len(x["initial_state"])
    lengths = [T] * B if x.get("cu_seqlens") is None else x["cu_seqlens"].diff().tolist()
    rows = x["ssm_state_indices"].tolist() if "ssm_state_indices" in x else range(len(lengths))
    accepted = x["num_accepted_tokens"].tolist() if "num_accepted_tokens" in x else [1] * len(lengths)
    found = []
    for n, (row, count, length) in enumerate(zip(rows, accepted, lengths, strict=True)):
        slots = row if isinstance(row, list) else [row]
        if 1 <= count <= len(slots) and 0 <= slots[count - 1] < size:
            found.append((n, slots[count - 1], slots[:length]))
    return found


def _integers(pool: Tensor) -> Tensor:
    return pool.view(torch.int32 if pool.itemsize == 4 else torch.int16)


def observed(kernel: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """The kernel, returning o, the caller's own pool, and how many bytes changed in each slot that is not its to write.

    So a kernel fails if it updates a copy of the pool, ignores `out`, or changes one bit of another slot.

    During the call, a slot that only empty sequences name holds a NaN that changes when it is converted. In a pool of
    16 bits, that shows a kernel which stores the state that it read, with no need of a race.
    """
    if getattr(kernel, "observed", False):
        return kernel

    @functools.wraps(kernel)
    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        def bits() -> Tensor:
            return pool.clone(memory_format=torch.contiguous_format).flatten(1).view(torch.uint8)

        pool, sequences = options["initial_state"], writes(options | {"q": q})
        its_own = {slot for *_, slots in sequences for slot in slots}
        read = {source for _, source, slots in sequences if slots}
        idle = sorted({source for _, source, _ in sequences} - read - its_own)
        others = torch.tensor([slot not in its_own for slot in range(len(pool))], device=pool.device)
        kept = pool[idle]
        _integers(pool)[idle] = _ODD_NAN
        before = bits()
        try:
            o = kernel(q, k, v, g, beta, **options)[0]
            changed = (bits() != before).count_nonzero(1)
        finally:
            pool[idle] = kept
        return options.get("out", o), pool, (changed * others).float()

    call.observed = True  # type: ignore[attr-defined]
    return call


def reference(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    cu_seqlens: Sequence[int] | None = None,
    has_initial_state: Array | None = None,
    marks: Marks = EXACT,
    **options: Any,
) -> tuple[Array, ...]:
    """The truth of what `observed` returns."""
    maths = {name: x for name, x in options.items() if name not in ("out", "inplace_final_state")}
    o, pool = kda_in_pool(
        q, k, v, g, beta, cu_seqlens=cu_seqlens, has_initial_state=has_initial_state, marks=marks, **maths
    )
    return o, pool, jnp.zeros(len(pool), pool.dtype)


def chunkwise(q: Any, k: Any, v: Any, g: Any, beta: Any, *, marks: Marks = EXACT, **options: Any) -> tuple[Any, ...]:
    return reference(q, k, v, g, beta, marks=marks, chunkwise=True, **options)
