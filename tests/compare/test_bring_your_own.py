"""The RMSNorm example, through the command, its shards and the pytest plugin."""

import importlib.metadata
import json
import subprocess
from xml.etree import ElementTree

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
    versions = json.loads(shards[1].read_text())["versions"] | {"triton": "9.9"}
    (tmp_path / "newer.json").write_text(json.dumps(json.loads(shards[1].read_text()) | {"versions": versions}))
    (tmp_path / "cut.json").write_text(shards[1].read_text()[:200])
    for others, message in [
        ([], "missing shard 2 of 2"),
        ([shards[0]], "shard 1/2 is in"),
        ([tmp_path / "other.json"], "its seed is 9"),
        ([tmp_path / "newer.json"], "its version of triton is '9.9'"),
        ([tmp_path / "cut.json"], "not a kerntwin JSON report"),
    ]:
        result = merge(shards[0], *others)
        assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    "edited",
    ["helper.py", *(pytest.param(x, marks=pytest.mark.slow) for x in ("untracked.cu", "rmsnorm.py", "tracked.cu"))],
)
def test_shards_of_different_uncommitted_source_do_not_merge(edited, tmp_path):
    (tmp_path / "rmsnorm.py").write_text("import helper\n" + (EXAMPLES / "rmsnorm.py").read_text())
    for name in ("helper.py", "tracked.cu", "untracked.cu"):
        (tmp_path / name).write_text("#\n")
    if edited.endswith(".cu"):  # No Python module tells of these, so git must.
        for words in ("init", "add tracked.cu", "-c user.name=a -c user.email=a@example.com commit -m a"):
            subprocess.run(["git", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    for i in (1, 2):
        (tmp_path / edited).write_text((tmp_path / edited).read_text() + "#\n")
        args = ["run", "rmsnorm:RMSNORM", "-k", "none", "--shard", f"{i}/2", "--json", f"{i}.json"]
        assert python("-m", "compare", *args, cwd=tmp_path).returncode == 3
    result = merge(tmp_path / "1.json", tmp_path / "2.json")
    assert (result.exit_code, "its source" in result.output) == (2, True), result.output


@pytest.mark.parametrize("pattern", ["nothing", pytest.param("repeated-C16", marks=pytest.mark.slow)])
def test_an_op_that_no_shard_judged_is_not_dropped(pattern, tmp_path):
    paths = [tmp_path / f"{i}.json" for i in (1, 2)]
    for i, path in enumerate(paths, 1):
        args = ["run", "solve_tril", "moe_lora", "-k", pattern, "--shard", f"{i}/2", "--json", str(path)]
        CliRunner().invoke(main, args)
    assert merge(*paths, "--json", tmp_path / "all.json", "--junit", tmp_path / "all.xml").exit_code == 3
    assert "moe_lora" in Report.load(tmp_path / "all.json").unjudged
    assert ElementTree.parse(tmp_path / "all.xml").getroot().get("failures") == "1"


@pytest.mark.slow
def test_the_plugin_leaves_a_suites_own_compare_py_alone_and_says_what_is_partial(tmp_path):
    (tmp_path / "compare.py").write_text("MINE = True")
    (tmp_path / "my_kernels.py").write_text((EXAMPLES / "my_kernels.py").read_text())
    (tmp_path / "test_theirs.py").write_text("""
import pytest, compare

def test_mine():
    assert compare.MINE

@pytest.mark.kerntwin("solve_tril", kernel="my_kernels:solve_tril")
def test_kernel(kerntwin_case):
    kerntwin_case.check()
""")
    result = python("-m", "pytest", *plugin(), "-n", 1, "-k", "mine or -C", cwd=tmp_path)
    assert (result.returncode, "3 passed, 1 skipped" in result.stdout) == (0, True), result.stdout
    assert "test_theirs.py::test_kernel is partial: 2 of 3 cases were judged" in result.stdout
    strict = python("-m", "pytest", *plugin(), "--kerntwin-strict", "-k", "packed", cwd=tmp_path)
    assert "1 failed" in strict.stdout


def plugin():
    return [] if importlib.metadata.entry_points(group="pytest11", name="kerntwin") else ["-p", "kerntwin_pytest"]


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
    result = python("-m", "pytest", *plugin(), "-n", 1, cwd=tmp_path)
    assert "FAILED test_theirs.py::test_kernel[fp32]" in result.stdout
    assert "1 failed, 1 passed" in result.stdout
