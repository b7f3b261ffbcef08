"""The RMSNorm example, through the command, its shards and the pytest plugin."""

import importlib.metadata
import json

import pytest
from click.testing import CliRunner
from helpers import ROOT, python

from compare import Report
from compare.cli import main

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("shards") / "report.json" for _ in range(2)]
    for i, path in enumerate(paths, 1):
        result = python("-m", "compare", "run", "rmsnorm:RMSNORM", "--shard", f"{i}/2", "--json", path, cwd=EXAMPLES)
        assert result.returncode == 0, result.stdout + result.stderr
    return paths


def merge(*args):
    return CliRunner().invoke(main, ["merge", *map(str, args)])


def test_the_shards_of_the_example_merge_into_one_passing_report(shards, tmp_path):
    assert len((EXAMPLES / "rmsnorm.py").read_text().splitlines()) < 40
    assert merge(*shards, "--json", tmp_path / "all.json").exit_code == 0
    judged = [(row.case, row.tensor) for row in Report.load(tmp_path / "all.json").rows if row.check == "gradients"]
    assert judged == [(case, name) for case in ("bf16", "fp32") for name in ("dx", "dweight")]


def test_a_missing_repeated_foreign_or_cut_shard_is_an_error(shards, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(json.loads(shards[1].read_text()) | {"seed": 9}))
    (tmp_path / "cut.json").write_text(shards[1].read_text()[:200])
    for others, message in [
        ([], "missing shard 2 of 2"),
        ([shards[0]], "shard 1/2 is in"),
        ([tmp_path / "other.json"], "its seed is 9"),
        ([tmp_path / "cut.json"], "not a kerntwin JSON report"),
    ]:
        result = merge(shards[0], *others)
        assert (result.exit_code, message in result.output) == (2, True), result.output


def test_the_plugin_gives_one_test_per_case_under_xdist(tmp_path):
    (tmp_path / "rmsnorm.py").write_text((EXAMPLES / "rmsnorm.py").read_text())
    (tmp_path / "test_theirs.py").write_text("""
import pytest, rmsnorm

def half_only(x, weight):
    return rmsnorm.kernel(x.bfloat16(), weight.bfloat16()).to(x.dtype)

@pytest.mark.kerntwin("rmsnorm:RMSNORM", kernel=half_only)
def test_kernel(kerntwin_case):
    kerntwin_case.check()
""")
    installed = importlib.metadata.entry_points(group="pytest11", name="kerntwin")
    result = python("-m", "pytest", *([] if installed else ["-p", "compare.pytest_plugin"]), "-n", 1, cwd=tmp_path)
    assert "FAILED test_theirs.py::test_kernel[fp32]" in result.stdout
    assert "1 failed, 1 passed" in result.stdout
