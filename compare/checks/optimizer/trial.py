"""One case of an optimizer while it is checked."""

import functools
from collections.abc import Iterator

from ...declare import OptimizerOp, TrainingPlan
from ...declare.case import Choice
from ...declare.optimizer import Options
from ...declare.space import as_text
from ...harness.conditions import calling_kernel
from ...row import Kind, Row
from ..trial import Trial
from .constructor import Constructor, probe_constructor


class OptimizerTrial(Trial[OptimizerOp]):
    """It knows the case's training, and which of its options the optimizer takes."""

    _constructor: Constructor | None = None

    @functools.cached_property
    def plan(self) -> TrainingPlan:
        inputs = self.inputs
        try:
            return TrainingPlan(**inputs)
        except TypeError as error:
            raise self.refuse(f"expected `draw` to return the fields of a compare.TrainingPlan: {error}") from error

    def restart(self, op: OptimizerOp | None = None) -> None:
        super().restart(op)
        self._constructor = None

    @property
    def was_built(self) -> bool:
        """Whether the constructor has made an optimizer without raising."""
        return self._constructor is not None

    @property
    def defaults(self) -> Options:
        """The reference's options, with their defaults."""
        return dict(self.op.rule.defaults)

    @property
    def _pinned(self) -> Options:
        """The options that `--where` has set."""
        pins = self.op.space.pins if self.op.space else {}
        return {name: x for name, x in pins.items() if name in self.defaults}

    @property
    def constructor(self) -> Constructor:
        if self._constructor is None:
            options = self.plan.options | self._pinned
            with calling_kernel(self):
                self._constructor = probe_constructor(self.op.kernel, self.plan.params, options, self.defaults)
        return self._constructor

    @property
    def options(self) -> Options:
        """The options that the optimizer is judged by. One that it does not take has its default, unless pinned."""
        given = self.plan.options
        taken = {name: x for name, x in given.items() if name in self.constructor.passed}
        return given | self.defaults | taken | self._pinned

    def for_reference(self, options: Options) -> Options:
        """Leave out the options that only the constructor takes, such as a seed."""
        return {name: x for name, x in options.items() if name in self.op.rule.defaults}

    def variable(self, options: Options) -> Options:
        """Keep the options that the constructor takes, and that `--where` has not fixed."""
        return {name: x for name, x in options.items() if name in self.constructor.passed and name not in self._pinned}

    def schedulable(self, options: Options) -> Options:
        """Keep the options that a scheduler can set. As torch's do, it looks for their names in the groups."""
        return {name: x for name, x in self.variable(options).items() if name in self.constructor.group}

    def keeps(self, name: str, other_value: object) -> bool:
        """Whether the optimizer's groups keep this option. `other_value` is one that the case does not have."""
        with calling_kernel(self):
            return self.constructor.keeps(name, other_value)

    @property
    def choice(self) -> Choice:
        if not self.was_built:
            return self.case.choice
        return {name: self.options[name] if name in self.defaults else x for name, x in self.case.choice.items()}

    def lacking_options(self) -> Iterator[Row]:
        """Say which options of a generated case were not varied, because the constructor does not take them."""
        varied = self.op.space.options if self.op.space else {}
        names = [name for name in varied if name in self.defaults and name not in self.constructor.passed]
        if names and self.case.choice:
            judged = ", ".join(f"{name}={as_text(self.options[name])}" for name in names)
            reason = f"not varied, since the constructor lacks them: {judged}. --where NAME=VALUE sets another value"
            yield self.row("options", "", "info", kind=Kind.NOT_VARIED, reason=reason)
