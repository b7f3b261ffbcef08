"""What the kernel does to memory that is not its own, and what it takes from memory that it never wrote."""

from collections.abc import Iterator

from ...declare.aliases import copied
from ...row import Kind, Row
from .trial import FunctionTrial

_POISONED = "it holds poison: the kernel leaves it unwritten, or reads unwritten memory or outside an input"


def memory(trial: FunctionTrial) -> Iterator[Row]:
    """The first run had its inputs between guard bands, and its outputs and scratch began as NaN."""
    if trial.case.window:
        return
    for name, damage in trial.first.damage.items():
        yield trial.row("memory", name, "fail", kind=Kind.BAD_MEMORY, reason=damage)
    if not trial.first.damage:
        yield trial.row("memory", "inputs", "pass", reason="unchanged, and so are their guard bands")
    results, truths = trial.first.results, trial.oracle.truths
    suspects = [label for label, x in results.items() if (x.isnan().to(trial.judged_on) & ~truths[label].isnan()).any()]
    if not suspects:
        yield trial.row("memory", "results", "pass", reason="no poison reached them")
        return
    # A run with no poison tells whether the NaNs are the poison's, or would be there anyway.
    clean = trial.run(trial.call.with_tensors(copied(trial.call.tensors))).results
    for label in suspects:
        if label in clean and int(clean[label].isnan().sum()) < int(results[label].isnan().sum()):
            yield trial.row("memory", label, "fail", kind=Kind.BAD_MEMORY, reason=_POISONED)
