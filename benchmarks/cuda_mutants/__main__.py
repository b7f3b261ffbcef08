import functools
import sys
import time
from pathlib import Path

import click

from compare.harness.device import choose_device
from compare.report.terminal import new_console, show
from compare.workers.interrupts import INTERRUPTS

_MUTANT_SECONDS = 3600  # A worker's first mutant also computes the budgets of the cases. Each case has its own limit.


@click.command()
@click.option("--sample", type=click.IntRange(1), help="Try this many mutants, chosen by the seed.  [default: all]")
@click.option("--seed", type=int, default=0)
@click.option("--jobs", type=click.IntRange(1), help="Worker processes.")
@click.option("--json", "json_file", type=Path, metavar="FILE", help="Write the report.")
@click.option("--scaled", is_flag=True, help="Plant them in the Triton code for scaled fp16 instead.")
def main(sample: int | None, seed: int, jobs: int | None, json_file: Path | None, scaled: bool) -> None:
    """Plant single faults in the CUDA kernels, and list those that the gate's cases miss."""
    start = time.monotonic()
    choose_device("cpu")
    from compare.commands.mutate.campaign import run_campaign  # These import triton, which must wait for the device.

    from .mutant import EXCUSES, find_cuda_mutants
    from .scaled import find_scaled_mutants

    with INTERRUPTS.handled():
        find = functools.partial(find_scaled_mutants if scaled else find_cuda_mutants, seed)
        excuses = None if scaled else EXCUSES
        report = run_campaign(find, sample=sample, seed=seed, jobs=jobs, equivalent=excuses, timeout=_MUTANT_SECONDS)
    report.seconds = time.monotonic() - start
    if json_file:
        report.save(json_file)
    show(report, new_console())
    sys.exit(report.exit_status)


if __name__ == "__main__":
    main()
