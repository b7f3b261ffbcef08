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
from ..harness.nursery import Child, Nursery, NurseryGone
from ..row import Kind, Row, trouble_row
from .task import Task
from .turns import Seat, Turns, in_order
from .worker import Says, serve

_GIB_PER_WORKER = 0.9  # a CUDA context and a small case
_LEFT_FREE = 0.1  # of the card's memory
_START_SECONDS = 300
_JUDGE_SECONDS = 90  # at least: a short --timeout is meant for the kernel, and JAX is slow to compile
_POLL_SECONDS = 0.1


class Finished(NamedTuple):
    task: Task
    rows: list[Row]
    seconds: float


def _free_gib(device: str) -> float:
    """What the workers may take."""
    if device != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info()
    return (free - _LEFT_FREE * total) / 2**30


def default_jobs(device: str) -> int:
    """Most of a cold run is compiling, which needs cores, not the GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, 16, int(_free_gib(device) / 4.4)) if device == "cuda" else min(cores, 8))


class _Worker:
    def __init__(self, nursery: Nursery, device: str, room_gib: float) -> None:
        self.process = Child(nursery, serve, device, room_gib)
        self.connection = self.process.connection
        self.rows: list[Row] = []
        self.started = self._since = 0.0
        self._where, self._loading = Says.IN_JUDGE, False
        self._spent: dict[Says, float] = defaultdict(float)  # the seconds of this task, by where they went

    def give(self, task: Task) -> None:
        self.rows, self.started = [], time.monotonic()
        self._loading, self._since, self._spent = True, self.started, defaultdict(float)
        with contextlib.suppress(ConnectionError):  # `poll` finds out how it ended.
            self.connection.send(task)

    def _lost(self, task: Task, kind: Kind, reason: str) -> Says:
        """The kernel is at fault only if it was running."""
        if kind is not Kind.OUT_OF_ROOM and self._where is not Says.IN_KERNEL:
            kind, reason = Kind.JUDGE_BROKE, f"{reason}, outside the kernel"
        status = "fail" if kind in (Kind.CRASHED, Kind.TIMED_OUT) else "inconclusive"
        self.rows.append(Row(task.op, task.case, "process", "", status, reason, kind=kind))  # type: ignore[arg-type]
        return Says.SPOILED

    def _died(self, task: Task) -> Says:
        code = self.process.last_code()
        if code == -signal.SIGKILL:
            return self._lost(task, Kind.OUT_OF_ROOM, f"the process {processes.how_it_ended(code)}")
        return self._lost(task, Kind.CRASHED, f"the process {processes.how_it_ended(code)} during this case")

    def _tick(self) -> None:
        now = time.monotonic()
        self._spent[self._where] += now - self._since
        self._since = now

    def poll(self, task: Task, timeout: float) -> Says | None:
        """Take in what has arrived. Returns DONE or SPOILED when the task that it was given is over."""
        alive = self.process.is_alive()  # A kernel's child can hold the pipe open after the worker has died.
        try:
            while self.connection.poll():
                match self.connection.recv():
                    case Exception() as error:
                        raise error
                    case Row() as row:
                        self.rows.append(row)
                    case Says.STARTED:
                        self.started = self._since = time.monotonic()
                        self._loading, self._spent = False, defaultdict(float)
                    case Says.IN_KERNEL | Says.IN_JUDGE | Says.ON_RANKS as where:
                        self._tick()
                        self._where = where
                    case ending:
                        return ending
        except (EOFError, ConnectionError):
            alive = False
        if not alive:
            return self._died(task)
        self._tick()
        of_judge = max(timeout, _START_SECONDS if self._loading else _JUDGE_SECONDS)
        limit = {Says.IN_KERNEL: timeout, Says.IN_JUDGE: of_judge, Says.ON_RANKS: math.inf}[self._where]
        if self._spent[self._where] > limit:
            return self._lost(
                task, Kind.TIMED_OUT, f"no result within {limit:g} s: it hangs, or needs a longer --timeout"
            )
        return None


class Pool:
    """Use it as a context manager, and call `step` for as long as it is `pending`."""

    def __init__(self, tasks: Sequence[Task], nursery: Nursery, device: str, jobs: int, timeout: float) -> None:
        self.jobs, self._nursery = min(jobs, len(tasks)), nursery
        self._waiting, self._device, self._timeout = in_order(tasks), device, timeout
        self._room = max(0, _free_gib(device) - self.jobs * _GIB_PER_WORKER)
        self._turns, self._seats = Turns(self._room), [Seat() for _ in range(self.jobs)]
        self._workers: dict[Seat, _Worker] = {}  # A seat gets its process with its first task.

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.process.kill()
        for worker in self._workers.values():
            worker.process.close()

    @property
    def running(self) -> list[Task]:
        return [seat.task for seat in self._seats if seat.task]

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
            if self._nursery.is_ready(_POLL_SECONDS):
                self._start_what_fits()
        except NurseryGone as error:
            while self._waiting:
                task = self._waiting.pop(0)
                yield Finished(task, [trouble_row(task.op, task.case, "process", error)], 0)
        wait([worker.connection for seat, worker in self._workers.items() if seat.task], _POLL_SECONDS)
        for seat, worker in list(self._workers.items()):
            if seat.task and (ending := worker.poll(seat.task, self._timeout)):
                task, seat.task = seat.task, None
                if ending is Says.SPOILED:
                    self._retire(seat)
                yield Finished(task, worker.rows, time.monotonic() - worker.started)

    def _start_what_fits(self) -> None:
        while pair := self._turns.next(self._seats, self._waiting, time.monotonic()):
            seat, task = pair
            if seat not in self._workers:
                self._workers[seat] = _Worker(self._nursery, self._device, self._room)
            seat.take(task)
            self._workers[seat].give(task)
            self._waiting.remove(task)
        for seat in self._turns.in_the_way(self._seats, self._waiting):
            self._retire(seat)

    def _retire(self, seat: Seat) -> None:
        self._workers.pop(seat).process.close()  # Its GPU memory must be back before another task counts on it.
        seat.clear()
