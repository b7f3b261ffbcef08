"""An optimizer against an `UpdateRule`. Its updates decide; its state, where that can be matched, shows the cause."""

import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...budget.stepping import UPDATE, Factory, Given, Stepping, couples_parameters
from ...budget.traced.rounding import Level
from ...declare.space import as_text
from ...row import Row
from ..trial import sought
from .series import Outcome, Series
from .states import matches, snapshot
from .training import Training
from .trial import OptimizerTrial

_MOST_STEPS_EXPLAINED = 50  # A known variant shows in the short cases too.


def _rescaled(values: Tensor, truth: Tensor) -> Tensor:
    """Each step's values, divided by the factor that brings them nearest to the truth."""
    along, squares = ((x * truth).flatten(1).sum(1) for x in (values, truth))
    return (values.flatten(1) * (squares / along).nan_to_num(1, 1, 1)[:, None]).view_as(values)


class _Parameter:
    """One parameter, over the steps in which it had a gradient."""

    def __init__(self, trial: OptimizerTrial, index: int, steps: list[int], given: list[Given], got: Tensor) -> None:
        self._trial, self._name, self._steps, self._given, self._got = trial, f"p{index}", steps, given, got
        self._dtype = given[0].before.dtype
        working = trial.rule.matmul_dtype or self._dtype
        self._level = Level(working, trial.case.tf32, trial.on_tensor_cores, eager=True)

    def _run(self, factory: Factory, given: Sequence[Given] = ()) -> Stepping:
        seed = zlib.crc32(f"{self._trial.seed} {self._trial.case.name} {self._name}".encode())
        return Stepping(factory, given or self._given, self._level, seed)

    def _updates(self, run: Stepping) -> Series:
        return Series(run.truths[UPDATE], run.noisy[UPDATE], self._dtype, run.slack)

    def _row(self, tensor: str, outcome: Outcome, note: str = "", **more: object) -> Row:
        t, (status, figures) = self._steps[outcome.step], (outcome.verdict.status, outcome.verdict.figures)
        reason = "; ".join(filter(None, (f"first bad step {t}" * outcome.failed, figures["reason"], note)))
        return self._trial.row(
            "trajectory", f"{self._name}.{tensor}", status, step=t, **figures | more | {"reason": reason}
        )

    def rows(self, snapshots: list[dict[str, Tensor]]) -> Iterator[Row]:
        trial, note = self._trial, ""
        run = self._run(trial.op.reference)
        outcome = self._updates(run).judge(self._got)
        for what, form in trial.rule.forms.items() if outcome.failed else ():
            if not (other := self._updates(other_run := self._run(form)).judge(self._got)).failed:
                run, outcome, note = other_run, other, f"it has another accepted form: {what}"
                break
        more: dict[str, object] = {"curves": self._updates(run).curves(self._got)}
        if outcome.failed and trial.explains and not trial.failed:
            more["explanation"] = sought(self._cause, self._updates(run), outcome.step, snapshots[outcome.step])
        yield from self._state_rows(run, snapshots, outcome)
        yield self._row(UPDATE, outcome, note, **more)
        yield from trial.no_rule_rows(run.unmodelled())

    def _state_rows(self, run: Stepping, snapshots: list[dict[str, Tensor]], update: Outcome) -> Iterator[Row]:
        """A state may be kept in any form, so one that differs fails only if the updates then go wrong."""
        for match in matches(snapshots, {name: x for name, x in run.truths.items() if name != UPDATE}):
            series = Series(run.truths[match.ours], run.noisy[match.ours], self._dtype)
            outcome = series.judge(match.values)
            if not outcome.failed:
                yield self._row(match.theirs, outcome)
            elif not series.judge(match.values / match.factor).failed:
                reason = f"it is {match.factor:.3g} times the reference's {match.ours} throughout"
                yield self._trial.row("state", f"{self._name}.{match.theirs}", "info", reason=reason)
            elif update.failed:
                if outcome.step == 0 and update.step > 1:  # Such as one that is kept corrected
                    rescaled = series.judge(_rescaled(match.values, series.truth))
                    outcome = rescaled if rescaled.failed else outcome
                if outcome.step <= update.step:
                    yield self._row(match.theirs, outcome, f"it leaves the reference's {match.ours}")

    def _other_maths(self) -> Iterator[tuple[str, Factory, list[Given]]]:
        trial, given, reference = self._trial, self._given, self._trial.op.reference

        def held(options: dict[str, object]) -> list[Given]:
            return [x._replace(options=x.options | options) for x in given]

        for name, first in trial.options.items():
            if any(x.options[name] != first for x in given):
                yield f"it ignores the {name} that its group or a scheduler sets", reference, held({name: first})
        for name, default in trial.defaults.items():
            for value in dict.fromkeys([default, *[0.0] * isinstance(default, float)]):
                if any(x.options[name] != value for x in given):
                    yield f"it acts as if {name} were {as_text(value)}", reference, held({name: value})
        yield from ((what, variant, given) for what, variant in trial.rule.variants.items())

    def _cause(self, series: Series, t: int, state: dict[str, Tensor]) -> str:
        for what, factory, given in self._other_maths() if len(self._got) <= _MOST_STEPS_EXPLAINED else ():
            if not series.around(self._run(factory, given).truths[UPDATE]).judge(self._got).failed:
                return f"the maths differs: {what}"
        factor = float((self._got[t] * series.truth[t]).sum() / series.truth[t].square().sum())
        if abs(factor) > 0.01 and not series.judge(self._got / factor).failed:
            return f"the maths differs: the update is about {factor:.3g} times the truth"
        narrow = [
            name for name, x in state.items() if x.numel() > 8 and x.any() and torch.equal(x, x.bfloat16().double())
        ]
        if narrow and self._dtype is torch.float32:
            return f"its {narrow[0]} is rounded to bf16, although the parameter is in fp32"
        return "no rounding or known variant explains it"


def updates(trial: OptimizerTrial) -> Iterator[Row]:
    training = Training(trial)
    if trial.case.checks and couples_parameters(trial.op.reference, trial.options):
        raise trial.refuse("the reference makes one parameter's update depend on another's, and each is judged alone")
    steps, snapshots = [], []
    for t in range(trial.course.steps):
        steps.append(training.step(t))
        snapshots.append([snapshot(training.optimizer, p) for p in training.params])
    for i in range(len(training.params)):
        yield from trial.idle_row(i, ((t, x.changes[i]) for t, x in enumerate(steps) if x.grads[i] is None))
        given = {t: Given(x.before[i], g, x.options[i]) for t, x in enumerate(steps) if (g := x.grads[i]) is not None}
        if given:
            got = torch.stack([steps[t].changes[i].cpu() for t in given])
            yield from _Parameter(trial, i, list(given), list(given.values()), got).rows(
                [snapshots[t][i] for t in given]
            )
