"""Taking a torch optimizer through a training as the reference, and recording each of its steps."""

from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ...declare import Kernel
from ...declare.constructor import probe_constructor
from ...declare.conventions import asks_for_a_closure, closure_for, has_modes, set_mode
from ...declare.optimizer import Options, ParamGroup
from .. import aten
from ..aten.nodes import Varying
from .reference import EVALUATED, STATE, WholeStep
from .scalars import ScalarErrors

_NOT_STATE = (type, ModuleType, FunctionType, MethodType, torch.nn.Module)


class RecordedStep(NamedTuple):
    """One step of all the parameters. Its inputs and results are `param.I`, `grad.I`, and the leaves of the state."""

    steps: aten.Steps  # without their floats
    numbers: list[float]
    errors: np.ndarray  # the relative error that a kernel may have in each of those numbers
    exact: Mapping[str, Tensor]  # its results, as torch computes them in fp64


def leaf_prefix(position: int) -> str:
    """The names of one parameter's leaves start with this."""
    return f"{STATE}{position}."


def _tensors_under(node: object, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that can be reached from an object and is not yet `seen`, with its path."""
    if id(node) in seen or isinstance(node, _NOT_STATE):
        return
    children: Sequence[tuple[object, object]] = ()
    if isinstance(node, Tensor):
        seen.add(id(node))
        yield name, node
    elif isinstance(node, Mapping):
        children = [(key if isinstance(key, str) else i, x) for i, (key, x) in enumerate(node.items())]
    elif isinstance(node, Sequence) and not isinstance(node, str | bytes | range):
        children = list(enumerate(node))
    elif hasattr(node, "__dict__"):
        children = list(vars(node).items())
    if children:
        seen.add(id(node))
    for key, child in children:
        yield from _tensors_under(child, f"{name}.{key}", seen)


def _state_of(optimizer: Optimizer, params: Sequence[Tensor]) -> dict[str, Tensor]:
    """All the tensors that it keeps: for each parameter, and anywhere else, such as in an optimizer that it wraps."""
    seen, found = set(map(id, params)), dict[str, Tensor]()
    for i, param in enumerate(params):
        found.update(_tensors_under(getattr(optimizer, "state", {}).get(param), leaf_prefix(i)[:-1], seen))
    found.update(_tensors_under(optimizer, f"{STATE}shared", seen))
    return found


def _compared_for_equality(steps: aten.Steps) -> set[float]:
    """The numbers that serve as labels, as in Rprop's `sign == etaminus`. Any error in one would change the path."""
    comparisons = [node for node in steps.nodes if node.op in ("eq", "ne")]
    return {x.value for node in comparisons for x in node.arguments(Varying)}


class _ReferenceTraining:
    """One instance of the reference, on the host. It is driven as the optimizer under test was."""

    def __init__(
        self, reference: Kernel, defaults: Options, wholes: Sequence[WholeStep], gives_a_closure: bool
    ) -> None:
        first, self._errors, self._gives_a_closure = wholes[0], ScalarErrors(), gives_a_closure
        self._params: list[Tensor] = [torch.nn.Parameter(p.to("cpu", copy=True)) for p in first.params]
        all_groups = [group.options for group in wholes[-1].groups]
        self._constructor = probe_constructor(reference, self._params, first.arguments, defaults, all_groups)
        self._arguments = self._errors.of_options(self._constructor.passed)
        is_one_group = len(wholes[-1].groups) == 1 and not first.groups[0].options
        given = list(self._params) if is_one_group else [self._as_dict(group) for group in first.groups]
        self.optimizer = self._constructor.build(given, self._arguments)
        self._options = [first.arguments | group.options for group in first.groups]  # as each group now has them
        self._exact: dict[str, Tensor] = {}

    def _as_dict(self, group: ParamGroup) -> Options:
        entries: Options = {}
        for name, x in group.options.items():
            entries |= self._constructor.group_entries(name, x) if name in self._arguments else {name: x}
        return {"params": [self._params[i] for i in group.members], **self._errors.of_options(entries)}

    def _schedule(self, whole: WholeStep) -> None:
        """Add the groups that have joined, and write the options that have changed into each."""
        for group in whole.groups[len(self._options) :]:
            self.optimizer.add_param_group(self._constructor.completed(self._as_dict(group), self._arguments, True))
            self._options.append(whole.arguments | group.options)
        for group, written, before in zip(whole.groups, self.optimizer.param_groups, self._options, strict=False):
            changed = {name: x for name, x in whole.options[group.members[0]].items() if x != before.get(name, x)}
            before.update(changed)
            written.update(self._errors.of_options(changed))

    def _step(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The function that is recorded. It first writes its inputs into the optimizer's own tensors."""
        for name, x in _state_of(self.optimizer, self._params).items():
            x.detach().copy_(inputs[name])
        grads = [inputs.get(f"grad.{i}") for i in range(len(self._params))]
        for i, (param, grad) in enumerate(zip(self._params, grads, strict=True)):
            param.detach().copy_(inputs[f"param.{i}"])
            param.grad = None if grad is None else grad.clone()
        with self._errors:
            set_mode(self.optimizer, training=True)
            if self._gives_a_closure:
                self.optimizer.step(closure_for(self._params, grads))  # type: ignore[arg-type]
            else:
                self.optimizer.step()
            moved = {i: param for i, param in enumerate(self._params) if grads[i] is not None}
            results = {f"param.{i}": param.detach().clone() for i, param in moved.items()}
            if has_modes(self.optimizer):
                set_mode(self.optimizer, training=False)
                results |= {f"{EVALUATED}.{i}": param.detach().clone() for i, param in moved.items()}
                set_mode(self.optimizer, training=True)
        return results | {name: x.detach().clone() for name, x in _state_of(self.optimizer, self._params).items()}

    def first_state(self) -> dict[str, Tensor]:
        return {name: x.detach().clone() for name, x in _state_of(self.optimizer, self._params).items()}

    def recorded(self, whole: WholeStep) -> RecordedStep:
        self._errors.next_step()
        self._schedule(whole)
        state = _state_of(self.optimizer, self._params)
        before = {name: self._exact.get(name, x.detach()) for name, x in state.items()}
        tensors = {name: before[name].to(x.dtype) for name, x in state.items()}
        tensors |= {name: x.cpu() for name, x in whole.tensors().items()}
        recording = aten.record(self._step, tensors, exact=before)
        if recording.random:
            raise aten.Untranslatable("it draws random numbers. Give the op a JAX reference, and `draws`")
        self._exact = {name: x.clone() for name, x in recording.exact.items()}
        idle = tuple(leaf_prefix(i) for i, grad in enumerate(whole.grads) if grad is None)
        unchanged = [n for n in before if n.startswith(idle) and torch.equal(before[n], self._exact.get(n, before[n]))]
        steps, numbers = aten.without_numbers(recording.steps, [name for name in self._exact if name not in unchanged])
        labels = _compared_for_equality(steps)
        errors = [0 if x in labels else self._errors.relative(x) for x in numbers]
        return RecordedStep(steps, numbers, np.array(errors), self._exact)


class RecordedTraining(NamedTuple):
    """All that a torch reference did in one training."""

    first_state: Mapping[str, Tensor]  # what its constructor made
    steps: Sequence[RecordedStep]


def record_training(reference: Kernel, defaults: Options, wholes: Sequence[WholeStep]) -> RecordedTraining:
    """At each step the reference starts from the parameters that it is given, and from its own state in fp64."""
    training = _ReferenceTraining(reference, defaults, wholes, gives_a_closure=False)
    first_state = training.first_state()
    try:
        first = training.recorded(wholes[0])
    except Exception as error:
        if not asks_for_a_closure(training.optimizer, error):
            raise
        training = _ReferenceTraining(reference, defaults, wholes, gives_a_closure=True)
        first = training.recorded(wholes[0])
    return RecordedTraining(first_state, [first, *map(training.recorded, wholes[1:])])
