"""One case of an optimizer while it is checked."""

import functools
from collections.abc import Iterable, Iterator

from torch import Tensor

from ...declare import Course, OptimizerOp, Stepper
from ...declare.case import Choice
from ...declare.optimizer import Options, UpdateRule
from ...declare.space import as_text
from ...harness.conditions import calling_kernel
from ...row import Kind, Row
from ..trial import Trial
from .constructor import Constructor, fitted


class OptimizerTrial(Trial[OptimizerOp]):
    _constructor: Constructor | None = None

    @property
    def stepper(self) -> Stepper:
        assert isinstance(self.op.rule, Stepper)
        return self.op.rule

    @property
    def rule(self) -> UpdateRule:
        assert isinstance(self.op.rule, UpdateRule)
        return self.op.rule

    @property
    def follows_draws(self) -> bool:
        """Whether the reference is given the optimizer's random numbers."""
        return isinstance(self.op.rule, Stepper)

    @functools.cached_property
    def course(self) -> Course:
        inputs = self.inputs
        try:
            return Course(**inputs)
        except TypeError as error:
            raise self.refuse(f"expected `draw` to return the fields of a compare.declare.Course: {error}") from error

    def axes(self, name: str) -> tuple[str, ...] | None:
        """The state tensors Q0, Q1, ... have the axes that are declared for Q."""
        declared = {**self.op.axes, **self.case.axes}
        return declared.get(name) or declared.get(name.rstrip("0123456789"))

    def restart(self, op: OptimizerOp | None = None) -> None:
        super().restart(op)
        self._constructor = None

    @property
    def was_built(self) -> bool:
        return self._constructor is not None

    @property
    def defaults(self) -> Options:
        return dict(self.op.rule.defaults)

    @property
    def _pins(self) -> Options:
        return {name: x for name, x in self.op.space.pins.items() if name in self.defaults} if self.op.space else {}

    @property
    def constructor(self) -> Constructor:
        if self._constructor is None:
            params, options = list(self.course.params), self.course.options | self._pins
            with calling_kernel(self):
                self._constructor = fitted(self.op.kernel, params, options, self.defaults)
        return self._constructor

    @property
    def options(self) -> Options:
        """Those of the reference. One that the constructor lacks has its default, unless it is pinned."""
        given, passed = self.course.options, self.constructor.passed
        return given | self.defaults | {name: x for name, x in given.items() if name in passed} | self._pins

    def by_group(self, options: Options) -> Options:
        """Those among them that a group or a scheduler can set in this optimizer."""
        passed, kept = self.constructor
        return {name: x for name, x in options.items() if name in passed and name in kept and name not in self._pins}

    @property
    def choice(self) -> Choice:
        if not self.was_built:
            return self.case.choice
        return {name: self.options.get(name, x) if name in self.defaults else x for name, x in self.case.choice.items()}

    def lacking(self) -> Iterator[Row]:
        varied = self.op.space.options if self.op.space else {}
        names = [name for name in varied if name in self.defaults and name not in self.constructor.passed]
        if names and self.case.choice:
            judged = ", ".join(f"{name}={as_text(self.options[name])}" for name in names)
            reason = f"not varied, since the constructor lacks them: {judged}. --where NAME=VALUE sets another value"
            yield self.row("options", "", "info", kind=Kind.NOT_VARIED, reason=reason)

    def idle_row(self, index: int, changes: Iterable[tuple[int, Tensor]]) -> Iterator[Row]:
        """For a parameter's changes in the steps at which it had no gradient, if there were any."""
        moved = {t: bool((change != 0).any()) for t, change in changes}
        if any(moved.values()):
            t = next(t for t in moved if moved[t])
            reason = f"first bad step {t}; it moved although its grad is None"
            yield self.row("trajectory", f"p{index}", "fail", kind=Kind.BROKEN_PROPERTY, reason=reason, step=t)
        elif moved:
            yield self.row("properties", f"p{index}", "pass", reason="it stays while its grad is None")
