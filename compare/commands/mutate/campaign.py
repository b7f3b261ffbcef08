"""One mutation campaign: sample the mutants, try each in a worker, and report."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from ...harness.machine import describe_machine
from ...result import Report
from ...run_info import RunInfo
from ...workers.gather import gather
from .excuses import OURS, read_excuses
from .mutant import Mutant


def run_campaign(
    find_mutants: Callable[[], Sequence[Mutant]],
    *,
    sample: int | None,
    seed: int,
    jobs: int | None,
    equivalent: Path | None,
    timeout: float,
) -> Report:
    """Try mutants on the CPU.

    Args:
        find_mutants: Gives all mutants. That can take minutes, so it is called only once the excuses have been read.
        sample: How many of them to try. None tries all.
        seed: It chooses the sample.
        jobs: How many workers to start. None leaves that to the machine.
        equivalent: A file of excuses, beside those for our own Triton kernels.
        timeout: The seconds that one mutant may take.

    Returns:
        A report with one row for each mutant that was tried.
    """
    theirs = read_excuses(equivalent) if equivalent else {}
    excuses = {name: excuse for path in OURS for name, excuse in read_excuses(path).items()} | theirs
    found = find_mutants()
    chosen = sorted(random.Random(seed).sample(range(len(found)), min(sample or len(found), len(found))))
    tasks = [dataclasses.replace(found[i], excuse=excuses.get(found[i].name)) for i in chosen]
    unused = sorted(set(theirs) - {mutant.name for mutant in found})
    notes = [f"{equivalent}: no mutant is named {name!r}" for name in unused]
    report = Report([], run=RunInfo(seed=seed, mutants=len(found), notes=notes) | describe_machine("cpu"))
    gather(report, [(tasks, jobs)], timeout)
    report.ops = list(dict.fromkeys(row.op for row in report.rows if row.decides))
    return report
