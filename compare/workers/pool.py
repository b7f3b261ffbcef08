"""Spreading tasks over worker processes, within the GPU's memory and a time limit."""

import contextlib
import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import NamedTuple

import torch

from ..harness import processes
from ..harness.fork_server import Child, ForkServer, ForkServerGone
from ..row import Kind, Row, Status, trouble_row
from .scheduler import Scheduler, WorkerSlot, in_order
from .task import Task
from .worker import WorkerEvent, serve

_GIB_PER_WORKER = 0.9  # a CUDA context and a small case
_GIB_PER_JOB = 4.4  # what a worker needs on average, which sets their default number
_LEFT_FREE = 0.1  # of the card's memory
_START_SECONDS = 300
_JUDGE_SECONDS = 90  # at least: a short --timeout is meant for the kernel, and JAX is slow to compile
_POLL_SECONDS = 0.1


class Finished(NamedTuple):
    task: Task
    rows: list[Row]
    seconds: float


def _free_gib(device: str) -> float:
    """The GPU memory that the workers may take."""
    if device != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info()
    return (free - _LEFT_FREE * total) / 2**30


def default_jobs(device: str) -> int:
    """Most of a cold run is compiling, which needs cores, not the GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if device != "cuda":
        return min(cores, 8)
    return max(1, min(cores, 16, int(_free_gib(device) / _GIB_PER_JOB)))


class _Worker:
    """The judge's end of one worker. It collects the rows of the present task, and keeps that task's time."""

    def __init__(self, fork_server: ForkServer, device: str, room_gib: float) -> None:
        self.process = Child(fork_server, serve, device, room_gib)
        self.connection = self.process.connection
        self.rows: list[Row] = []
        self.started = self._since = 0.0
        self._where, self._loading = WorkerEvent.IN_JUDGE, False
        self._spent: dict[WorkerEvent, float] = defaultdict(float)  # the seconds of this task, by where they went

    def give(self, task: Task) -> None:
        self.rows, self.started = [], time.monotonic()
        self._loading, self._since, self._spent = True, self.started, defaultdict(float)
        with contextlib.suppress(ConnectionError):  # `poll` finds out how it ended.
            self.connection.send(task)

    def _lost(self, task: Task, kind: Kind, reason: str) -> WorkerEvent:
        """Add the row of a task whose worker is lost. The kernel is at fault only if it was running."""
        if kind is not Kind.OUT_OF_ROOM and self._where is not WorkerEvent.IN_KERNEL:
            kind, reason = Kind.JUDGE_BROKE, f"{reason}, outside the kernel"
        status: Status = "fail" if kind in (Kind.CRASHED, Kind.TIMED_OUT) else "inconclusive"
        self.rows.append(Row(task.op, task.case, "process", "", status, reason, kind=kind))
        return WorkerEvent.NEEDS_RESTART

    def _died(self, task: Task) -> WorkerEvent:
        code = self.process.last_code()
        if code == -signal.SIGKILL:
            return self._lost(task, Kind.OUT_OF_ROOM, f"the process {processes.how_it_ended(code)}")
        return self._lost(task, Kind.CRASHED, f"the process {processes.how_it_ended(code)} during this case")

    def _tick(self) -> None:
        now = time.monotonic()
        self._spent[self._where] += now - self._since
        self._since = now

    def _limit(self, timeout: float) -> float:
        """The seconds that a task may spend where this one is now."""
        if self._where is WorkerEvent.IN_KERNEL:
            return timeout
        if self._where is WorkerEvent.ON_RANKS:
            return math.inf
        return max(timeout, _START_SECONDS if self._loading else _JUDGE_SECONDS)

    def poll(self, task: Task, timeout: float) -> WorkerEvent | None:
        """Take in what has arrived. Returns DONE or NEEDS_RESTART when the task that it was given is over."""
        alive = self.process.is_alive()  # A kernel's child can hold the pipe open after the worker has died.
        try:
            while self.connection.poll():
                match self.connection.recv():
                    case Exception() as error:
                        raise error
                    case Row() as row:
                        self.rows.append(row)
                    case WorkerEvent.STARTED:
                        self.started = self._since = time.monotonic()
                        self._loading, self._spent = False, defaultdict(float)
                    case WorkerEvent.IN_KERNEL | WorkerEvent.IN_JUDGE | WorkerEvent.ON_RANKS as where:
                        self._tick()
                        self._where = where
                    case ending:
                        return ending
        except (EOFError, ConnectionError):
            alive = False
        if not alive:
            return self._died(task)
        self._tick()
        if self._spent[self._where] > (limit := self._limit(timeout)):
            return self._lost(
                task, Kind.TIMED_OUT, f"no result within {limit:g} s: it hangs, or needs a longer --timeout"
            )
        return None


class Pool:
    """Workers for a list of tasks. Use it as a context manager, and call `step` for as long as it is `pending`."""

    def __init__(self, tasks: Sequence[Task], fork_server: ForkServer, device: str, jobs: int, timeout: float) -> None:
        self.jobs, self._fork_server = min(jobs, len(tasks)), fork_server
        self._waiting, self._device, self._timeout = in_order(tasks), device, timeout
        self._room = max(0, _free_gib(device) - self.jobs * _GIB_PER_WORKER)
        self._scheduler, self._slots = Scheduler(self._room), [WorkerSlot() for _ in range(self.jobs)]
        self._workers: dict[WorkerSlot, _Worker] = {}  # A slot gets its process with its first task.

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.process.kill()
        for worker in self._workers.values():
            worker.process.close()

    @property
    def running(self) -> list[Task]:
        return [slot.task for slot in self._slots if slot.task]

    @property
    def pending(self) -> bool:
        return bool(self._waiting or self.running)

    def replace(self, tasks: Sequence[Task]) -> int:
        """Run these in place of those that are waiting. Returns how many are now waiting or running."""
        self._waiting = [task for task in tasks if task not in self.running]
        return len(self._waiting) + len(self.running)

    def step(self) -> Iterator[Finished]:
        """Start what fits, wait a moment, and yield what has ended."""
        while self._waiting and (task := self._waiting[0]).gpu_gib > self._room:
            free = f"{self._room:.0f} are free beside {self.jobs} worker(s)"
            reason = f"it needs {task.gpu_gib:g} GiB of GPU memory, and {free}"
            row = Row(task.op, task.case, "accuracy", "", "unsupported", reason, kind=Kind.UNAVAILABLE)
            yield Finished(self._waiting.pop(0), [row], 0)
        try:
            if self._fork_server.is_ready(_POLL_SECONDS):
                self._start_what_fits()
        except ForkServerGone as error:
            while self._waiting:
                task = self._waiting.pop(0)
                yield Finished(task, [trouble_row(task.op, task.case, "process", error)], 0)
        wait([worker.connection for slot, worker in self._workers.items() if slot.task], _POLL_SECONDS)
        for slot, worker in list(self._workers.items()):
            if slot.task and (ending := worker.poll(slot.task, self._timeout)):
                task, slot.task = slot.task, None
                if ending is WorkerEvent.NEEDS_RESTART:
                    self._retire(slot)
                yield Finished(task, worker.rows, time.monotonic() - worker.started)

    def _start_what_fits(self) -> None:
        while pair := self._scheduler.next(self._slots, self._waiting, time.monotonic()):
            slot, task = pair
            if slot not in self._workers:
                self._workers[slot] = _Worker(self._fork_server, self._device, self._room)
            slot.take(task)
            self._workers[slot].give(task)
            self._waiting.remove(task)
        for slot in self._scheduler.in_the_way(self._slots, self._waiting):
            self._retire(slot)

    def _retire(self, slot: WorkerSlot) -> None:
        self._workers.pop(slot).process.close()  # Its GPU memory must be back before another task counts on it.
        slot.clear()
