"""Leaving out of a verdict the elements that nobody reads. Both sides get zeros there."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ...declare import Inputs, tree
from ...declare.slots import gradient_label
from ...errors import BadInput
from .rehearsal import RETURNED, WRITTEN


def _where(mask: Tensor, x: Any, other: Any) -> Any:
    if isinstance(x, Tensor):
        return x.where(mask.to(x.device), other)
    return jnp.where(np.array(mask.tolist()), x, other)


def _fits(mask: Tensor, shape: tuple[int, ...]) -> bool:
    return mask.ndim <= len(shape) and all(
        n in (1, size) for n, size in zip(mask.shape[::-1], shape[::-1], strict=False)
    )


class Masks:
    """Boolean tensors that are True where somebody reads, by the name of a result, a branch of them, or a gradient."""

    def __init__(self, given: Tensor | Mapping[str, Tensor] | None) -> None:
        self._is_bare = isinstance(given, Tensor)
        self._masks = dict.fromkeys((RETURNED, WRITTEN), given) if isinstance(given, Tensor) else dict(given or {})
        for mask in self._masks.values():
            if not (isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.any()):
                raise BadInput("mask: expected a tensor of booleans, which is True for at least one element")

    def _of(self, label: str) -> Tensor | None:
        name = tree.innermost(label, self._masks)
        return None if name is None else self._masks[name]

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise unless each mask names some of these results and gradients, and fits them."""
        if not self._is_bare and (unknown := sorted(self._masks.keys() - tree.with_branches(shapes))):
            raise BadInput(f"mask: {unknown[0]!r} is no result or gradient. Expected one of: {', '.join(shapes)}.")
        for label, shape in shapes.items():
            if (mask := self._of(label)) is not None and not _fits(mask, shape):
                raise BadInput(
                    f"mask: its shape {list(mask.shape)} does not broadcast to {list(shape)}, that of {label}"
                )

    def on_results(self, results: dict[str, object], like: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
        """`like` has the reference's shapes by path. A kernel's results stand in the same order, under any names."""
        arrays = {path: x for path, x in tree.leaves(results).items() if isinstance(x, Tensor | jax.Array)}
        names = arrays if arrays.keys() == like.keys() or len(arrays) != len(like) else like
        masked = {}
        for name, (path, x) in zip(names, arrays.items(), strict=True):
            if (mask := self._of(name)) is not None and _fits(mask, x.shape):
                masked[path] = _where(mask, x, x.new_zeros(()) if isinstance(x, Tensor) else jnp.zeros((), x.dtype))
        return tree.replaced(results, masked)

    def on_the_references_gradients(self, inputs: Inputs) -> Inputs:
        masked = {}
        for path, x in tree.leaves(inputs).items():
            if (mask := self._of(gradient_label(path))) is not None:
                masked[path] = _where(mask, x, x.detach() if isinstance(x, Tensor) else jax.lax.stop_gradient(x))
        return tree.replaced(inputs, masked)

    def on_the_kernels_gradients(self, inputs: Inputs) -> None:
        """The kernel must get its inputs as they are, so this uses hooks."""
        for path, x in tree.tensors_in(inputs).items():
            if (mask := self._of(gradient_label(path))) is not None and x.requires_grad:
                x.register_hook(lambda gradient, mask=mask: _where(mask, gradient, 0))
