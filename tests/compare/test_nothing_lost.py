"""However a run ends, its files are its own and whole, and its exit status says whose fault it was."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
from click.testing import CliRunner
from helpers import ROOT, python

from compare import Report
from compare.cli import main

SAVED = ROOT / "tests/data/report_v1.json"
THEIRS = """
import ctypes, os, signal, subprocess, sys, time
from compare import Case, Op

def kernel(x, how):
    if how == "hang":
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        os.write(2, f"pids {os.getpid()} {child.pid}\\n".encode())
        time.sleep(600)
    if how == "refuse":
        raise NotImplementedError("größe")
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return 2 * x

def reference(x, how):
    if how == "reference crashes":
        ctypes.string_at(0)
    return 2 * x

def declare(*kinds):
    cases = [Case(how, lambda draw, how=how: {"x": draw.normal(40, 8), "how": how}, checks=()) for how in kinds]
    return Op("theirs", kernel, reference, cases)

STUCK, NARROW = declare("right", "hang"), declare("right", "refuse")
UNLUCKY = declare("right", "killed", "reference crashes")
"""
# As the installed command runs: the working directory is not on the path.
COMMAND = [sys.executable, "-P", "-c", "from compare.cli import main; main()"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(THEIRS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))]))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)))


def stopped(program, number, whole_group=False):
    """Signal a run once its kernel hangs. Returns its exit status, once the worker and the kernel's child are gone."""
    program = ["env", "--default-signal=INT", *program]  # A shell's background job inherits an ignored SIGINT.
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(program, **streams, text=True, process_group=0) as process:
        said = next(line for line in process.stdout if line.startswith("pids "))
        left = [psutil.Process(int(pid)) for pid in said.split()[1:]]
        (os.killpg if whole_group else os.kill)(process.pid, number)
        status = process.wait(60)
    deadline = time.monotonic() + 30
    while left := [each for each in left if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, left
    return status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_and_no_old_verdict(number, folder):
    shutil.copy(SAVED, "out.json")
    assert command("report", SAVED, "--junit", "out.xml").exit_code == 0
    status = stopped(
        [*COMMAND, "run", "theirs:STUCK", "--jobs", "1", "--json", "out.json", "--junit", "out.xml"], number
    )
    report, killed = Report.load("out.json"), number == signal.SIGKILL
    assert (status, report.interrupted, report.ok) == (-number if killed else 128 + number, True, False)
    assert {row.case for row in report.rows} == (set() if killed else {"right"})
    assert ElementTree.parse("out.xml").getroot().get("failures") == "1"


@pytest.mark.slow
@pytest.mark.parametrize(("number", "whole_group"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_so_does_one_under_nox(number, whole_group, folder):
    pytest.importorskip("nox")
    shutil.copy(ROOT / "noxfile.py", folder)
    run = ["theirs:STUCK", "--jobs", "1", "--device", "cpu", "--json", "out.json"]
    assert stopped([sys.executable, "-m", "nox", "--no-venv", "-s", "compare", "--", *run], number, whole_group)
    report = Report.load("out.json")
    assert (report.interrupted, {row.case for row in report.rows}) == (True, {"right"})


def test_a_partial_pass_says_so_in_every_form_though_a_compare_py_lies_in_the_folder(folder):
    (folder / "compare.py").write_text("raise SystemExit('the wrong compare')")
    forms = ["--json", "out.json", "--junit", "out.xml", "--markdown", "out.md", "--html", "out.html"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "run", "theirs:NARROW", *forms], capture_output=True, text=True, env=ascii_only)
    assert done.returncode == 0, done.stderr
    for text in (done.stdout, *((folder / name).read_text() for name in ("out.xml", "out.md", "out.html"))):
        assert "partial" in text and "1 of 2 cases were judged" in text
    assert r"gr\xf6\xdfe" in done.stdout
    assert done.stderr.startswith("kerntwin: loading") and re.search(r"\[0/2, \d+ s\] starting", done.stderr)
    assert json.loads((folder / "out.json").read_text())["partial"]
    assert command("run", "theirs:NARROW", "--strict", "--jobs", 1).exit_code == 3


@pytest.mark.slow
def test_a_worker_that_dies_outside_the_kernel_or_for_want_of_memory_blames_nobody(folder):
    result = python("-m", "compare", "run", "theirs:UNLUCKY", "--json", "out.json", "--junit", "out.xml", cwd=folder)
    kinds = [row.kind for row in Report.load("out.json").rows if row.kind]
    assert (result.returncode, kinds) == (3, ["out_of_room", "judge_broke"])
    assert ElementTree.parse("out.xml").getroot().get("errors") == "2"


@pytest.mark.parametrize("terminal", ["closed", "full"])
def test_a_lost_terminal_costs_no_file_and_no_verdict(terminal, folder):
    reader, writer = os.pipe()
    os.close(reader)
    stream = writer if terminal == "closed" else os.open("/dev/full", os.O_WRONLY)
    done = subprocess.run([*COMMAND, "report", SAVED, "--markdown", "out.md"], stdout=stream, stderr=stream)
    assert (done.returncode, "PASS" in (folder / "out.md").read_text()) == (0, True)


def test_one_unwritable_report_costs_no_other(folder):
    result = command("report", SAVED, "--json", "/dev/full", "--html", "out.html")
    assert (result.exit_code, "No space left" in result.output, (folder / "out.html").exists()) == (3, True, True)


def test_a_fault_of_the_judges_own_is_not_status_1(monkeypatch):
    monkeypatch.setattr("compare.cli.show", lambda *args: 1 / 0)
    result = command("report", SAVED)
    assert (result.exit_code, "could not finish: ZeroDivisionError" in result.output) == (3, True)


@pytest.mark.parametrize(
    "args",
    [
        "run d.pt --json d.pt",
        "run d.pt --html link.pt",
        "replay d.pt --junit ./d.pt",
        "replay d.pt --shrink new.pt --json new.pt",
        "merge a.json b.json --json b.json",
        "run --baseline a.json --markdown a.json",
        "report a.json --junit b.json --html b.json",
    ],
)
def test_no_report_takes_the_place_of_an_input_or_of_another(args, folder):
    for name in ("d.pt", "a.json", "b.json"):
        (folder / name).write_text("precious")
    (folder / "link.pt").hardlink_to("d.pt")
    assert command(*args.split()).exit_code == 2
    assert {(folder / name).read_text() for name in ("d.pt", "a.json", "b.json")} == {"precious"}


def test_a_run_that_is_refused_leaves_no_old_verdict_and_keeps_a_baseline_that_it_would_replace(folder):
    shutil.copy(SAVED, "main.json")
    assert command("run", "no_such_op", "--baseline", "main.json", "--json", "main.json").exit_code == 2
    assert (Report.load("main.json").ok, Report.load("main.json.baseline").ok) == (False, True)
