import json
import shlex

import pytest
from click.testing import CliRunner
from helpers import ROOT, python

from compare import Report
from compare.cli import main

THEIRS = """
import ctypes, time
from compare import Case, Op

def kernel(x, how):
    if how == "segfault":
        ctypes.string_at(0)
    if how == "hang":
        time.sleep(600)
    if how == "raise":
        raise ValueError("[bold]odd[/] \\x1b[2J <b>")
    return x * (3 if how == "wrong" else 2)

def cases(*kinds):
    return [Case(how, lambda draw, how=how: {"x": draw.normal(40, 8), "how": how}, checks=()) for how in kinds]

def declare(*kinds):
    return Op("theirs", kernel, lambda x, how: 2 * x, cases(*kinds), {"y": ("token", "channel")})

MIXED = declare("segfault", "hang", "raise", "wrong", "right")

def slow_reference(x, how):
    time.sleep(0 if SLEPT else 8)
    SLEPT.append(True)
    return 2 * x

SLEPT = []
SLOW_JUDGE = Op("theirs", kernel, slow_reference, cases("right"), {"y": ("token", "channel")})

def identity(A, **options):
    return A.float()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)
    return tmp_path


OURS = ["kda_recurrent", "kda_chunk", "solve_tril", "moe_lora", "psgd_quad", "kda_decode", "kda_prefill"]


def test_list_names_our_ops_first():
    lines = CliRunner().invoke(main, ["list"]).output.splitlines()
    assert [line.split()[0] for line in lines[: len(OURS)]] == OURS


@pytest.mark.parametrize("part", [["-k", "repeated-C64"], pytest.param([], marks=pytest.mark.slow)])
def test_the_quick_suite_passes_with_every_row_judged(tmp_path, device, part):
    result = python("-m", "compare", "run", *part, "--json", tmp_path / "new" / "report.json")
    assert result.returncode == 0, result.stdout + result.stderr
    data = json.loads((tmp_path / "new" / "report.json").read_text())
    assert (data["schema"], data["ok"], data["seed"], data["device"], data["asked"]) == (1, True, 0, device, OURS)
    assert set(data["counts"]) == {"pass", "info"}
    assert {"torch", "triton", "jax"} <= set(data["versions"])
    assert "commit" in data
    assert ("It cannot show races" in result.stdout) == (device == "cpu")
    assert "solve_tril: largest residual" in result.stdout


def test_a_crash_a_hang_and_an_error_are_failed_rows_and_the_run_goes_on(folder):
    result = python(
        "-m", "compare", "run", "theirs:MIXED", "--timeout", 12, "--jobs", 2, "--json", "out.json", cwd=folder
    )
    assert result.returncode == 1, result.stderr
    report = Report.load(folder / "out.json")
    assert [row.case for row in report.failures] == ["segfault", "hang", "raise", "wrong"], result.stdout
    assert [row.status for row in report.rows if (row.case, row.check) == ("right", "accuracy")] == ["pass"]
    for text in (
        "killed by SIGSEGV",
        "no result within 12 s",
        r"[bold]odd[/] \x1b[2J <b>",
        "relative error 5.0e-01",
        "worst at token",
    ):
        assert text in result.stdout
    assert "\x1b" not in result.stdout


def test_the_time_that_the_reference_takes_is_not_the_kernels(folder):
    result = python("-m", "compare", "run", "theirs:SLOW_JUDGE", "--timeout", 6, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_the_printed_command_repeats_a_failure_of_someone_elses_kernel(folder):
    args = ["run", "solve_tril", "--kernel", "theirs:identity", "--seed", 7, "--jobs", 1, "-k", "C16"]
    first = python("-m", "compare", *args, cwd=folder)
    detail, repeat = first.stdout.split("FAIL solve_tril ")[1].splitlines()[1:3]
    again = python("-m", "compare", *shlex.split(repeat)[2:], cwd=folder)
    assert (first.returncode, again.returncode) == (1, 1)
    assert detail in again.stdout
    assert again.stdout.count("repeat:") == 1


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("run kda", 2, "unknown op 'kda': expected one of kda_recurrent"),
        ("run --suite slow", 2, "'slow' is not one of"),
        ("run --kernel math:sin", 2, "name exactly one op"),
        ("run moe_lora --kernel math", 2, "expected MODULE:NAME"),
        ("run moe_lora --kernel no_such_module:f", 2, "cannot import 'no_such_module'"),
        ("run moe_lora --kernel math:nothing", 2, "'math' has no 'nothing'"),
        ("run moe_lora --kernel math:pi", 2, "expected a callable, got float"),
        ("run math:sin", 2, "expected a compare.Op"),
        ("run --json .", 2, "cannot write a file there"),
        ("run -k no-such-case", 3, "no case was selected"),
        pytest.param("run --device cuda", 3, "no GPU", marks=pytest.mark.interpreter),
        pytest.param("run moe_lora --suite full -k qwen3*T1-*", 3, "it needs a GPU", marks=pytest.mark.interpreter),
    ],
)
def test_exit_status_without_a_verdict(args, status, message):
    result = CliRunner().invoke(main, args.split())
    assert (result.exit_code, message in result.output) == (status, True), result.output


def test_a_report_of_schema_1_opens_whole():
    path = ROOT / "tests/data/report_v1.json"
    assert Report.load(path).to_json() == json.loads(path.read_text())
