"""Which task starts next, and on which worker."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from .task import Task

# While a team of ranks starts CUDA, every process on the card waits. So a family begins with one team, and gets
# one more for each such span that it has been at work.
_SECONDS_PER_TEAM = 15
_SLOW = 2  # A task of that effort or more, if it started last, would keep the whole run waiting.


@dataclass(eq=False)
class Seat:
    """What the choice needs to know of a worker."""

    task: Task | None = None
    families: set[Hashable] = field(default_factory=set)  # of the tasks that it has had
    team: Hashable = None  # the family whose ranks it keeps

    def take(self, task: Task) -> None:
        self.task, self.team = task, task.family if task.has_team else None
        self.families.add(task.family)


def in_order(tasks: Sequence[Task]) -> list[Task]:
    """Large cases first, then slow ones, so that quick ones fill the end. Among equals, the ops take turns."""
    turns, keys = Counter[str](), {}
    for task in tasks:
        turns[task.op] += 1
        keys[task] = (-task.gpu_gib, -task.effort, turns[task.op])
    return sorted(tasks, key=keys.__getitem__)


class Turns:
    def __init__(self, room_gib: float) -> None:
        self._room = room_gib
        self._since: dict[Hashable, float] = {}  # when each family got its first team

    def next(self, seats: Sequence[Seat], waiting: Sequence[Task], now: float) -> tuple[Seat, Task] | None:
        """An idle seat and the task that it must take, if one can start. Those `waiting` are `in_order`."""
        busy, idle = [seat.task for seat in seats if seat.task], [seat for seat in seats if not seat.task]
        left, taken = self._room - sum(task.gpu_gib for task in busy), {task.family for task in busy}
        teams = Counter(seat.team for seat in seats)

        def may_start(task: Task) -> bool:
            age = now - self._since.get(task.family, now)
            return not task.has_team or teams[task.family] <= age / _SECONDS_PER_TEAM

        def rank(seat: Seat, task: Task) -> tuple[bool, bool, int, int]:
            """A task that needs most of the card would wait until the end, and a team's tasks run one by one.

            Of the others, a family stays with its worker while the rest have tasks to take that are about as slow.
            """
            kin = -1 if task.family in seat.families else task.family in taken
            return task.gpu_gib <= self._room / 2, not task.has_team, -min(task.effort, _SLOW), kin

        fitting = [task for task in waiting if not task.gpu_gib or task.gpu_gib <= left]
        pairs = ((seat, task) for seat in idle if seat.team for task in fitting if task.family == seat.team)
        if pair := next(pairs, None):
            seat, task = pair
        elif idle and (allowed := list(filter(may_start, fitting))):
            seat = min(idle, key=lambda seat: seat.team is not None)
            task = min(allowed, key=lambda task: rank(seat, task))
        else:
            return None
        self._since.setdefault(task.family, now)
        return seat, task
