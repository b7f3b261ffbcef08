"""The command, `verify` and the pytest plugin give the same verdict."""

import json
from argparse import Namespace

import pytest
import torch
from click.testing import CliRunner
from helpers import ROOT

import compare
from compare.cli import main
from compare.pytest_plugin import gate_cases

SOURCE = """
import torch
from compare import Op, Space

def draw(draw, width):
    return {"x": draw.normal(4, width)}

def double(x):
    return 2 * x

def backward_in_fp32_only(x):
    return 2 * x if x.dtype is torch.float32 else 2 * x.detach()

def no_backward(x):
    return 2 * x.detach()

def refuses(x):
    raise NotImplementedError("no")

def refuses_bf16(x):
    return refuses(x) if x.dtype is torch.bfloat16 else 2 * x

def wrong_if_wide(x):
    return x * (2 if x.shape[1] == 32 else 3)

SPACE = Space(draw, sizes={"width": (32,)}, dtypes=(torch.bfloat16, torch.float32), calls=())
LISTED = Op("double", double, double, SPACE.cases(), differentiable="x", backward_optional=True)
GENERATED = Op("double", double, double, SPACE)
"""


@pytest.fixture(scope="module", autouse=True)
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_verdict")
    (folder / "doubling.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", f"{ROOT}:{folder}", prepend=":")
        yield


def under_pytest(op, kernel, only=None, **options):
    option = Namespace(kerntwin_device="auto", kerntwin_suite="quick", kerntwin_seed=0, kerntwin_strict=False)
    outcomes = {}
    for case in gate_cases(option, op, kernel, **options):
        if only in (None, case.case):
            try:
                case.check()
                outcomes[case.case] = "passed"
            except pytest.skip.Exception:
                outcomes[case.case] = "skipped"
            except pytest.fail.Exception:
                outcomes[case.case] = "failed"
    return list(outcomes.values())


@pytest.mark.parametrize(
    ("op", "kernel", "options", "exit_status", "outcomes"),
    [
        ("LISTED", "backward_in_fp32_only", {}, 1, ["failed", "passed"]),
        ("LISTED", "backward_in_fp32_only", {"forward_only": True}, 0, ["passed", "passed"]),
        ("LISTED", "no_backward", {}, 0, ["passed", "passed"]),
        ("LISTED", "refuses_bf16", {}, 0, ["skipped", "passed"]),
        ("LISTED", "refuses", {}, 3, ["failed", "failed"]),
        ("GENERATED", "wrong_if_wide", {"where": {"width": 40}}, 1, ["failed", "failed"]),
    ],
)
@pytest.mark.usefixtures("unexplained")
def test_pytest_fails_exactly_when_verify_does(op, kernel, options, exit_status, outcomes):
    op, kernel = f"doubling:{op}", f"doubling:{kernel}"
    assert compare.verify(op, kernel, **options).exit_status == exit_status
    assert under_pytest(op, kernel, **options) == outcomes


def test_a_test_that_runs_alone_as_under_xdist_gets_the_verdict_of_the_whole():
    assert under_pytest("doubling:LISTED", "doubling:backward_in_fp32_only", only="usual-bf16") == ["failed"]


def test_the_command_gives_the_rows_that_verify_does(tmp_path):
    names = ("doubling:LISTED", "doubling:backward_in_fp32_only")
    result = CliRunner().invoke(main, ["run", names[0], "--kernel", names[1], "--jobs", 1, "--json", tmp_path / "r"])
    saved, report = json.loads((tmp_path / "r").read_text()), compare.verify(*names)
    assert result.exit_code == report.exit_status == 1
    assert [row | {"repeat": ""} for row in saved["rows"]] == [row.to_json() for row in report.rows]
    assert {name: saved[name] for name in report.run} == report.run


def marked(x, marks=None):
    return x


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (
            lambda: compare.Op("a", abs, marked, [compare.Case("b", dict, precision="eager")]),
            "`precision` cannot apply",
        ),
        (lambda: compare.Op("a", abs, marked, [], chunked=marked), "`chunked` cannot apply"),
        (lambda: compare.Op("a", abs, abs, [], fully_marked=True), "`fully_marked` cannot apply"),
        (lambda: compare.Op("a", abs, abs, [], backward_optional=True), "`backward_optional` cannot apply"),
        (lambda: compare.Op("a", abs, abs, [compare.Case("b", dict, checks="continued")]), "has no `carry`"),
        (lambda: compare.Op("a", abs, abs, [compare.Case("b", dict, cotangents={"y": 1})]), "`cotangents` cannot"),
        (lambda: compare.optimizer_op("a", torch.optim.SGD, lambda: None, differentiable="x"), "`differentiable` can"),
    ],
)
def test_a_field_that_cannot_apply_is_an_error(declare, message):
    with pytest.raises(ValueError, match=message):
        declare()
