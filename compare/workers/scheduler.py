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
class Seat:
    """What the choice needs to know of a worker."""

    task: Task | None = None
    families: set[Hashable] = field(default_factory=set)  # of the tasks that it has had
    team: Mesh = ()  # of the ranks that it keeps

    @property
    def gpu_gib(self) -> float:
        """Ranks keep their memory between tasks."""
        return self.task.gpu_gib if self.task else GIB_PER_RANK * math.prod(self.team) * bool(self.team)

    def take(self, task: Task) -> None:
        self.task, self.team = task, task.team
        self.families.add(task.family)

    def clear(self) -> None:
        """Its worker has ended."""
        self.task, self.families, self.team = None, set(), ()


def in_order(tasks: Sequence[Task]) -> list[Task]:
    """Large cases first, then slow ones, so that quick ones fill the end. Among quick ones, the ops take turns.

    Slow ones are scattered. Neighbours in a list of cases tend to need the same kernels, and if they started together,
    all but one would wait for the compiler.
    """
    turns, keys = Counter[str](), {}
    for task in tasks:
        turns[task.op] += 1
        place = zlib.crc32(task.label().encode()) if task.effort >= _SLOW else turns[task.op]
        keys[task] = (-task.gpu_gib, -task.effort, place)
    return sorted(tasks, key=keys.__getitem__)


class Turns:
    def __init__(self, room_gib: float) -> None:
        self._room = room_gib
        self._since: dict[Mesh, float] = {}  # when each mesh got its first team

    def next(self, seats: Sequence[Seat], waiting: Sequence[Task], now: float) -> tuple[Seat, Task] | None:
        """An idle seat and the task that it must take, if one can start. Those `waiting` are `in_order`."""
        idle, taken = [seat for seat in seats if not seat.task], {seat.task.family for seat in seats if seat.task}
        left, teams = self._room - sum(seat.gpu_gib for seat in seats), Counter(seat.team for seat in seats)

        def fitting(seat: Seat) -> list[Task]:
            most = max(0, left + seat.gpu_gib)
            return [task for task in waiting if task.gpu_gib <= most]

        def may_start(task: Task) -> bool:
            """A further team gains nothing if it only waits for what another is compiling."""
            if not task.team or not teams[task.team]:
                return True
            return task.family not in taken and teams[task.team] <= (now - self._since[task.team]) / _SECONDS_PER_TEAM

        def rank(seat: Seat, task: Task) -> tuple[bool, bool, int, int]:
            """A task that needs most of the card would wait until the end, and a team's tasks run one by one.

            Of the others, a family stays with its worker while the rest have tasks to take that are about as slow.
            """
            kin = -1 if task.family in seat.families else task.family in taken
            return task.gpu_gib <= self._room / 2, not task.team, -min(task.effort, _SLOW), kin

        for seat in idle:
            if seat.team and (own := [task for task in fitting(seat) if task.team == seat.team]):
                return seat, min(own, key=lambda task: task.family in taken)
        if not idle:
            return None
        seat = min(idle, key=lambda seat: (bool(seat.team), not seat.families))
        if task := min(filter(may_start, fitting(seat)), key=lambda task: rank(seat, task), default=None):
            self._since.setdefault(task.team, now)
            return seat, task
        return None

    @staticmethod
    def in_the_way(seats: Sequence[Seat], waiting: Sequence[Task]) -> list[Seat]:
        """When nothing more can start: the idle seats whose ranks hold memory that a task is waiting for."""
        return [seat for seat in seats if waiting and seat.team and not seat.task]
