"""The `kerntwin` command. Each subcommand imports torch and JAX only when it runs."""

import dataclasses
import functools
import re
import sys
from pathlib import Path
from typing import Any

import click

from .errors import BadInput, CannotJudge
from .files import check_writable, write_atomically
from .report.baseline import against
from .report.digest import plain
from .report.html import as_html
from .report.junit import as_junit
from .report.markdown import as_markdown
from .report.terminal import new_console, show, show_mutants
from .result import Report

_FORMATS = {
    "json": (Report.as_json, "every row as JSON"),
    "junit": (as_junit, "JUnit XML"),
    "markdown": (as_markdown, "Markdown for a pull request"),
    "html": (as_html, "one self-contained page"),
}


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


def _baseline(ctx: click.Context, param: click.Parameter, path: Path | None) -> Report | None:
    return None if path is None else Report.load(path)


def _outputs(command: Any) -> Any:
    """Give a command that returns a report the options that write it, and its exit status."""

    @functools.wraps(command)
    def finish(baseline: Report | None, **options: Any) -> None:
        paths = {name: options.pop(name) for name in _FORMATS}
        inputs = {Path(x).resolve() for name in ("dump", "file") if (x := options.get(name))}
        if clash := [path for path in paths.values() if path and path.resolve() in inputs]:
            raise BadInput(f"{clash[0]}: that is the input, and writing to it would lose it")
        report = command(**options)
        if baseline is not None:
            report.run["evidence"] = [*report.run.get("evidence", []), dataclasses.asdict(against(report, baseline))]
        (show_mutants if "mutants" in report.run else show)(report, new_console())
        for name, path in paths.items():
            if path:
                write_atomically(path, _FORMATS[name][0](report))
        sys.exit(130 if report.interrupted else report.exit_status)

    for name, (_, what) in reversed(_FORMATS.items()):
        finish = click.option(f"--{name}", type=Path, callback=_writable, metavar="FILE", help=f"Write {what}.")(finish)
    return click.option(
        "--baseline", type=Path, callback=_baseline, metavar="OLD.json", help="Show what grew less accurate since then."
    )(finish)


_device = click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")
_kernel = click.option("--kernel", metavar="MODULE:NAME", help="Check this callable in place of the op's own kernel.")
_jobs = click.option("--jobs", type=click.IntRange(1), help="Worker processes.  [default: by cores and GPU memory]")
_suite = click.option("--suite", type=click.Choice(["quick", "full"]), default="quick")
_seed = click.option("--seed", type=int, default=0)
_pattern = click.option(
    "-k", "pattern", metavar="PATTERN", help="Only cases with this name, or this text or glob in it."
)
_timeout = click.option("--timeout", type=click.FloatRange(0, min_open=True), default=900, help="Seconds for one case.")


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"expected I/N with I from 1 to N, got {text!r}")
    return int(match[1]), int(match[2])


def _pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if wrong := [text for text in texts if not all(text.partition("="))]:
        raise click.BadParameter(f"expected {param.metavar}, got {wrong[0]!r}")
    return {name: value for name, _, value in (text.partition("=") for text in texts)}


@main.command("list")
@click.argument("ops", nargs=-1, metavar="[OP]...")
def list_ops(ops: tuple[str, ...]) -> None:
    """List the ops, or the cases of the named ones."""
    from .harness.device import choose_device

    choose_device("auto")
    from .ops import OPS
    from .ops.selection import find_op

    for op in map(find_op, ops or OPS):
        quick = sum(case.quick for case in op.cases)
        click.echo(plain(f"{op.name:<14} {quick:>2} quick, {len(op.cases):>2} full   {op.summary}"))
        for case in op.cases if ops else ():
            needs = f", needs a GPU with {case.gpu_gib:g} GiB" if case.gpu_gib else ""
            click.echo(plain(f"  {case.name:<44} {'quick' if case.quick else 'full'}{needs}"))


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@_device
@_kernel
@_pattern
@_seed
@click.option("--shard", callback=_shard, metavar="I/N", help="Run part I of N. `kerntwin merge` joins the JSON files.")
@click.option("--sanitize", is_flag=True, help="Run each small case again under compute-sanitizer.")
@_jobs
@_timeout
@_outputs
def run(ops: tuple[str, ...], **options: Any) -> Report:
    """Run kernels and references on the same inputs, and judge the difference.

    OP is a name from `kerntwin list`, MODULE:NAME of your own compare.Op, or a dump. The default is every op.
    """
    from .commands.run import run_suite

    return run_suite(ops, **options)


@main.command()
@click.argument("files", nargs=-1, required=True, type=Path)
@_outputs
def merge(files: tuple[Path, ...]) -> Report:
    """Join the JSON reports of a run's shards into one verdict. A missing shard is an error."""
    from .commands.merge import merge

    return merge(files)


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@click.option("--sample", type=click.IntRange(1), help="Try this many mutants, chosen by the seed.  [default: all]")
@_seed
@_jobs
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=900, help="Seconds for one mutant.")
@_outputs
def mutate(ops: tuple[str, ...], **options: Any) -> Report:
    """Plant single faults in the kernels' source, run the gate on each in the interpreter, and list the survivors."""
    from .harness.device import choose_device

    choose_device("cpu")
    from .commands.mutate.campaign import run_campaign
    from .ops import OPS

    return run_campaign(ops or list(OPS), **options)


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@_device
@_pattern
@_seed
@click.option("--seeds", type=click.IntRange(1), default=10, help="How many seeds, from --seed on.")
@_jobs
@_timeout
@_outputs
def alarms(ops: tuple[str, ...], **options: Any) -> Report:
    """Count false alarms: run each op's own kernel, and an honest one in plain torch, over many seeds."""
    from .commands.alarms import count_alarms

    return count_alarms(ops, **options)


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_kernel
@_pattern
@_seed
@_jobs
@_timeout
@_outputs
def bench(ops: tuple[str, ...], **options: Any) -> Report:
    """Time the kernels beside their peers on this GPU. A kernel that fails the gate on that input gets no time."""
    from .commands.bench.session import run_benchmarks

    return run_benchmarks(ops, **options)


@main.command()
@click.argument("file", type=Path)
@_outputs
def report(file: Path) -> Report:
    """Show a saved JSON report, and write it in other forms. The exit status is that of its run."""
    return Report.load(file)


@main.command()
@click.argument("dump", type=Path)
@click.option("--op", help="The op, if the names of the dump's entries do not tell it.")
@_kernel
@click.option("--set", "settings", multiple=True, callback=_pairs, metavar="NAME=VALUE", help="Supply a scalar.")
@click.option("--rename", "renames", multiple=True, callback=_pairs, metavar="OLD=NEW", help="Map an entry's name.")
@click.option("--tp", type=click.IntRange(1), help="Also check the partition over this many ranks.")
@click.option("--shrink", is_flag=False, flag_value="", metavar="[FILE]", help="Save a small dump that fails alike.")
@click.option("--run-kernel", is_flag=True, help="Run the kernel even where the interpreter would take long.")
@click.option("--max-gib", type=click.FloatRange(0, min_open=True), default=16.0, help="Refuse a larger dump.")
@_device
@_outputs
def replay(dump: Path, settings: dict[str, str], shrink: str | None, **options: Any) -> Report:
    """Say why a dump of real tensors went wrong: its input, the maths, the dtype, or the kernel."""
    from .commands.replay.session import replay_dump
    from .dumps.reading import parse_scalar

    small = None if shrink is None else Path(shrink or dump.with_suffix(".small.pt"))
    return replay_dump(
        dump, settings={name: parse_scalar(x) for name, x in settings.items()}, shrink_to=small, **options
    )


@main.command()
@click.argument("folder", type=Path, default="kerntwin-demo")
@_device
def demo(folder: Path, device: str) -> None:
    """Write three small dumps into FOLDER, and replay each."""
    from .harness.device import choose_device

    check_writable(folder / "dump.pt")
    chosen = choose_device(device)
    from .commands.replay.demo import write_dumps
    from .commands.replay.session import replay_dump

    for path in write_dumps(folder, chosen):
        click.echo(plain(f"$ kerntwin replay {path}"))
        show(replay_dump(path, device=chosen), new_console())
        click.echo()
