"""The `Exam` of a function."""

import functools
from collections.abc import Callable, Iterator

import torch

from ...declare import Case, Kernel, Op
from ...declare.calling import invoke
from ...declare.names import check_names
from ...harness.conditions import calling_kernel
from ...row import Row
from ..trial import Pass
from . import (
    accuracy,
    chances,
    compiled,
    configs,
    determinism,
    distribution,
    grad_modes,
    graphed,
    layout,
    memory,
    persistence,
    refusals,
    sequences,
    stages,
    tangent,
)
from .invariance import invariance
from .trial import FunctionTrial

Check = Callable[[FunctionTrial], Iterator[Row]]
_EXTRA: dict[str, Check] = {
    "determinism": determinism.determinism,
    "twice": sequences.twice,
    "stale": refusals.without_refusals(sequences.stale),
    "held": refusals.without_refusals(sequences.held),
    "continued": sequences.continued,
    "layout": layout.layout,
    "configs": configs.configs,
    "tangent": tangent.tangent,
    "frozen": grad_modes.frozen,
    "no_grad": grad_modes.no_grad,
    "compiled": compiled.compiled,
    "graphed": graphed.graphed,
}
_INCLUDES = {"stale": ("held", "continued"), "determinism": ("twice",)}


class FunctionExam:
    def __init__(self, op: Op, case: Case, device: str, seed: int) -> None:
        self.trial = FunctionTrial(op, case, device, seed)

    def checks(self) -> Iterator[tuple[str, Check]]:
        trial, named = self.trial, self.trial.case.checks
        asked = set(named)
        if "edited" in named:  # That is `stale` without the checks that it includes.
            asked.add("stale")
        if not trial.case.gpu_gib:  # The included checks hold two calls' memory at once.
            asked.update(*(_INCLUDES.get(name, ()) for name in named))
        check_names(trial)
        yield "accuracy", refusals.first_call
        if not trial.has_result:
            return
        yield "accuracy", accuracy.outputs
        if trial.oracle.random_labels:  # The other checks compare single calls.
            yield "distribution", chances.chances if trial.case.chances else distribution.distribution
            yield "memory", memory.memory
            yield from self._invariance()
            return
        forward_failed = trial.failed
        yield "gradients", accuracy.gradients
        backward_failed = trial.failed and bool(trial.op.stages and trial.op.stages.backward)
        yield "memory", memory.memory
        if "stages" in asked or forward_failed or backward_failed:
            yield "stages", stages.stages
        if not trial.failed:
            yield "persistence", persistence.persistence
        for name, check in _EXTRA.items():
            if name in asked and not trial.failed:  # After a failure they would only repeat it, under misleading names.
                yield name, check
        yield from self._invariance()

    def _invariance(self) -> Iterator[tuple[str, Check]]:
        """The first of the two includes the second."""
        name = next((name for name in ("batch_invariance", "row_invariance") if name in self.trial.case.checks), None)
        if name and not self.trial.failed:
            yield name, functools.partial(invariance, check=name)

    def exercise(self) -> None:
        self.trial.run(self.trial.inputs)

    def probe(self) -> None:
        forward = self._forward(self.trial.op.kernel)
        with calling_kernel(self.trial):
            forward()

    def passes(self) -> list[Pass]:
        passes = [Pass("forward", False, self._forward)]
        if self.trial.call.gradients:
            passes.append(Pass("forward and backward", True, self._both_ways))
        return passes

    def _forward(self, kernel: Kernel) -> Callable[[], object]:
        return torch.no_grad()(lambda: invoke(kernel, self.trial.op.reference, self.trial.inputs))

    def _both_ways(self, kernel: Kernel) -> Callable[[], object]:
        op, call, oracle = self.trial.op, self.trial.call, self.trial.oracle
        leaves = {slot.path: call.tensors[slot.path].detach().requires_grad_() for slot in call.gradients.values()}
        inputs, cotangents = call.with_tensors(leaves), oracle.cotangents

        def both() -> object:
            outputs = oracle.outputs.read(invoke(kernel, op.reference, inputs))
            return torch.autograd.grad(
                [outputs[path] for path in cotangents], [*leaves.values()], [*cotangents.values()]
            )

        return both
