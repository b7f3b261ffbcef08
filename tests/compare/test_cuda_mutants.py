"""The CUDA kernels' mutants: their names, and what counts as catching one."""

import ctypes
import json
import os
import shutil
import signal
import types

import pytest

from benchmarks.cuda_mutants.isolation import first_bad_row
from benchmarks.cuda_mutants.mutant import EXCUSES, MISSES, find_cuda_mutants
from compare import Row
from compare.commands.mutate.campaign import run_campaign
from compare.commands.mutate.excuses import read_excuses
from compare.row import Kind
from tests import emulator


def test_each_excuse_and_each_known_miss_names_one_mutant():
    names, explained = [x.name for x in find_cuda_mutants(0)], [*read_excuses(EXCUSES), *json.loads(MISSES.read_text())]
    assert len(set(names)) == len(names) and len(set(explained)) == len(explained)
    assert [name for name in explained if name not in names] == []


def test_twins_have_names_of_their_own(tmp_path):
    (tmp_path / "a.cu").write_text("sync_block();\nx = 1;\nsync_block();\n")
    (tmp_path / "b.cuh").write_text("sync_block();\n")
    expected = ["a.cu: sync_warp(); (1 of 2)", "a.cu: sync_warp(); (2 of 2)", "b.cuh: sync_warp();"]
    assert [x.name for x in find_cuda_mutants(0, tmp_path)] == expected


def in_kernel(act):
    call = types.SimpleNamespace(kernel=types.SimpleNamespace(threads=1), packed=lambda _: b"")
    return lambda: emulator.run(types.SimpleNamespace(run=lambda *_: act()), call, 1, [])


def does_not_build():
    raise RuntimeError from emulator.BuildError()


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda: Row("op", "case", "accuracy", "o", "fail", kind=Kind.OVER_BUDGET), "pass"),
        (lambda: None, Kind.SURVIVED),
        (does_not_build, Kind.INVALID),
        (in_kernel(lambda: 2), "pass"),
        (in_kernel(lambda: ctypes.string_at(0)), "pass"),
        (in_kernel(signal.pause), Kind.TIMED_OUT),
        (lambda: ctypes.string_at(0), Kind.CRASHED),
        (lambda: 1 / 0, Kind.JUDGE_BROKE),
        (lambda: os._exit(0), Kind.CRASHED),
    ],
)
def test_only_a_kernels_own_failure_counts_as_caught(check, expected, tmp_path):
    (tmp_path / "a.cu").write_text("sync_block();")
    (mutant,) = find_cuda_mutants(0, tmp_path)
    bad = first_bad_row([check], mutant.edit, seconds=1 if expected is Kind.TIMED_OUT else 60)
    (row,) = mutant.finish([bad] if bad else [])
    assert (row.kind or row.status) == expected


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
def test_a_campaign_catches_a_flipped_sign_and_excuses_an_equivalent_mutant():
    mutants, excuses = find_cuda_mutants(0), read_excuses(EXCUSES)
    wrong = next(x for x in mutants if x.file == "solve.cuh" and "x[i] += row[j]" in x.name)
    harmless = next(x for x in mutants if x.file == "forward_prefetch.cuh" and x.name in excuses)
    report = run_campaign(lambda: [wrong, harmless], sample=None, seed=0, jobs=1, equivalent=EXCUSES, timeout=3600)
    assert [row.kind or row.status for row in report.rows] == ["pass", Kind.EQUIVALENT]
