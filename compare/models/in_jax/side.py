"""A JAX model as the model or as the reference."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from ...budget.bridge import in_fp64_on, to_jax, to_torch
from ...declare import tree
from ...harness.jax_kernels import as_jax
from ..calls import Batch, ModuleCall, Observed, Seen
from ..cotangents import Cotangents
from ..parts import Followed, Function, Port
from ..sharing import Sharing
from ..weights import Role, Stored, Weight
from . import observing
from .cutting import Cutter, shared_boundaries
from .equations import inputs_of, run_in_fp64
from .structure import Structure, branches_of
from .tracing import Trace, trace_model

_UNJITTED = "The model ran one operation at a time, and not under jit."


def _in_fp64(x: Array | Tensor) -> jax.ShapeDtypeStruct:
    dtype = jnp.dtype(str(x.dtype).removeprefix("torch."))
    return jax.ShapeDtypeStruct(x.shape, jnp.float64 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def _weight_port(weight: Weight, backward: bool, call: ModuleCall) -> Port:
    is_trained = backward and weight.is_trained
    return Port(call.relative(weight.name), weight.value, call.given.time, weight=weight, is_trained=is_trained)


class JaxSide:
    """It is a `Side`."""

    def __init__(self, model: object) -> None:
        self._structure = Structure(model)
        self._functions: dict[str, Function] = {}
        self._wide_trace: Trace | None = None

    @property
    def kind(self) -> str:
        return self._structure.kind

    def module_names(self) -> list[str]:
        return ["", *(name for name, _ in branches_of(self._structure.with_arrays({})))]

    def takes_tf32(self, in_convolutions: bool) -> bool:
        return jax.config.values["jax_default_matmul_precision"] not in ("highest", "float32")

    @functools.cached_property
    def _state(self) -> dict[str, Stored]:
        roles = dict.fromkeys(self._structure.parameters, Role.PARAMETER)
        return {
            name: Stored(to_torch(x), roles.get(name, Role.BUFFER), name, name in roles)
            for name, x in self._structure.arrays.items()
        }

    def state(self) -> dict[str, Stored]:
        return self._state

    def observe(self, batch: Batch, cotangents: Cotangents | None, device: torch.device) -> Observed:
        tensors, weights = tree.tensors_in(batch), self._structure.arrays
        arrays = {path: as_jax(x.to(device)) for path, x in tensors.items()}
        trained = {*self._structure.parameters, *(path for path, x in tensors.items() if x.requires_grad)}
        trace = trace_model(self._structure, weights, batch, arrays)
        return Observed(observing.observe(trace, weights, arrays, trained, cotangents), notes=(_UNJITTED,))

    def _trace_in_fp64(self, batch: Batch) -> Trace:
        if self._wide_trace is None:
            weights, arrays = (
                {k: _in_fp64(x) for k, x in each.items()} for each in (self._structure.arrays, tree.tensors_in(batch))
            )
            self._wide_trace = trace_model(self._structure, weights, batch, arrays)
        return self._wide_trace

    def follow(
        self, batch: Batch, weights: Mapping[str, Weight], sharing: Sharing, backward: bool, device: torch.device
    ) -> Followed:
        ports: list[Callable[[ModuleCall], Port]] = [
            *(functools.partial(_weight_port, weights[name], backward) for name in sorted(weights)),
            *(
                functools.partial(lambda path, x, call: Port(path, x.detach()), *each)
                for each in sorted(tree.tensors_in(batch).items())
            ),
        ]
        with in_fp64_on(device.type):
            trace = self._trace_in_fp64(batch)
            cutter = Cutter(trace, sharing, dict(zip(inputs_of(trace), ports, strict=True)), self._functions)
            parts = [cutter.part(each.call) for each in cutter.shared if each.crossing is each.call.made]
        shown = {each.crossing.tensors[path] for each in cutter.shared for path in each.pairs.values()}
        ranks = any(eqn.primitive.name in ("top_k", "sort", "argmax") for eqn in trace.jaxpr.eqns)
        return Followed(parts, shown, None if ranks else [])

    def own_gradients(self, name: str, call: ModuleCall, weights: Mapping[str, Weight]) -> dict[Weight, Tensor]:
        return {}

    def run_in_fp64(
        self,
        batch: Batch,
        weights: Mapping[str, Tensor],
        sharing: Sharing,
        rankings: Sequence[Tensor],
        at_boundary: Callable[[Seen, Tensor], Tensor],
    ) -> int:
        def crossed(number: int, operands: list[Array]) -> list[Array]:
            for operand, path in shared[number].pairs.items() if number in shared else ():
                if jnp.issubdtype(operands[operand].dtype, jnp.floating):
                    x = to_torch(jnp.asarray(operands[operand]))
                    operands[operand] = to_jax(at_boundary(shared[number].crossing.tensors[path], x))
            return operands

        device = next((x.device for x in weights.values()), torch.device("cpu"))
        with in_fp64_on(device.type):
            trace = self._trace_in_fp64(batch)
            shared = {each.eqn.params["number"]: each for each in shared_boundaries(trace, sharing)}
            tensors = (*sorted(weights.items()), *sorted(tree.tensors_in(batch).items()))
            # The weights stay in their own dtypes until they are used.
            run_in_fp64(trace.jaxpr, [to_jax(x.to(device), widen=False) for _, x in tensors], crossed)
        return 0
