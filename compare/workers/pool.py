"""Spreading cases over worker processes, within the GPU's memory and a time limit."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait

import torch

from ..errors import CannotJudge
from ..harness.device import worker_environment
from ..result import Row
from .worker import Task, serve

_GIB_PER_WORKER = 1.5  # two CUDA contexts and a small case
_START_SECONDS = 300


def _free_gib(device: str) -> float:
    return torch.cuda.mem_get_info()[0] / 2**30 if device == "cuda" else 0


def default_jobs(device: str) -> int:
    """Most of a cold run is compiling, which needs cores, not the GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, 14, int(_free_gib(device) / 5)) if device == "cuda" else min(cores, 8))


class _Worker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, device, worker_environment(device)))
        self.process.start()
        theirs.close()
        self.task: Task | None = None
        self.cases: set[tuple[str, str]] = set()  # for which it has compiled the reference
        self.rows: list[Row] = []
        self.deadline = 0.0

    def give(self, task: Task) -> None:
        self.task, self.rows, self.deadline = task, [], time.monotonic() + _START_SECONDS
        self.cases.add((task.op, task.case))
        self.connection.send(task)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def _lost(self, reason: str) -> str:
        assert self.task is not None
        self.rows.append(Row(self.task.op, self.task.case, "process", "", "fail", reason))
        return "spoiled"

    def poll(self, timeout: float) -> str | None:
        """Take in what has arrived. Returns "done" or "spoiled" when the task is over."""
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, CannotJudge):
                    raise message
                if isinstance(message, Row):
                    self.rows.append(message)
                elif message == "started":
                    self.deadline = time.monotonic() + timeout
                else:
                    return str(message)
        except (EOFError, ConnectionError):
            self.process.join(5)
            code = self.process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            return self._lost(f"the process {how} during this case")
        if time.monotonic() > self.deadline:
            return self._lost(f"no result within {timeout:g} s: the kernel hangs, or needs a longer --timeout")
        return None


def _next_task(fitting: Sequence[Task], worker: _Worker, busy: Sequence[Task]) -> Task:
    """The first, except that one case's seeds stay with one worker while the others have other cases to take."""
    taken = {(task.op, task.case) for task in busy}
    return min(fitting, key=lambda task: -1 if (task.op, task.case) in worker.cases else (task.op, task.case) in taken)


def run_tasks(
    tasks: Sequence[Task], device: str, jobs: int, timeout: float
) -> Generator[tuple[Task, list[Row]], None, None]:
    """Each task with its rows, as it ends."""
    jobs = min(jobs, len(tasks))
    room = _free_gib(device) - jobs * _GIB_PER_WORKER
    waiting = []
    # Large cases first. Then the ops take turns, so that no op's slow cases are all left for the end.
    turn = {task: sum(other.op == task.op for other in tasks[:i]) for i, task in enumerate(tasks)}
    for task in sorted(tasks, key=lambda task: (-task.gpu_gib, turn[task])):
        if device == "cuda" and task.gpu_gib > max(room, 0):
            reason = (
                f"it needs {task.gpu_gib:g} GiB of GPU memory, and {max(room, 0):.0f} are free beside {jobs} worker(s)"
            )
            yield task, [Row(task.op, task.case, "accuracy", "", "unsupported", reason)]
        else:
            waiting.append(task)
    workers: list[_Worker] = []
    try:
        while waiting or any(worker.task for worker in workers):
            while len(busy := [worker.task for worker in workers if worker.task]) < jobs:
                left = room - sum(task.gpu_gib for task in busy) if device == "cuda" else math.inf
                if not (fitting := [task for task in waiting if not task.gpu_gib or task.gpu_gib <= left]):
                    break
                if len(busy) == len(workers):
                    workers.append(_Worker(device))
                worker = next(worker for worker in workers if not worker.task)
                worker.give(task := _next_task(fitting, worker, busy))
                waiting.remove(task)
            wait([worker.connection for worker in workers if worker.task], timeout=0.5)
            for worker in list(workers):
                if worker.task and (ending := worker.poll(timeout)):
                    task, worker.task = worker.task, None
                    if ending == "spoiled":
                        worker.stop()
                        workers.remove(worker)
                    yield task, worker.rows
    finally:
        for worker in workers:
            worker.stop()
