"""A reference that is written in torch, which torchax turns into JAX."""

import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import torch
from torch import Tensor

from ..declare import tree
from ..declare.calling import by_output, invoke
from ..declare.drawn import DrawnCall
from ..errors import CannotJudge, describe, is_out_of_room, origin
from . import disk_cache
from .bridge import to_torch
from .reference import Arrays, Constants, Reference

_IN_JAX = (
    "A reference gets JAX arrays in fp64, so write it with jax.numpy: jnp.einsum for torch.einsum, "
    "jax.nn.softmax(x) for x.softmax(-1), keepdims= for keepdim=, and jnp.where in place of an `if` on values"
)
_AGREEMENT = 0.02  # torch rounds where the reference casts, so only a gross difference shows


@functools.cache
def load_torchax() -> Any:
    """Import torchax 0.0.13 with two corrections. Raises CannotJudge if it is installed but does not fit this torch.

    It registers a device with torch, after which no backward runs on a GPU in that process. Here that device stays
    nameless. And it lists the overloads for named tensors, which torch 2.13 has dropped.
    """
    find = torch._ops.OpOverloadPacket.__getattr__

    def or_any_other(packet: Any, name: str) -> Any:
        dropped = "name" in name.lower() and not name.startswith("_") and name not in packet.overloads()
        return find(packet, packet.overloads()[0] if dropped else name)

    with (
        mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", or_any_other),
        mock.patch.object(torch.utils, "rename_privateuse1_backend"),
        mock.patch.object(torch, "_register_device_module"),
    ):
        try:
            import torchax.interop

            torchax.default_env()
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "torchax":
                raise
            raise CannotJudge(
                f"the reference is in torch, but torchax does not load with torch {torch.__version__} "
                f"and jax {jax.__version__} ({describe(error).splitlines()[0]}). Use torch 2.13 or older, or else JAX. "
                f"{_IN_JAX}."
            ) from error
    sys.modules.setdefault("torch.privateuseone", torchax.device_module)
    return torchax


@functools.cache
def _in_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    torchax = load_torchax()

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        device = torch.device("privateuseone", 0)
        with mock.patch.object(torchax.tensor.Tensor, "device", device), torchax.default_env(), device:
            return torchax.interop.jax_view(function)(*args, **kwargs)

    return translated


def _in_torch(drawn: DrawnCall, constants: Constants, arrays: Arrays) -> dict[str, Tensor] | None:
    """The reference's outputs on torch tensors in fp64, if it is a function of those."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.device(drawn.judged_on):
            inputs = constants.with_arrays({path: to_torch(x) for path, x in arrays.items()})
            returned = by_output(drawn.op.outputs, invoke(drawn.op.reference, drawn.op.reference, inputs))
    except Exception:
        return None
    return tree.tensors_in(returned) or None


def _shapes(reference: Reference, arrays: Arrays) -> Arrays:
    outputs = functools.partial(reference.outputs, reference.op.reference)
    key = ("shapes", reference.named(reference.op.reference), disk_cache.signature(arrays))
    return disk_cache.value(lambda: jax.eval_shape(outputs, arrays), *key)


def _translated(
    drawn: DrawnCall, constants: Constants, arrays: Arrays, in_torch: dict[str, Tensor]
) -> tuple[Reference, Arrays]:
    reference = Reference.of(dataclasses.replace(drawn.op, reference=_in_jax(drawn.op.reference)), constants)
    nested = jax.jit(functools.partial(reference.outputs, reference.op.reference))(arrays)
    outputs = tree.leaves(nested)
    for name, expected in in_torch.items():
        got, expected = (x.double().nan_to_num(0, 0, 0) for x in (to_torch(outputs[name]), expected))
        if in_torch[name].is_floating_point() and (got - expected).norm() > _AGREEMENT * expected.norm():
            raise ValueError(f"its {name} is not what torch computes")
    return reference, jax.eval_shape(lambda: nested)


def traceable(drawn: DrawnCall, constants: Constants, arrays: Arrays) -> tuple[Reference, Arrays]:
    """Returns the reference as JAX can trace it, and the shapes and dtypes of its outputs, nested as they are.

    A function such as `x.var(-1)` runs in both frameworks, and means two things. It is JAX unless annotated as torch.
    """
    annotations = [p.annotation for p in inspect.signature(drawn.op.reference).parameters.values()]
    problem: Exception = TypeError("its arguments are annotated as torch tensors")
    if not any(each in (Tensor, "Tensor", "torch.Tensor") for each in annotations):
        try:
            return (reference := Reference.of(drawn.op, constants)), _shapes(reference, arrays)
        except Exception as error:
            if is_out_of_room(error):
                raise
            problem = error
    what = "JAX cannot trace the reference"
    branches_on_values = isinstance(problem, jax.errors.TracerBoolConversionError)  # torchax could not trace it either.
    if not branches_on_values and (in_torch := _in_torch(drawn, constants, arrays)):
        try:
            return _translated(drawn, constants, arrays, in_torch)
        except CannotJudge:
            raise
        except ImportError as error:
            what = "the reference is in torch, which needs torchax (`pip install torchax`) and torch 2.13 or older"
            problem = error
        except Exception as error:
            what, problem = "torchax cannot turn the reference into JAX", error
    cause = describe(problem).splitlines()[0]
    if where := origin(problem)["location"]:
        cause += f", at {where}"
    raise drawn.refuse(f"{what} ({cause}). {_IN_JAX}.")
