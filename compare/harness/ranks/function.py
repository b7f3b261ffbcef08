"""The `Caller` of a sharded function: every rank makes an ordinary guarded call on its own pieces."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...declare import Case, Inputs, Op
from ...declare.calling import by_name, call, required
from ...declare.drawn import Drawn
from ..caller import Run, TorchCaller
from .pieces import Placed, placed
from .team import Team, first_of


@dataclass(frozen=True)
class _Call:
    """One rank's order. It holds data only, since a declaration's functions may not pickle."""

    op: dict[str, Any]  # fields of an Op
    case: dict[str, Any]
    positional: tuple[str, ...]
    inputs: Inputs
    cotangents: dict[str, Tensor]
    shapes: dict[str, tuple[int, ...]]  # of its pieces of the outputs
    exact: Collection[str]
    dtensors: dict[str, tuple[Placed, tuple[int, ...]]]  # inputs and outputs, if the kernel takes DTensors
    options: dict[str, Any]

    def __call__(self, kept: dict[Any, Any]) -> Run:
        def signature() -> None: ...

        mesh, kernel = kept["mesh"], kept["kernel"]
        first = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.positional]
        signature.__signature__ = inspect.Signature(first)  # type: ignore[attr-defined]
        offered = {"mesh": mesh, "group": torch.distributed.group.WORLD}
        taken = () if inspect.isbuiltin(kernel) else inspect.signature(kernel).parameters
        extra = {name: x for name, x in offered.items() if name in taken and name not in self.inputs}

        def on_pieces(*args: Any, **named: Any) -> Any:
            inputs = dict(zip(self.positional, args, strict=False)) | named
            for name in inputs.keys() & self.dtensors.keys():
                inputs[name] = self.dtensors[name][0].as_dtensor(inputs[name], mesh, self.dtensors[name][1])
            result = call(kernel, signature, inputs | extra)
            if not self.dtensors:
                return result
            outputs = by_name(op, result)
            return [self._piece(name, outputs.get(name)) for name in op.outputs]

        op = Op(kernel=on_pieces, reference=signature, cases=[], **self.op)
        drawn = Drawn(op, Case(draw=lambda draw: self.inputs, **self.case), mesh.device_type, 0)
        return TorchCaller(drawn, self.shapes, self.cotangents, self.exact)(**self.options)

    def _piece(self, name: str, x: Any) -> Any:
        if not hasattr(x, "to_local") or name not in self.shapes:
            return x
        where = self.dtensors[f"result {name}"][0]
        return x.redistribute(placements=where.placements()).to_local(grad_placements=where.of_gradient.placements())


class ShardedCaller:
    def __init__(
        self,
        drawn: Drawn,
        team: Team,
        shapes: Mapping[str, tuple[int, ...]],
        cotangents: Mapping[str, Tensor],
        exact: Collection[str],
    ) -> None:
        self._drawn, self._team, self._shapes, self._cotangents, self._exact = drawn, team, shapes, cotangents, exact
        self._of_inputs = {name: placed(drawn, team.shape, name, x.ndim) for name, x in drawn.tensors.items()}
        results = {**shapes, **{f"d{name}": drawn.inputs[name].shape for name in drawn.differentiable}}
        self.of_results = {name: placed(drawn, team.shape, name, len(shape)) for name, shape in results.items()}
        for name in drawn.differentiable:
            own, given = self._of_inputs[name].places, self.of_results[f"d{name}"].places
            if any(a != b and (isinstance(a, int) or isinstance(b, int)) for a, b in zip(own, given, strict=True)):
                raise drawn.refuse(f"expected d{name} to be cut along the axes that {name} is, {own}, got {given}")
        self.pieces: list[dict[str, Tensor]] = []  # each rank's results, of the first call

    def _order(self, rank: int, inputs: Inputs, cotangents: Mapping[str, Tensor], options: dict[str, Any]) -> _Call:
        op, case, results = self._drawn.op, self._drawn.case, self.of_results
        assert case.sharding is not None
        dtensors = {name: (where, inputs[name].shape) for name, where in self._of_inputs.items()}
        dtensors |= {f"result {name}": (results[name], shape) for name, shape in self._shapes.items()}
        return _Call(
            {name: getattr(op, name) for name in ("name", "outputs", "differentiable", "mutates", "output_dtypes")},
            {name: getattr(case, name) for name in ("name", "dtype", "gradients", "tf32", "frozen", "output_dtypes")},
            tuple(name for name in required(op.reference) if name in inputs),
            inputs | {name: where.cut(inputs[name], rank) for name, where in self._of_inputs.items()},
            {name: results[name].of_gradient.cut(x, rank) for name, x in cotangents.items()},
            {n: tuple(results[n].view(torch.empty(x, device="meta"), rank).shape) for n, x in self._shapes.items()},
            self._exact,
            dtensors if case.sharding.dtensors else {},
            options,
        )

    def __call__(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
        backwards: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> Run:
        assert meanwhile is None
        options, ranks = {"poison": poison, "backward": backward, "backwards": backwards}, range(self._drawn.case.ranks)
        given = (inputs or self._drawn.inputs, cotangents or self._cotangents, options)
        runs: list[Run] = self._team.ask([self._order(rank, *given) for rank in ranks])
        self.pieces = self.pieces or [run.results for run in runs]
        names = [name for name in self.of_results if all(name in run.results for run in runs)]
        results = {name: self.of_results[name].join([run.results[name] for run in runs]) for name in names}
        damage = {name: f"on rank {i}, {what}" for i in reversed(ranks) for name, what in runs[i].damage.items()}
        failures = {i: run.backward_failure for i, run in enumerate(runs) if run.backward_failure}
        return Run(results, damage, first_of(failures) if failures else None)
