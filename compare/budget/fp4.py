"""fp4 on the reference's side. `declare/fp4.py` says how it is packed, and what a step is."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from ..declare.fp4 import FP4, SIGN_BIT, SIZES, as_bytes
from .aten import Untranslatable
from .traced.rules import is_float


def _nibbles(packed: Array) -> Array:
    pairs = packed.astype(jnp.uint8)
    return jnp.stack([pairs & 15, pairs >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def values_of(packed: Array) -> Array:
    """Unpack bytes to fp64."""
    return jnp.array([*SIZES, *(-size for size in SIZES)], jnp.float64)[_nibbles(packed)]


def steps_of(result: Array) -> Array:
    """Return the steps of a reference's result. Integers are packed bytes, and floats are rounded to fp4 first."""
    if not is_float(result):
        nibbles = _nibbles(result).astype(jnp.int8)
        return jnp.where(nibbles < SIGN_BIT, nibbles, SIGN_BIT - nibbles)
    rounded = result.astype(jnp.float64).clip(-SIZES[-1], SIZES[-1]).astype(jnp.float4_e2m1fn)
    halves = (2 * rounded.astype(jnp.float64)).astype(jnp.int8)
    steps = sum((jnp.abs(halves) >= int(2 * size)).astype(jnp.int8) for size in SIZES[1:])
    return jnp.sign(halves) * steps


def _is_fp4(x: object) -> bool:
    return x is FP4 or (isinstance(x, Tensor) and x.dtype is FP4)


def _in_bytes(x: object) -> object:
    if isinstance(x, Tensor):
        return as_bytes(x)
    return torch.uint8 if x is FP4 else x


class RecordedAsBytes(TorchDispatchMode):
    """Within a recording, the code sees its fp4 tensors as they are, while the recorder sees only their bytes."""

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not any(map(_is_fp4, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        with _disable_current_modes():
            if op is torch.ops.aten.view.dtype:
                return op(*args, **kwargs)
            if not all(_is_fp4(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | torch.dtype)):
                raise Untranslatable(f"{op} computes with fp4. Unpack it first, from `.view(torch.uint8)`")
            args, kwargs = tree_map(_in_bytes, (args, kwargs))
        moved = op(*args, **kwargs)
        with _disable_current_modes():
            return tree_map(lambda x: x.view(FP4) if isinstance(x, Tensor) and x.dtype is torch.uint8 else x, moved)
