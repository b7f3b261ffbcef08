"""The bookkeeping of tests/mutate_cuda.py."""

import ctypes
import json
import os
import signal
import types

import emulator
import pytest
from emulator.mutants import mutants, outcome


def test_each_reason_names_one_mutant():
    names, reasons = [x.name for x in mutants()], json.loads((emulator.HERE / "survivors.json").read_text())
    assert len(set(names)) == len(names)
    assert [name for name in reasons if name not in names] == []
    assert {why.split(":")[0] for why in reasons.values()} <= {"equivalent", "missed"}


def test_twins_have_names_of_their_own(tmp_path):
    (tmp_path / "a.cu").write_text("sync_block();\nx = 1;\nsync_block();\n")
    (tmp_path / "b.cuh").write_text("sync_block();\n")
    expected = ["a.cu: sync_warp(); (1 of 2)", "a.cu: sync_warp(); (2 of 2)", "b.cuh: sync_warp();"]
    assert [x.name for x in mutants(tmp_path)] == expected


def in_kernel(act):
    call = types.SimpleNamespace(programs=1, kernel=types.SimpleNamespace(threads=1), packed=lambda _: memoryview(b""))
    return lambda: emulator.run(types.SimpleNamespace(run=lambda *_: act()), call, [])


def does_not_build():
    raise RuntimeError from emulator.BuildError()


@pytest.mark.filterwarnings(r"ignore:.*fork\(\)")
@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda: True, "caught"),
        (lambda: False, "survived"),
        (does_not_build, "invalid"),
        (in_kernel(lambda: 2), "caught"),
        (in_kernel(lambda: ctypes.string_at(0)), "caught"),
        (in_kernel(signal.pause), "timed out"),
        (lambda: ctypes.string_at(0), "judge broke"),
        (lambda: 1 / 0, "judge broke"),
        (lambda: os._exit(0), "judge broke"),
    ],
)
def test_only_a_kernels_own_failure_counts_as_caught(check, expected):
    assert outcome([check], ("", ""), seconds=1 if expected == "timed out" else 60) == expected
