"""Telling a reference that is written in torch from one in JAX, and translating the first kind."""

import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import torch
from torch import Tensor

from ..declare import tree
from ..declare.calling import as_nested_dicts, by_output, invoke
from ..declare.drawn import DrawnCall
from ..declare.fp4 import FP4, as_bytes, steps_of, to_fp4
from ..errors import CannotJudge, describe, is_out_of_room, origin
from . import aten, disk_cache, fp4
from .aten.nodes import widest
from .aten.table.entries import jax_dtype
from .reference import Arrays, Constants, Reference, mark_as_pure
from .traced.rules import is_float

_IN_JAX = (
    "A reference in JAX gets arrays in fp64, so write it with jax.numpy: jnp.einsum for torch.einsum, "
    "jax.nn.softmax(x) for x.softmax(-1), keepdims= for keepdim=, and jnp.where in place of an `if` on values"
)
_KEPT = 64  # translations, whose compiled code a later case with the same steps uses again


class Traceable(NamedTuple):
    """A reference as JAX can trace it."""

    reference: Reference
    shapes: dict[str, Any]  # of its outputs, nested as they are
    recording: aten.Recording | None = None  # if it is written in torch

    def confirm(self, truths: Mapping[str, Tensor]) -> None:
        """Raise unless a translation's outputs are those that torch computes in fp64."""
        if self.recording:
            for path in self.recording.exact.keys() & truths.keys():
                if self.recording.disagrees(path, truths[path]):
                    raise CannotJudge(
                        f"the reference's {path} is not the same in torch and in its translation to JAX, although both "
                        "compute in fp64. Either it depends on an order that torch leaves open, as when two writes "
                        "have one index, or this is a fault in kerntwin."
                    )


@functools.lru_cache(_KEPT)
def _as_reference(run: Callable[[Arrays], Arrays], paths: tuple[str, ...], nesting: "_Nesting") -> Callable[..., Any]:
    def translated(**inputs: object) -> dict[str, Any]:
        arrays = tree.leaves(inputs)
        return tree.replaced(nesting.tree, run({path: arrays[path] for path in paths}))

    return mark_as_pure(translated)


@dataclasses.dataclass(frozen=True)
class _Nesting:
    """The outputs' tree, with None for each leaf."""

    text: str
    tree: dict[str, Any] = dataclasses.field(compare=False)


def _as_tensor(leaf: object) -> Tensor | None:
    """A record among the results may also hold a name or a dtype, which is not judged."""
    if isinstance(leaf, bool | int | float | np.generic):
        return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
    if isinstance(leaf, jax.Array | np.ndarray):
        raise TypeError(f"it returns a {type(leaf).__name__}, and no torch tensor")
    return leaf if isinstance(leaf, Tensor) else None


def _with_fp4_results(drawn: DrawnCall, found: Traceable) -> Traceable:
    """Have the reference give the steps of each result that is declared as fp4."""
    shapes = {
        path: jax.eval_shape(fp4.steps_of, x)
        for path, x in tree.leaves(found.shapes).items()
        if x is not None and drawn.call.result(path, x.shape, is_float(x)).dtype is FP4
    }
    if not shapes:
        return found
    if odd := [path for path, x in shapes.items() if not x.shape or x.shape[-1] % 2]:
        raise drawn.refuse(f"{odd[0]} is declared as fp4, whose values come in pairs, but its last axis is not even")
    if recording := found.recording:

        def as_steps(results: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {path: steps_of(_packed(x)) if path in shapes else x for path, x in results.items()}

        exact, returned = as_steps(recording.exact), as_steps(recording.returned)
        recording = dataclasses.replace(recording, exact=exact, returned=returned)
    reference = dataclasses.replace(found.reference, fp4_results=tuple(shapes))
    return Traceable(reference, tree.replaced(found.shapes, shapes), recording)


def _packed(result: Tensor) -> Tensor:
    return to_fp4(result.double()) if result.is_floating_point() else result.to(torch.uint8)


def _translated(drawn: DrawnCall, constants: Constants, tensors: Mapping[str, Tensor]) -> Traceable:
    """Record the reference on these tensors. What it raises is not caught."""
    op, returned = drawn.op, {}
    in_fp4 = [path for path in tensors if drawn.call.inputs[path].dtype is FP4]
    tensors = {path: as_bytes(x) for path, x in tensors.items()}

    def outputs(copies: dict[str, Tensor]) -> dict[str, Tensor]:
        with fp4.RecordedAsBytes():
            inputs = constants.with_arrays(copies | {path: copies[path].view(FP4) for path in in_fp4})
            results = by_output(op.outputs, invoke(op.reference, op.reference, inputs))
            returned.update(as_nested_dicts(results, _as_tensor))
            return {path: as_bytes(x) for path, x in tree.tensors_in(returned).items()}

    with torch.random.fork_rng([] if drawn.device == "cpu" else [torch.cuda.current_device()]):
        recording = aten.record(outputs, tensors, [slot.path for slot in drawn.call.gradients.values()])
    nesting = as_nested_dicts(returned, lambda x: None)
    function = _as_reference(aten.as_jax(recording.steps), tuple(tensors), _Nesting(repr(nesting), nesting))
    shapes = {path: jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for path, x in recording.exact.items()}
    reference = Reference.of_a_translation(dataclasses.replace(op, reference=function), constants)
    return _with_fp4_results(drawn, Traceable(reference, tree.replaced(nesting, shapes), recording))


def translated_in_any_dtype(drawn: DrawnCall, constants: Constants, tensors: Mapping[str, Tensor]) -> Traceable:
    """A reference may be written for fp64 alone. It may multiply inputs of two dtypes, or use an op that bf16 lacks."""
    try:
        return _translated(drawn, constants, tensors)
    except RuntimeError as error:
        if is_out_of_room(error) or isinstance(error, aten.Untranslatable):
            raise
        try:
            widened = {path: x if x.dtype is FP4 else x.to(widest(x.dtype)) for path, x in tensors.items()}
            return _translated(drawn, constants, widened)
        except RuntimeError:
            raise error from None


def _shapes(reference: Reference, arrays: Arrays) -> Arrays:
    outputs = functools.partial(reference.outputs, reference.op.reference)
    key = ("shapes", reference.named(reference.op.reference), disk_cache.signature(arrays))
    return disk_cache.value(lambda: jax.eval_shape(outputs, arrays), *key)


def _no_autograd_function() -> AbstractContextManager[object]:
    """The forward of such a function may run on JAX's arrays, and its backward would then be passed over in silence."""
    error = TypeError("it calls a torch.autograd.Function")
    context = torch.autograd.function.BackwardCFunction  # Each `apply` makes one.
    return mock.patch.object(context, "__init__", side_effect=error)


def wanted_jax(error: BaseException) -> bool:
    """Return whether a function that raised this on torch's tensors is plainly written in JAX."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    lacks_a_method = (
        isinstance(error, AttributeError) and isinstance(error.obj, Tensor) and hasattr(jax.Array, str(error.name))
    )
    was_refused = isinstance(error, TypeError) and str(Tensor) in str(error)  # JAX hides its own frames from these.
    return lacks_a_method or was_refused or any(module.partition(".")[0] == "jax" for module in modules)


def _cause(error: Exception) -> str:
    what = str(error) if isinstance(error, aten.Untranslatable) else describe(error).splitlines()[0]
    where = origin(error)["location"]
    return f"{what}, at {where}" if where else what


def traceable(drawn: DrawnCall, constants: Constants, arrays: Arrays, tensors: Mapping[str, Tensor]) -> Traceable:
    """Return the op's reference as JAX can trace it. `arrays` and `tensors` have the same inputs.

    A function such as `x.var(-1)` runs in both frameworks, and means two things. It is JAX unless annotated as torch.
    """
    annotations = [p.annotation for p in inspect.signature(drawn.op.reference).parameters.values()]
    in_jax: Exception | None = None
    if not any(each in (Tensor, "Tensor", "torch.Tensor") for each in annotations):
        in_fp4 = tuple(path for path, x in tensors.items() if x.dtype is FP4)
        reference = dataclasses.replace(Reference.of(drawn.op, constants), fp4_inputs=in_fp4)
        try:
            with _no_autograd_function():
                shapes = _shapes(reference, arrays)
        except Exception as error:
            if is_out_of_room(error):
                raise
            in_jax = error
        else:
            return _with_fp4_results(drawn, Traceable(reference, shapes))
    try:
        return translated_in_any_dtype(drawn, constants, tensors)
    except Exception as error:
        if is_out_of_room(error):
            raise
        if in_jax and (wanted_jax(error) or drawn.op.has_marks):
            raise drawn.refuse(f"JAX cannot trace the reference ({_cause(in_jax)}). {_IN_JAX}.") from in_jax
        if isinstance(error, aten.Untranslatable):
            raise drawn.refuse(f"the reference cannot be run in fp64: {_cause(error)}") from error
        what = f"the reference raises on torch's tensors ({_cause(error)})"
        if in_jax:
            what += f", and JAX cannot trace it either ({_cause(in_jax)}). {_IN_JAX}."
        raise drawn.refuse(what) from error
