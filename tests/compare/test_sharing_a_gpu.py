"""What keeps many workers on one card from waiting for each other, or from compiling the same thing."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from jax import lax

import compare
from compare.budget.bridge import in_fp64_on
from compare.budget.traced import steps
from compare.checks.function.trial import FunctionTrial
from compare.commands.tasks import CaseTask
from compare.harness.patches.compiling import OneAtATime
from compare.workers import pool


def test_a_kernel_that_many_need_at_once_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compiles(_):
        cache = OneAtATime("key")
        if cache.get_group("kernel.json"):
            return False
        time.sleep(0.1)
        cache.put_group("kernel.json", {"kernel.json": cache.put("{}", "kernel.json")})
        return True

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(compiles, range(4))) == 1


def test_a_case_in_another_dtype_waits_for_the_worker_that_has_its_shapes(monkeypatch):
    class Worker(pool._Worker):
        def __init__(self, *args):
            self.task, self.families, self.connection = None, set(), SimpleNamespace(send=lambda task: None)

    monkeypatch.setattr(pool, "_Worker", Worker)
    names = ["long-bf16", "long-fp32", "short-bf16", "wide-bf16", "long-fp16-ranks2"]
    workers = pool.Pool([CaseTask("", None, "op", x, 0, "cpu", 0, ()) for x in names], None, "cpu", 2, 1)
    started = []
    for ended in (None, 1, 0, 0):
        if ended is not None:
            workers._workers[ended].task = None
        workers._start_what_fits()
        started.append([task.case for task in workers.running])
    assert started == [[names[0], names[2]], [names[0], names[3]], [names[1], names[3]], [names[4], names[3]]]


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
