"""Which task starts next, and on which worker."""

import math
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from .task import Mesh, Task

GIB_PER_RANK = 1  # a CUDA context and a small case
# While a team of ranks starts CUDA, every process on the card waits. So a mesh begins with one team, and gets
# one more for each such span that it has been at work.
_SECONDS_PER_TEAM = 15
_SLOW = 2  # A task of that effort or more, if it started last, would keep the whole run waiting.


@dataclass(eq=False)
class WorkerSlot:
    """What the scheduler knows of one worker."""

    task: Task | None = None
    families: set[Hashable] = field(default_factory=set)  # of the tasks that it has had
    team: Mesh = ()  # of the ranks that it keeps

    @property
    def gpu_gib(self) -> float:
        """The GPU memory that it holds. Ranks keep theirs between tasks."""
        if self.task:
            return self.task.gpu_gib
        return GIB_PER_RANK * math.prod(self.team) if self.team else 0

    def take(self, task: Task) -> None:
        self.task, self.team = task, task.team
        self.families.add(task.family)

    def clear(self) -> None:
        """Forget all about its worker, which has ended."""
        self.task, self.families, self.team = None, set(), ()


def in_order(tasks: Sequence[Task]) -> list[Task]:
    """Sort large cases first, then slow ones, so that quick ones fill the end. Among quick ones, the ops take turns.

    Slow ones are scattered. Neighbours in a list of cases tend to need the same kernels, and if they started together,
    all but one would wait for the compiler.
    """
    turns, keys = Counter[str](), {}
    for task in tasks:
        turns[task.op] += 1
        place = zlib.crc32(task.label().encode()) if task.effort >= _SLOW else turns[task.op]
        keys[task] = (-task.gpu_gib, -task.effort, place)
    return sorted(tasks, key=keys.__getitem__)


class Scheduler:
    """It keeps the tasks within `room_gib` of GPU memory, and each on the worker that has least to compile."""

    def __init__(self, room_gib: float) -> None:
        self._room = room_gib
        self._since: dict[Mesh, float] = {}  # when each mesh got its first team

    def next(self, slots: Sequence[WorkerSlot], waiting: Sequence[Task], now: float) -> tuple[WorkerSlot, Task] | None:
        """An idle slot and the task that it must take, if one can start. Those `waiting` are `in_order`."""
        idle = [slot for slot in slots if not slot.task]
        running = {slot.task.family for slot in slots if slot.task}
        free_gib = self._room - sum(slot.gpu_gib for slot in slots)
        teams = Counter(slot.team for slot in slots)

        def fitting(slot: WorkerSlot) -> list[Task]:
            most = max(0, free_gib + slot.gpu_gib)
            return [task for task in waiting if task.gpu_gib <= most]

        def may_start(task: Task) -> bool:
            """A further team gains nothing if it only waits for what another is compiling."""
            if not task.team or not teams[task.team]:
                return True
            return task.family not in running and teams[task.team] <= (now - self._since[task.team]) / _SECONDS_PER_TEAM

        def priority(slot: WorkerSlot, task: Task) -> tuple[bool, bool, int, int]:
            """The least comes first. A task that needs most of the card would otherwise wait until the end, and a
            team's tasks run one by one, so those two kinds lead.

            Of the others, a family stays with its worker while the rest have tasks to take that are about as slow.
            """
            if task.family in slot.families:
                distance = 0
            else:
                distance = 2 if task.family in running else 1
            return task.gpu_gib <= self._room / 2, not task.team, -min(task.effort, _SLOW), distance

        for slot in idle:
            if slot.team and (own := [task for task in fitting(slot) if task.team == slot.team]):
                return slot, min(own, key=lambda task: task.family in running)
        if not idle:
            return None
        slot = min(idle, key=lambda slot: (bool(slot.team), not slot.families))
        if task := min(filter(may_start, fitting(slot)), key=lambda task: priority(slot, task), default=None):
            self._since.setdefault(task.team, now)
            return slot, task
        return None

    @staticmethod
    def in_the_way(slots: Sequence[WorkerSlot], waiting: Sequence[Task]) -> list[WorkerSlot]:
        """The idle slots whose ranks hold memory that a task is waiting for. Ask when nothing more can start."""
        return [slot for slot in slots if waiting and slot.team and not slot.task]
