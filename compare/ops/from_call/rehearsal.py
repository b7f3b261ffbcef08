"""Learning what a reference does, from plain calls of it."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import jax
import torch
from torch import Tensor

from ...budget.aten.nodes import widest
from ...budget.aten.table.entries import jax_dtype
from ...budget.bridge import in_fp64_on
from ...budget.torch_reference import wanted_jax
from ...declare import Inputs, tree
from ...declare.fp4 import FP4, as_bytes
from ...harness.poison import same_bits
from .sides import Side

RETURNED, WRITTEN = "y", "written"  # what reports call the results


class Rehearsal(NamedTuple):
    """What a reference in torch did in one call."""

    results: dict[str, Tensor]  # by path: what it returned, and what it wrote
    written: tuple[str, ...]  # the paths of the inputs that it wrote
    returns: bool  # whether it returned any tensor but those. If not, a kernel may return None.


def results_of(returned: object, inputs: Inputs, written: tuple[str, ...]) -> dict[str, object]:
    """Return all the results of a call. One of complex numbers gets a last axis, for its two parts."""
    tensors = tree.leaves(inputs)
    results = {RETURNED: returned, WRITTEN: {path: tensors[path] for path in written} or None}
    pairs = {
        path: torch.view_as_real(x.resolve_conj()) for path, x in tree.tensors_in(results).items() if x.is_complex()
    }
    return tree.replaced(results, pairs)


def rehearse(reference: Side, inputs: Inputs) -> Rehearsal:
    """Call the reference on copies of the inputs. What it raises is not caught."""
    before = tree.tensors_in(inputs)
    copies = {path: x.detach().clone().requires_grad_(x.requires_grad).clone() for path, x in before.items()}
    given = tree.replaced(inputs, copies)
    returned = reference(given)
    written = tuple(
        path
        for path, x in tree.tensors_in(given).items()
        if path in before and (x is not copies[path] or x._version or not same_bits(x.detach(), before[path].detach()))
    )
    if any(isinstance(x, jax.Array) for x in tree.leaves([returned]).values()):
        raise _IsJax
    returns = any(all(x is not copies[path] for path in written) for x in tree.tensors_in([returned]).values())
    return Rehearsal(tree.tensors_in(results_of(returned if returns else None, given, written)), written, returns)


class _IsJax(Exception):
    """The reference took torch's tensors for arrays, and returned JAX's."""


def _as_the_truth_has(x: Tensor) -> jax.ShapeDtypeStruct:
    shape = (*x.shape[:-1], 2 * x.shape[-1]) if x.dtype is FP4 else x.shape
    return jax.ShapeDtypeStruct(shape, jax_dtype(widest(x.dtype)))


def shapes_in_jax(reference: Side, inputs: Inputs) -> dict[str, tuple[int, ...]]:
    """Return the shapes of what a reference in JAX returns, by path."""
    tensors, shapes = tree.tensors_in(inputs), {}

    def call(arrays: dict[str, jax.Array]) -> None:
        results = tree.leaves({RETURNED: reference(tree.replaced(inputs, arrays))})
        shapes.update({path: x.shape for path, x in results.items() if isinstance(x, jax.Array)})

    with in_fp64_on("cpu"):
        jax.eval_shape(call, {path: _as_the_truth_has(x) for path, x in tensors.items()})
    return shapes


def rehearse_unless_in_jax(reference: Side, inputs: Inputs) -> Rehearsal | None:
    """Return None for a reference in JAX. If it runs in neither framework, its own exception is raised."""
    try:
        return rehearse(reference, inputs)
    except Exception as in_torch:
        try:
            shapes_in_jax(reference, inputs)
        except Exception as in_jax:
            raise (in_jax if isinstance(in_torch, _IsJax) or wanted_jax(in_torch) else in_torch) from None
        return None


def with_outputs_spoiled(reference: Side, inputs: Inputs, rehearsal: Rehearsal) -> Inputs:
    """Spoil each input that the reference only overwrites. It may still hold the right values from an earlier call."""
    tensors = tree.tensors_in(inputs)
    users = Counter(x.untyped_storage().data_ptr() for x in tensors.values())
    for path in rehearsal.written:
        x = tensors[path]
        if users[x.untyped_storage().data_ptr()] == 1 and not x.requires_grad:
            bits = as_bytes(other := x.clone())
            bits.copy_(torch.full_like(bits, torch.nan) if bits.is_floating_point() else ~bits)
            with contextlib.suppress(Exception):  # It has read the integers, and they are out of range.
                results = rehearse(reference, spoiled := tree.replaced(inputs, {path: other})).results
                inputs = spoiled if _are_equal(results, rehearsal.results) else inputs
    return inputs


def _are_equal(some: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    return some.keys() == others.keys() and all(same_bits(x.detach(), others[k].detach()) for k, x in some.items())
