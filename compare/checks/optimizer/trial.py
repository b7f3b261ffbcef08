"""One case of an optimizer while it is checked."""

import functools
from collections.abc import Iterator

from ...budget.stepping.coupled import couples_parameters
from ...budget.stepping.reference import OptimizerReference
from ...declare import Case, OptimizerOp, TrainingPlan
from ...declare.case import Choice
from ...declare.constructor import Constructor, probe_constructor
from ...declare.optimizer import Options
from ...declare.space import as_text
from ...declare.torch_optimizer import is_torch_optimizer
from ...harness.conditions import calling_kernel
from ...row import Kind, Row
from ..trial import Trial
from .refusals import refusal


class OptimizerTrial(Trial[OptimizerOp]):
    """It knows the case's training, and which of its options the optimizer takes."""

    def __init__(self, op: OptimizerOp, case: Case, device: str, seed: int) -> None:
        super().__init__(op, case, device, seed)
        self._forget_the_optimizer()

    def _forget_the_optimizer(self) -> None:
        self._constructor: Constructor | None = None
        self._accepted: dict[tuple[str, str], bool] = {}  # whether the constructor takes an option's value
        self.needs_a_closure = False  # It is set once a step has asked for one.
        self.has_modes = False  # It is set once an optimizer with `train()` and `eval()` has been built.
        self.lacks_a_truth = False  # It is set once a torch reference has raised on the case.

    @functools.cached_property
    def plan(self) -> TrainingPlan:
        inputs = self.inputs
        try:
            plan = TrainingPlan(**inputs)
        except TypeError as error:
            raise self.refuse(f"expected `draw` to return the fields of a compare.TrainingPlan: {error}") from error
        if group_keys := self.op.rule.group_keys:
            return plan.split_by(group_keys)
        return plan

    def restart(self, op: OptimizerOp | None = None) -> None:
        super().restart(op)
        self._forget_the_optimizer()

    @property
    def was_built(self) -> bool:
        """Whether the constructor has made an optimizer without raising."""
        return self._constructor is not None

    @property
    def defaults(self) -> Options:
        """The reference's options, with their defaults."""
        return dict(self.op.rule.defaults)

    @property
    def pinned(self) -> Options:
        """The options that `--where` has set."""
        pins = self.op.space.pins if self.op.space else {}
        return {name: x for name, x in pins.items() if name in self.defaults}

    @property
    def constructor(self) -> Constructor:
        if self._constructor is None:
            options = self.plan.options | self.pinned
            with calling_kernel(self):
                try:
                    self._constructor = self._probed(options, self.defaults)
                except Exception as error:
                    offered = self.defaults | options
                    if refused := refusal(error, self.op.kernel, self._builds, offered, self.defaults):
                        raise refused from error
                    raise
        return self._constructor

    def _probed(self, options: Options, defaults: Options) -> Constructor:
        groups = [group.options for group in self.plan.groups]
        return probe_constructor(self.op.kernel, self.plan.params, options, defaults, groups)

    def _builds(self, options: Options) -> bool:
        try:
            self._probed(options, {})
        except Exception:
            return False
        return True

    @property
    def options(self) -> Options:
        """The options that the optimizer is judged by. One that it does not take has its default, unless pinned."""
        given = self.plan.options
        taken = {name: x for name, x in given.items() if name in self.constructor.passed}
        return given | self.defaults | taken | self.pinned

    def for_reference(self, options: Options) -> Options:
        """Leave out the options that only the constructor takes, such as a seed."""
        return {name: x for name, x in options.items() if name in self.op.rule.defaults}

    def variable(self, options: Options) -> Options:
        """Keep the options that the constructor takes, and that `--where` has not fixed."""
        return {name: x for name, x in options.items() if name in self.constructor.passed and name not in self.pinned}

    def settable(self, options: Options) -> Options:
        """Keep the options that a group or a scheduler may set. A value that the constructor refuses is not one."""
        return {name: x for name, x in self.variable(options).items() if self.op.own_kernel or self._accepts(name, x)}

    def _accepts(self, name: str, value: object) -> bool:
        if (key := (name, repr(value))) not in self._accepted:
            with calling_kernel(self):
                self._accepted[key] = self.constructor.accepts({name: value})
        return self._accepted[key]

    def schedulable(self, options: Options) -> Options:
        """Keep the options that a scheduler can set. As torch's do, it looks for their names in the groups."""
        return {name: x for name, x in self.settable(options).items() if name in self.constructor.group}

    @functools.cached_property
    def has_a_torch_reference(self) -> bool:
        return is_torch_optimizer(self.op.reference)

    @property
    def judges_evaluation(self) -> bool:
        """Whether the reference can say what the parameters must be after `eval()`."""
        return self.has_a_torch_reference or self.op.rule.eval_params is not None

    @functools.cached_property
    def steps_together(self) -> bool:
        """Whether the reference must get all the parameters at once, under the options of any group."""
        if self.has_a_torch_reference:
            return True
        rule, is_marked = self.op.rule, OptimizerReference(self.op.reference).is_marked
        used = {"marks": is_marked, "draws": rule.randomness, "read_state": rule.read_state}
        if for_one_parameter := [name for name, is_used in used.items() if is_used]:
            if self.case.checks and self._is_coupled():  # A few cases are enough to refuse the declaration.
                raise self.refuse(f"`{for_one_parameter[0]}` cannot apply, since the reference couples the parameters")
            return False
        return self._is_coupled()

    def _is_coupled(self) -> bool:
        usual = self.defaults | self.plan.options | self.pinned
        choices = [usual, *(usual | group.options for group in self.plan.groups if group.options)]
        return any(couples_parameters(self.op.reference, self.for_reference(options)) for options in choices)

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
