"""What the kernel does to memory that is not its own, and what it takes from memory that it never wrote."""

from collections.abc import Iterator

from torch import Tensor

from ...row import Kind, Row
from .trial import FunctionTrial


def memory(trial: FunctionTrial) -> Iterator[Row]:
    """The first run had its inputs between guard bands, and its outputs and scratch began as NaN."""
    if trial.case.window:
        return
    for name, damage in trial.first.damage.items():
        yield trial.row("memory", name, "fail", kind=Kind.BAD_MEMORY, reason=damage)
    if not trial.first.damage:
        yield trial.row("memory", "inputs", "pass", reason="unchanged, and so are their guard bands")
    truths = trial.oracle.truths
    spoiled = [n for n, x in trial.first.results.items() if (x.isnan().to(trial.judged_on) & ~truths[n].isnan()).any()]
    if not spoiled:
        yield trial.row("memory", "results", "pass", reason="no poison reached them")
        return
    # Is it the poison, or would they be NaN anyway?
    clean = trial.run({name: x.clone() if isinstance(x, Tensor) else x for name, x in trial.inputs.items()})
    for name in spoiled:
        if name in clean.results and int(clean.results[name].isnan().sum()) < int(
            trial.first.results[name].isnan().sum()
        ):
            reason = "it holds poison: the kernel leaves it unwritten, or reads unwritten memory or outside an input"
            yield trial.row("memory", name, "fail", kind=Kind.BAD_MEMORY, reason=reason)
