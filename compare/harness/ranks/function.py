"""The `Caller` of a sharded function: every rank makes an ordinary guarded call on its own pieces."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...declare import Case, Inputs, Op, tree
from ...declare.aliases import laid_out
from ...declare.calling import Results, by_output, invoke, required
from ...declare.drawn import DrawnCall
from ..caller import Run, TorchCaller
from ..widening import Observation, Widening
from .pieces import Placed, placed_slot
from .replies import first_of
from .team import Team

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh


class _AsDTensors(NamedTuple):
    """For a kernel that takes and returns DTensors: where its tensors lie, by path."""

    inputs: dict[str, Placed]
    input_shapes: dict[str, tuple[int, ...]]
    outputs: dict[str, Placed]

    def wrap(self, inputs: Inputs, mesh: "DeviceMesh") -> Inputs:
        pieces = tree.tensors_in(inputs).items()
        dtensors = {path: self.inputs[path].as_dtensor(x, mesh, self.input_shapes[path]) for path, x in pieces}
        return tree.replaced(inputs, dtensors)

    def local(self, path: str, x: Any) -> Any:
        """This rank's piece of an output. What is no DTensor comes back as it is."""
        if not hasattr(x, "to_local") or path not in self.outputs:
            return x
        where = self.outputs[path]
        return x.redistribute(placements=where.placements()).to_local(grad_placements=where.of_gradient.placements())


@dataclass(frozen=True)
class _Order:
    """One rank's call. It holds data only, since a declaration's functions may not pickle."""

    op_fields: dict[str, Any]
    case_fields: dict[str, Any]
    positional: tuple[str, ...]  # The names of the arguments that go by position.
    inputs: Inputs
    cotangents: dict[str, Tensor]
    expected: Results  # Its slots have the shapes of this rank's pieces.
    as_dtensors: _AsDTensors | None
    options: dict[str, Any]  # of the `Caller`
    observed: bool = False  # The answer is then what was seen of the call, and not its results.

    def __call__(self, kept: dict[Any, Any]) -> Run | Observation:
        def signature() -> None: ...

        mesh, kernel = kept["mesh"], kept["kernel"]
        first = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.positional]
        signature.__signature__ = inspect.Signature(first)  # type: ignore[attr-defined]
        offered = {"mesh": mesh, "group": torch.distributed.group.WORLD}
        taken = () if inspect.isbuiltin(kernel) else inspect.signature(kernel).parameters
        filled_in = {name: x for name, x in offered.items() if name in taken and name not in self.inputs}

        def on_pieces(*args: object, **named: object) -> object:
            inputs = dict(zip(self.positional, args, strict=False)) | named
            if self.as_dtensors is None:
                return invoke(kernel, signature, inputs | filled_in)
            returned = invoke(kernel, signature, self.as_dtensors.wrap(inputs, mesh) | filled_in)
            outputs = by_output(op.outputs, returned)
            pieces = {path: self.as_dtensors.local(path, x) for path, x in tree.tensors_in(outputs).items()}
            return tree.replaced(outputs, pieces)

        op = Op(kernel=on_pieces, reference=signature, cases=[], **self.op_fields)
        drawn = DrawnCall(op, Case(draw=lambda draw: self.inputs, **self.case_fields), mesh.device_type, 0)
        caller = TorchCaller(drawn, self.expected, self.cotangents)
        if not self.observed:
            return caller(**self.options)
        with Widening(keeps_values=False) as widening:
            results = caller(**self.options).results
        return widening.observation(results)


class ShardedCaller:
    """It cuts the inputs, has each rank call the kernel, and joins the results.

    Attributes:
        of_results: Where each output and each gradient lies, by label.
        pieces: Each rank's results of the first call.
    """

    def __init__(self, drawn: DrawnCall, team: Team, expected: Results, cotangents: Mapping[str, Tensor]) -> None:
        self._drawn, self._team, self._expected, self._cotangents = drawn, team, expected, cotangents
        call = drawn.call
        self._of_inputs = {path: placed_slot(drawn, team.shape, slot) for path, slot in call.inputs.items()}
        results = expected.slots | call.gradients
        self.of_results = {label: placed_slot(drawn, team.shape, slot) for label, slot in results.items()}
        for label, slot in call.gradients.items():
            own, given = self._of_inputs[slot.path].places, self.of_results[label].places
            if any(a != b and (isinstance(a, int) or isinstance(b, int)) for a, b in zip(own, given, strict=True)):
                raise drawn.refuse(f"expected {label} to be cut along the axes that {slot.path} is, {own}, got {given}")
        self.pieces: list[dict[str, Tensor]] = []

    def _pieces_of(self, inputs: Inputs, rank: int) -> Inputs:
        views = {path: self._of_inputs[path].view(x.detach(), rank) for path, x in tree.tensors_in(inputs).items()}
        copies = laid_out(views, Tensor.clone)
        return tree.replaced(inputs, {path: self._of_inputs[path].term(x, rank) for path, x in copies.items()})

    def _order(self, rank: int, inputs: Inputs, cotangents: Mapping[str, Tensor], options: dict[str, Any]) -> _Order:
        op, case, of_results = self._drawn.op, self._drawn.case, self.of_results
        assert case.sharding is not None
        as_dtensors = None
        if case.sharding.dtensors:
            shapes = {path: slot.shape for path, slot in self._drawn.call.inputs.items()}
            as_dtensors = _AsDTensors(
                self._of_inputs, shapes, {path: of_results[path] for path in self._expected.slots}
            )
        slots = {
            path: dataclasses.replace(slot, shape=of_results[path].piece_shape(slot.shape, rank))
            for path, slot in self._expected.slots.items()
        }
        return _Order(
            op_fields={name: getattr(op, name) for name in ("name", "outputs", "differentiable", "mutates")},
            case_fields={name: getattr(case, name) for name in ("name", "dtype", "gradients", "tf32", "frozen")},
            positional=tuple(name for name in required(op.reference) if name in inputs),
            inputs=self._pieces_of(inputs, rank),
            cotangents={path: of_results[path].of_gradient.cut(x, rank) for path, x in cotangents.items()},
            expected=self._expected._replace(slots=slots),
            as_dtensors=as_dtensors,
            options=options,
        )

    def observe(self, inputs: Inputs | None, cotangents: Mapping[str, Tensor] | None) -> Observation:
        """Call the kernel once more, and join what is seen of it on the ranks."""
        inputs, cotangents = inputs or self._drawn.inputs, cotangents or self._cotangents
        orders = [self._order(rank, inputs, cotangents, {}) for rank in range(self._drawn.case.ranks)]
        seen: list[Observation] = self._team.ask([dataclasses.replace(order, observed=True) for order in orders])
        narrow_maths = frozenset().union(*(each.narrow_maths for each in seen))
        return Observation(narrow_maths, {}, narrow_reduction=any(each.narrow_reduction for each in seen))

    def __call__(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
        backward_count: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> Run:
        assert meanwhile is None
        inputs, cotangents = inputs or self._drawn.inputs, cotangents or self._cotangents
        options = {"poison": poison, "backward": backward, "backward_count": backward_count}
        ranks = range(self._drawn.case.ranks)
        runs: list[Run] = self._team.ask([self._order(rank, inputs, cotangents, options) for rank in ranks])
        self.pieces = self.pieces or [run.results for run in runs]
        labels = [label for label in self.of_results if all(label in run.results for run in runs)]
        results = {label: self.of_results[label].join([run.results[label] for run in runs]) for label in labels}
        damage = {
            name: f"on rank {rank}, {what}" for rank in reversed(ranks) for name, what in runs[rank].damage.items()
        }
        failures = {rank: run.backward_failure for rank, run in enumerate(runs) if run.backward_failure}
        return Run(results, damage, first_of(failures) if failures else None)
