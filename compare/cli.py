"""The `kerntwin` command. Each subcommand imports torch and JAX only when it runs."""

import dataclasses
import functools
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .commands.outputs import FORMATS, Outputs
from .errors import BadInput, CannotJudge, describe, is_out_of_room
from .files import check_writable, is_dump, split_dump
from .harness.processes import MOST_RANKS
from .report.baseline import against
from .report.terminal import new_console, show
from .report.text import printable
from .result import Report
from .workers.interrupts import INTERRUPTS

if TYPE_CHECKING:
    from .commands.request import RunRequest


def _say(message: object, stderr: bool = True) -> None:
    new_console(stderr=stderr).print(printable(message), soft_wrap=True)


class _Commands(click.Group):
    """Status 1 means that a kernel failed, so nothing else may end in it, as an uncaught exception would."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with INTERRUPTS.handled():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            sys.exit(_interrupted_status())
        except (BadInput, CannotJudge) as error:
            _say(f"kerntwin: {error}")
            sys.exit(2 if isinstance(error, BadInput) else 3)
        except Exception as error:
            if not is_out_of_room(error):
                for line in traceback.format_exc().splitlines():
                    _say(line)
            _say(f"kerntwin: the judge could not finish: {describe(error)}")
            sys.exit(3)


def _interrupted_status() -> int:
    return 128 + (INTERRUPTS.received or 2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def main() -> None:
    """Check Triton kernels against independent JAX fp64 references.

    Exit status: 0 every judged row passed; 1 a row failed; 2 bad usage or an unreadable input; 3 there is no verdict.
    """


def _files_read(options: dict[str, Any]) -> list[Path]:
    """The files that a command's own arguments name."""
    named = [
        *(options.get(name) for name in ("dump", "file", "shrink", "save", "equivalent")),
        *options.get("files", ()),
    ]
    dumps = [split_dump(spec)[1] for spec in options.get("ops", ()) if is_dump(spec)]
    return [Path(name) for name in (*named, *dumps) if name]


def _outputs(command: Callable[..., Report]) -> Callable[..., None]:
    """Give a command that returns a report the options that write it, and its exit status."""

    @functools.wraps(command)
    def finish(baseline: Path | None, **options: Any) -> None:
        start = time.monotonic()
        outputs = Outputs({name: options.pop(name) for name in FORMATS}, _files_read(options), baseline)
        try:
            earlier = baseline and Report.load(baseline)
        finally:
            outputs.prepare()
        try:
            if "jobs" in options:  # Such a command takes a while to reach its first result.
                _say("kerntwin: loading torch, Triton, JAX and the ops")
            report = command(**options)
        except KeyboardInterrupt:
            report = Report([], interrupted=True)
        INTERRUPTS.defer()
        if "jobs" in options:
            report.seconds = round(time.monotonic() - start, 1)
        if earlier:
            for table in against(report, earlier):
                report.add_table(table)
        problems = outputs.write(report)  # The files come first: the terminal may be gone.
        show(report, new_console())
        for problem in problems:
            _say(f"kerntwin: {problem}")
        if report.interrupted:
            sys.exit(_interrupted_status())
        sys.exit(3 if problems and report.ok else report.exit_status)

    for name, (_, what) in reversed(FORMATS.items()):
        finish = click.option(f"--{name}", type=Path, metavar="FILE", help=f"Write {what}.")(finish)
    return click.option(
        "--baseline", type=Path, metavar="OLD.json", help="Show what grew less accurate, or vanished, since then."
    )(finish)


def _on_ranks(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun every process hosts one rank, and the first also judges and reports."""

    @functools.wraps(command)
    def start(ranks: int | None, **options: Any) -> None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            if ranks and ranks > MOST_RANKS:
                raise BadInput(f"--ranks: expected at most {MOST_RANKS} on one machine, got {ranks}. Use torchrun.")
            return command(ranks=ranks, **options)
        if ranks not in (None, started := int(os.environ["WORLD_SIZE"])):
            raise BadInput(f"--ranks: expected the {started} that torchrun started, got {ranks}")
        from .harness.device import choose_device

        choose_device(options["device"])  # The ranks inherit what it sets.
        from .harness.ranks.torchrun import hosting

        with hosting() as judges:
            if judges:
                command(ranks=started, hosted=True, **options)

    return start


_device = click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto")
_kernel = click.option("--kernel", metavar="MODULE:NAME", help="Check this callable in place of the op's own kernel.")
_jobs = click.option("--jobs", type=click.IntRange(1), help="Worker processes.  [default: by cores and GPU memory]")
_suite = click.option("--suite", type=click.Choice(["quick", "full"]), default="quick")
_strict = click.option("--strict", is_flag=True, help="Exit with 3 if any row was not judged.")
_seed = click.option("--seed", type=int, default=0)
_pattern = click.option(
    "-k", "pattern", metavar="PATTERN", help="Only cases with this name, or this text or glob in it."
)
_timeout = click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), default=900, help="Seconds for the kernel, on one case."
)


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


_where = click.option(
    "--where",
    multiple=True,
    callback=_pairs,
    metavar="NAME=VALUE",
    help="Pin a size, the dtype or an option of the generated cases.",
)
_forward_only = click.option("--forward-only", is_flag=True, help="The kernel has no backward: ask for no gradient.")
_precision = click.option(
    "--precision",
    type=click.Choice(["fused", "eager", "fp8", "fast_accum"]),
    help="The level of every case.  [default: eager only where the kernel is seen to compute in 16 bits]",
)


def _take_request(op: str, options: dict[str, Any], starts_ranks: bool = True) -> "RunRequest":
    """Take those of a command's options that say what to run out of `options`."""
    from .commands.request import RunRequest, as_pins
    from .harness.device import choose_device

    options["device"], options["where"] = choose_device(options["device"]), as_pins(options["where"])
    taken = {field.name: options.pop(field.name) for field in dataclasses.fields(RunRequest) if field.name in options}
    return RunRequest(op, starts_ranks=starts_ranks, **taken)


@main.command("list")
@click.argument("ops", nargs=-1, metavar="[OP]...")
def list_ops(ops: tuple[str, ...]) -> None:
    """List the ops, or the cases of the named ones."""
    from .harness.device import choose_device

    choose_device("auto")
    from .ops.registry import NAMED
    from .ops.selection import find_op

    for op in (find_op(name).on_ranks(None) for name in ops or NAMED):
        quick = sum(case.quick for case in op.cases)
        _say(f"{op.name:<17} {quick:>2} quick, {len(op.cases):>2} full   {op.summary}", stderr=False)
        if not ops:
            continue
        for case in op.cases:
            needs = f", needs a GPU with {case.gpu_gib:g} GiB" if case.gpu_gib else ""
            _say(f"  {case.name:<44} {'quick' if case.quick else 'full'}{needs}", stderr=False)


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@_device
@_kernel
@_pattern
@_seed
@click.option("--op", metavar="MODULE:NAME", help="The op of the dumps that are named, if it is your own.")
@click.option("--shard", callback=_shard, metavar="I/N", help="Run part I of N. `kerntwin merge` joins the JSON files.")
@_strict
@_forward_only
@_precision
@click.option("--check", "checks", multiple=True, metavar="NAME", help="Add a check, such as batch_invariance.")
@_where
@click.option("--sanitize", is_flag=True, help="Run each small case again under compute-sanitizer.")
@click.option("--ranks", type=click.IntRange(1), help="Judge the sharded cases, on this many ranks.")
@_jobs
@_timeout
@_on_ranks
@_outputs
def run(ops: tuple[str, ...], op: str | None, shard: tuple[int, int] | None, **options: Any) -> Report:
    """Run kernels and references on the same inputs, and judge the difference.

    OP is a name from `kerntwin list`, MODULE:NAME of your own compare.Op, or a dump. The default is every op
    that has a kernel of ours.
    """
    from .commands.run import run_suite

    if op and not any(map(is_dump, ops)):
        raise BadInput(f"--op names the op of a dump, and no dump is named. To run that op's cases: kerntwin run {op}")
    specs = [f"{op}@{spec}" if op and is_dump(spec) else spec for spec in ops]
    request = _take_request("", options)
    return run_suite(specs, request, part=shard, **options)


@main.command()
@click.argument("op")
@_kernel
@_device
@click.option("--cases", type=click.IntRange(1, 100_000), default=100, help="How many to draw.")
@_seed
@_where
@_forward_only
@_precision
@click.option("--save", type=Path, metavar="FILE", help="Save the smallest failing case as a dump.")
@_jobs
@_timeout
@_outputs
def search(op: str, **options: Any) -> Report:
    """Judge fresh cases from an op's space, and shrink the first failure to the smallest case that still fails."""
    from .commands.search import search

    request = _take_request(op, options, starts_ranks=False)
    return search(request, **options)


@main.command()
@click.argument("spec", metavar="MODULE:NAME")
@click.option("--backward", is_flag=True, default=None, help="Judge each module's gradients too.")
@click.option("--decode", type=click.IntRange(1), help="The model takes the last so many tokens one by one.")
@click.option("--batch", "dump", type=Path, metavar="DUMP", help="Take the batch and the weights from this dump.")
@click.option("--dumps", type=Path, metavar="FOLDER", help="Save the call of each failing module here.")
@click.option("--seed", type=int)
@_outputs
def model(spec: str, dump: Path | None, **options: Any) -> Report:
    """Run a model on a batch, judge each of its modules, and name the first that is wrong.

    MODULE:NAME is a function that returns (model, reference, args), or a dict of compare.verify_model's arguments.
    With None as the reference, the truth is the model's own code in fp64.
    """
    from .harness.device import choose_device

    choose_device("auto")
    from .commands.model import ModelRequest, judge_model
    from .ops.selection import load

    overrides = {name: x for name, x in (options | {"args": dump}).items() if x is not None}
    return judge_model(ModelRequest.from_users_code(spec, load(spec), overrides))


@main.command()
@click.argument("files", nargs=-1, required=True, type=Path)
@_strict
@_outputs
def merge(files: tuple[Path, ...], strict: bool) -> Report:
    """Join the JSON reports of a run's shards into one verdict. A missing shard is an error."""
    from .commands.merge import merge

    return merge(files, strict)


@main.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@_suite
@_kernel
@click.option("--sample", type=click.IntRange(1), help="Try this many mutants, chosen by the seed.  [default: all]")
@_seed
@_jobs
@click.option("--equivalent", type=Path, metavar="FILE", help="Your own JSON file of mutants that are no faults.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=900, help="Seconds for one mutant.")
@_outputs
def mutate(ops: tuple[str, ...], kernel: str | None, suite: str, **options: Any) -> Report:
    """Plant single faults in the kernels' source, run the gate on each in the interpreter, and list the survivors."""
    from .harness.device import choose_device

    choose_device("cpu")
    from .commands.mutate.campaign import run_campaign
    from .commands.mutate.triton_mutant import find_triton_mutants

    report = run_campaign(functools.partial(find_triton_mutants, ops, kernel, suite, options["seed"]), **options)
    report.run["suite"] = suite
    return report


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
@click.option("--under", metavar="GROUP", help="Read this group of a dump that has several, such as layers.3.")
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
        dump,
        settings={name: parse_scalar(x) for name, x in settings.items()},
        shrink_to=small,
        progress=True,
        **options,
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
        _say(f"$ kerntwin replay {path}", stderr=False)
        show(replay_dump(path, device=chosen), new_console())
        _say("", stderr=False)
