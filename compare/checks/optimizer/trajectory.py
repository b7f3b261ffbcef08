"""An optimizer, step by step: its update and every tensor of its state.

Where the state can be read, the gate restarts the reference from it at every step, and a second reference runs free
to show the drift. Where it cannot, the free one is the gate, and allows for roundings that repeat and so add up.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from ...budget import kept
from ...budget.bridge import in_fp64_on, to_jax, to_torch
from ...budget.oracle import noise_for, tiling_for
from ...budget.reference import current, name_of
from ...budget.verdict import Budget, Verdict
from ...row import Kind, Row
from .training import Step, Training
from .trial import OptimizerTrial

_DRAWS = 16
_SMALL = 2**14  # elements that a CPU judges sooner than a GPU, for which other workers wait too
State = dict[str, Any]


@functools.cache
def _compiled(reference: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The reference for one run, and for a batch of noisy ones, giving the update and the new state by name."""

    def step(param: Any, grad: Any, lr: Any, settings: Any, state: State, draws: Any, noise: Any = None) -> State:
        new, state = reference(param, grad, state, draws, settings, **({} if noise is None else {"marks": noise}))
        return {"update": (param - new) / lr, **state}

    name, steps = name_of(reference), jax.vmap(step, (None, None, None, None, 0, 0, 0))
    return kept.jit(step, "step", name), kept.jit(steps, "steps", name)


@jax.jit
def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _repeated(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (_DRAWS, *jnp.shape(x))), tree)


def _as_jax(device: str, tree: Any) -> Any:
    return jax.tree.map(lambda x: to_jax(x.to(device)) if isinstance(x, Tensor) else x, tree)


def _repeating(draws: list[Any], seen: set[tuple[float, ...]]) -> Iterator[int]:
    """The parameters that have a random tensor whose start is in `seen`, to which all are added."""
    for i, tree in enumerate(draws):
        for x in jax.tree.leaves(tree):
            if isinstance(x, Tensor) and x.numel() >= 4:
                if (start := tuple(x.flatten()[:4].tolist())) in seen:
                    yield i
                seen.add(start)


class _Ledger:
    """For each tensor, its first failing step or else its worst, and its curves."""

    def __init__(self, trial: OptimizerTrial, check: str) -> None:
        self._trial, self._check = trial, check
        self._verdicts: dict[str, dict[int, Verdict]] = {}

    def add(self, t: int, index: int, name: str, got: Tensor, truth: State, noisy: State) -> None:
        got = got.cpu() if got.numel() <= _SMALL else got
        exact = to_torch(truth[name], got.device)
        budget = Budget(exact, tiling_for(self._trial, name, exact.shape))
        budget.add(to_torch(noisy[name], got.device))
        if got.shape != exact.shape:
            reason = f"expected shape {list(exact.shape)}, got {list(got.shape)}"
            verdict = Verdict("fail", {"kind": Kind.MALFORMED, "reason": reason})
        else:
            verdict = budget.judge(got, dtype=self._trial.course.params[index].dtype if name == "update" else None)
        self._verdicts.setdefault(f"p{index}.{name}", {})[t] = Verdict(verdict.status, verdict.figures)

    def rows(self, note: str) -> Iterator[Row]:
        for tensor, verdicts in self._verdicts.items():
            failed = [t for t, verdict in verdicts.items() if verdict.status == "fail"]
            passed = [t for t, verdict in verdicts.items() if verdict.status == "pass"]
            t = failed[0] if failed else max(passed, key=lambda t: verdicts[t].severity, default=min(verdicts))
            first = f"first bad step {t}" if failed else ""
            reason = "; ".join(filter(None, (first, verdicts[t].figures["reason"], note)))
            curves = {
                key: [v.figures.get(key) for v in verdicts.values()] for key in ("relative_error", "relative_spread")
            }
            fields = verdicts[t].figures | {"reason": reason, "curves": curves if tensor.endswith("update") else None}
            yield self._trial.row(self._check, tensor, verdicts[t].status, step=t, **fields)


def _keeps_a_master_copy(trial: OptimizerTrial) -> bool:
    """Whether its second step goes on from its first, whatever the parameters have been set to in between."""
    ends = []
    for shift in (0, 1):
        training = Training(trial, redrawn=False)
        training.step(0)
        for p in training.params:
            p.data += shift
        training.step(1)
        ends.append(training.params)
    return any(map(torch.equal, *ends))


def trajectory(trial: OptimizerTrial) -> Iterator[Row]:
    rows = list(_rows(trial, trial.course.redrawn))
    if any(row.status == "fail" for row in rows) and trial.course.redrawn and not trial.op.own_kernel:
        rows = list(_rows(trial, redrawn=False)) if _keeps_a_master_copy(trial) else rows
    yield from rows


def _rows(trial: OptimizerTrial, redrawn: bool) -> Iterator[Row]:
    stepper, training = trial.stepper, Training(trial, redrawn)
    (exact, noisy), as_jax = _compiled(trial.op.reference), functools.partial(_as_jax, trial.judged_on)
    gate, free = _Ledger(trial, "trajectory"), _Ledger(trial, "drift")
    violations: dict[int, tuple[int, str]] = {}
    starts: list[State] = []
    runs: list[tuple[State, State]] = []
    note, readable = "", False
    drawn: set[tuple[float, ...]] = set()

    def draws_of(step: Step, t: int) -> tuple[list[Any], list[Any]]:
        """The draws for the exact run and for the noisy ones, by parameter."""
        nonlocal note
        known = stepper.draws(training.optimizer, t, step.recorded, starts, trial.options)
        if known is not None:
            # The reference takes these as they come, so it would not notice that they repeat.
            for i in _repeating(known, drawn) if trial.op.own_kernel else ():
                violations.setdefault(i, (t, "its random draws repeat earlier ones"))
            known = as_jax(known)
            return known, _repeated(known)
        note = "its random draws could not be matched, so the budget includes the reference's spread over draws"
        draw = trial.draw(f"unmatched {t}")
        own, *others = (as_jax(stepper.random_draws(draw, starts, trial.options)) for _ in range(_DRAWS + 1))
        return own, _stacked(others)

    idle: list[list[tuple[int, Tensor]]] = [[] for _ in training.params]
    for t in range(trial.course.steps):
        step = training.step(t)
        updates = step.updates
        with in_fp64_on(trial.judged_on), current(trial.op.reference):
            if t == 0:
                grads = [torch.zeros_like(p) if x is None else x for p, x in zip(step.before, step.grads, strict=True)]
                starts = stepper.start(as_jax(step.before), as_jax(grads), trial.options)
                runs = [(state, _repeated(state)) for state in starts]
                noises = {x: _stacked(noise_for(trial, _DRAWS, x)) for x in {p.dtype for p in step.before}}
            for i, (p, one, many) in enumerate(zip(training.params, *draws_of(step, t), strict=True)):
                if (grad := step.grads[i]) is None:
                    idle[i].append((t, step.changes[i]))
                    continue
                lr = step.options[i]["lr"]
                common = (
                    as_jax(step.before[i]),
                    as_jax(grad),
                    lr or 1.0,
                    stepper.settings(step.options[i], lr, p.dtype),
                )
                state = stepper.read(training.optimizer, p)
                readable = state is not None
                noise = dataclasses.replace(noises[p.dtype], adds_up=np.full(_DRAWS, not readable))
                truth, spread = exact(*common, runs[i][0], one), noisy(*common, runs[i][1], many, noise)
                (free if readable else gate).add(t, i, "update", updates[i], truth, spread)
                del truth["update"], spread["update"]
                runs[i] = truth, spread
                if state is not None:
                    truth, spread = exact(*common, starts[i], one), noisy(*common, _repeated(starts[i]), many, noise)
                    for name, got in {"update": updates[i], **state}.items():
                        gate.add(t, i, name, got, truth, spread)
                    if broken := stepper.violations(state):
                        violations.setdefault(i, (t, "; ".join(broken)))
                    del truth["update"]
                    starts[i] = truth | as_jax(state)

    yield from gate.rows(note)
    yield from free.rows(note)
    for i, changes in enumerate(idle):
        yield from trial.idle_row(i, changes)
    for i, (t, what) in violations.items():
        yield trial.row(
            "properties", f"p{i}", "fail", kind=Kind.BROKEN_PROPERTY, reason=f"first bad step {t}; {what}", step=t
        )
    if readable and not violations:
        yield trial.row("properties", "state", "pass", reason="they hold at every step")
