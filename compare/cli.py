"""The `kerntwin` command. Each subcommand imports torch and JAX only when it runs."""

import re
import sys
from pathlib import Path
from typing import Any

import click

from .errors import BadInput, CannotJudge
from .files import check_writable
from .report.digest import plain
from .report.terminal import new_console, show, show_mutants
from .result import Report


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BadInput, CannotJudge) as error:
            click.echo(f"kerntwin: {plain(error)}", err=True)
            sys.exit(2 if isinstance(error, BadInput) else 3)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def main() -> None:
    """Check Triton kernels against independent JAX fp64 references.

    Exit status: 0 every judged row passed; 1 a row failed; 2 bad usage or an unreadable input; 3 an op was not judged.
    """


def _writable(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        check_writable(path)
    return path


_json = click.option("--json", "json_file", type=Path, callback=_writable, metavar="FILE", help="Write every row here.")


_jobs = click.option("--jobs", type=click.IntRange(1), help="Worker processes.  [default: by cores and GPU memory]")
_suite = click.option("--suite", type=click.Choice(["quick", "full"]), default="quick")
_seed = click.option("--seed", type=int, default=0)


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"expected I/N with I from 1 to N, got {text!r}")
    return int(match[1]), int(match[2])


def _finish(report: Report, json_file: Path | None, view: Any = show) -> None:
    view(report, new_console())
    if json_file:
        report.save(json_file)
    sys.exit(130 if report.interrupted else report.exit_status)


@main.command("list")
@click.argument("ops", nargs=-1, metavar="[OP]...")
def list_ops(ops: tuple[str, ...]) -> None:
    """List the ops, or the cases of the named ones."""
    from .ops import OPS
    from .selection import find_op

    for op in map(find_op, ops or OPS):
        quick = sum(case.quick for case in op.cases)
        click.echo(plain(f"{op.name:<14} {quick:>2} quick, {len(op.cases):>2} full   {op.summary}"))
        for case in op.cases if ops else ():
            needs = f", needs a GPU with {case.gpu_gib:g} GiB" if case.gpu_gib else ""
            click.echo(plain(f"  {case.name:<44} {'quick' if case.quick else 'full'}{needs}"))


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")
@click.option("--kernel", metavar="MODULE:NAME", help="Check this callable in place of the op's own kernel.")
@click.option("-k", "pattern", metavar="PATTERN", help="Only cases with this name, or this text or glob in their name.")
@_seed
@click.option("--shard", callback=_shard, metavar="I/N", help="Run part I of N. `kerntwin merge` joins the JSON files.")
@click.option("--sanitize", is_flag=True, help="Run each small case again under compute-sanitizer.")
@_jobs
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=900, help="Seconds that one case may take.")
@_json
def run(ops: tuple[str, ...], json_file: Path | None, **options: Any) -> None:
    """Run kernels and references on the same inputs, and judge the difference.

    OP is a name from `kerntwin list`, or MODULE:NAME of your own compare.Op. The default is all built-in ops.
    """
    from .suite import run_suite

    _finish(run_suite(ops, **options), json_file)


@main.command()
@click.argument("files", nargs=-1, required=True, type=Path)
@_json
def merge(files: tuple[Path, ...], json_file: Path | None) -> None:
    """Join the JSON reports of a run's shards into one verdict. A missing shard is an error."""
    from .merge import merge

    _finish(merge(files), json_file)


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@click.option("--sample", type=click.IntRange(1), help="Try this many mutants, chosen by the seed.  [default: all]")
@_seed
@_jobs
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=900, help="Seconds for one mutant.")
@_json
def mutate(ops: tuple[str, ...], json_file: Path | None, **options: Any) -> None:
    """Plant single faults in the kernels' source, run the gate on each in the interpreter, and list the survivors."""
    from .machine import choose_device

    choose_device("cpu")
    from .mutate.campaign import run_campaign
    from .ops import OPS

    _finish(run_campaign(ops or list(OPS), **options), json_file, show_mutants)
