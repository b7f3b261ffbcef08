"""What keeps many workers on one card from waiting for each other, or from compiling the same thing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import filelock
import pytest
import torch
from jax import lax

import compare
from compare.budget.bridge import in_fp64_on
from compare.budget.traced import steps
from compare.checks.function.trial import FunctionTrial
from compare.harness import conditions
from compare.harness.patches.compiling import OneAtATime
from compare.row import Kind
from compare.workers import memory, worker


def test_a_kernel_that_many_need_at_once_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compiles(_):
        cache = OneAtATime("key")
        if cache.get_group("kernel.json"):
            return False
        parts = {name: cache.put("{}", name) for name in ("kernel.cubin", "kernel.json")}
        time.sleep(0.1)
        cache.put_group("kernel.json", parts)
        return True

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(compiles, range(4))) == 1


@pytest.mark.parametrize(("name", "builds"), [("launcher.so", 1), ("kernel.cubin", 1), ("kernel.autotune.json", 4)])
def test_so_is_a_binary_on_its_own_but_ranks_may_have_to_tune_together(name, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    caches, together = [OneAtATime("key") for _ in range(4)], threading.Barrier(builds, timeout=30)

    def build(cache):
        if cache.get_file(name):
            return False
        together.wait()
        time.sleep(0.1)
        return bool(cache.put(b"", name))

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(build, caches)) == builds
    filelock.FileLock(caches[0].lock_path).acquire(timeout=0)  # It raises if one of them has kept the lock.


@pytest.mark.parametrize("look", ["get_file", "get_group"])
def test_nobody_waits_for_a_compilation_that_has_failed(look, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kept_by_the_traceback = OneAtATime("key")
    other = filelock.FileLock(kept_by_the_traceback.lock_path, timeout=0)
    with conditions.observed(True), ThreadPoolExecutor(1) as backward:
        assert backward.submit(getattr(kept_by_the_traceback, look), "launcher.so").result() is None
        with pytest.raises(filelock.Timeout):
            other.acquire()
    with other:
        assert other.is_locked


def test_a_kernel_that_has_no_override_is_compiled_as_usual(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_DIR", str(tmp_path))
    assert OneAtATime("key", override=True).get_file("kernel.cubin") is None


@pytest.mark.parametrize(("stack", "goes_on"), [(1024, True), (2048, True), (8000, False)])
def test_a_worker_with_a_large_stack_is_replaced_and_no_stack_is_shrunk(stack, goes_on, monkeypatch):
    driver = mock.Mock(**{"cuCtxGetLimit.return_value": (0, stack)})
    monkeypatch.setattr(memory, "_driver_and_pool", lambda: (driver, None))
    monkeypatch.setattr(worker, "is_usable", lambda device: True)
    monkeypatch.setattr(worker, "_is_worn_out", lambda: False)
    assert worker._can_go_on("cuda", []) is goes_on
    driver.cuCtxSetLimit.assert_not_called()


def test_a_traced_reference_takes_the_hosts_branch_when_it_runs_there(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    with in_fp64_on("cpu"):
        assert steps.platform() == "cpu"
    assert steps.platform() == "cuda"


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "where"), [(8, "cpu"), (1024, "cuda")])
def test_the_verdict_is_the_same_wherever_the_reference_runs(rows, where):
    case = compare.Case("case", lambda draw: {"x": draw.normal(rows, 64)})
    op = compare.Op("tanh", torch.tanh, lambda x: lax.tanh(x), [case], differentiable=("x",))
    assert FunctionTrial(op, case, "cuda", 0).oracle.truths["dx"].device.type == where
    assert not compare.verify(op).failures
    assert "1.01 times" in compare.verify(op, lambda x: 1.01 * x.tanh()).failures[0].explanation


def test_a_later_call_that_breaks_the_gpu_fails_the_kernel_although_its_check_passes_over_it(monkeypatch):
    calls = []

    def breaks_when_it_is_observed(x):
        if calls:
            monkeypatch.setattr(conditions, "is_usable", lambda device: False)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        calls.append(x)
        return 1.1 * x.tanh()

    case = compare.Case("case", lambda draw: {"x": draw.normal(8, 64)}, torch.bfloat16, checks=())
    report = compare.verify(compare.Op("tanh", breaks_when_it_is_observed, lambda x: lax.tanh(x), [case]))
    assert [row.kind for row in report.failures] == [Kind.OVER_BUDGET, Kind.RAISED]
    assert "illegal memory access" in report.failures[-1].reason
