"""A case that others may have disturbed is judged again, alone. One that failed, or broke by itself, is not."""

import pytest
from click.testing import CliRunner
from helpers import ROOT

from compare import Report
from compare.cli import main

THEIRS = """
import os, pathlib, torch
from compare import Case, Op

def is_first_try(how):
    with open(how, "a") as tries:
        print(os.getpid(), file=tries)
    return len(set(pathlib.Path(how).read_text().split())) == 1

def inputs(draw, how):
    first = is_first_try(how)
    if how == "always-full" or (first and how == "crowded"):
        raise torch.OutOfMemoryError("CUDA out of memory")
    if first and how == "no-stack":
        raise RuntimeError("CUDA error 2: CUDA_ERROR_OUT_OF_MEMORY")
    if first and how == "broken":
        raise RuntimeError("CUDA error: unspecified launch failure")
    return {"x": draw.normal(40, 8), "flaky": first and how == "flaky"}

def plain(x, flaky):
    if flaky:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return 2 * x

def declare(*kinds):
    cases = [Case(how, lambda draw, how=how: inputs(draw, how), checks=()) for how in kinds]
    return Op("theirs", lambda x, flaky: 2 * x + flaky, lambda x, flaky: 2 * x, cases, plain=plain)

DISTURBED = declare("right", "crowded", "also-right", "no-stack")
AT_FAULT = declare("always-full", "broken", "flaky")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "disturbed.py").write_text(THEIRS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(*args, saved="out.json"):
    return CliRunner().invoke(main, [*args, "--json", saved]), Report.load(saved)


def tries(folder, *cases):
    return [len(set((folder / case).read_text().split())) for case in cases]


@pytest.mark.parametrize("words", [("run",), ("alarms", "--seeds", "1")], ids=lambda words: words[0])
def test_a_disturbed_case_gets_its_verdict_and_the_report_tells_of_the_first_try(words, folder):
    result, report = command(*words, "disturbed:DISTURBED", "--jobs", "1")
    assert (result.exit_code, report.partial, report.interrupted) == (0, False, False)
    assert tries(folder, "right", "crowded", "also-right", "no-stack") == [1, 2, 1, 2]
    assert len({row.case.split(",")[0] for row in report.rows if row.decides}) == 4
    assert "CUDA out of memory" in result.stdout and "CUDA_ERROR_OUT_OF_MEMORY" in result.stdout


def test_a_worker_is_replaced_once_memory_has_run_out_in_it(folder):
    command("run", "disturbed:DISTURBED", "--jobs", "1")
    right, crowded, after = ((folder / case).read_text().split()[0] for case in ("right", "crowded", "also-right"))
    assert right == crowded != after


def test_no_fault_gets_away_and_no_case_gets_a_third_try(folder):
    result, report = command("alarms", "disturbed:AT_FAULT", "--seeds", "1", "--jobs", "1")
    assert tries(folder, "always-full", "broken", "flaky") == [2, 1, 1]
    assert result.exit_code == 1
    assert {(row.case.split(",")[0], row.kind) for row in report.rows if row.kind} == {
        ("always-full", "out_of_room"),
        ("broken", "judge_broke"),
        ("flaky", "over_budget"),
        ("flaky", "out_of_room"),
    }


def test_merging_keeps_what_each_shard_tells(folder):
    for shard in "12":
        command("run", "disturbed:DISTURBED", "--jobs", "1", "--shard", f"{shard}/2", saved=f"{shard}.json")
    result, report = command("merge", "1.json", "2.json")
    assert result.exit_code == 0
    assert [note.split()[1] for note in report.run["notes"]] == ["crowded", "no-stack"]
