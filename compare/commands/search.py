"""One `kerntwin search`: judge fresh cases from an op's space, and shrink the first that fails.

Every case runs in a worker, so a crash or a hang can be shrunk like any other failure.
"""

import dataclasses
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..declare import BaseOp, Op, OptimizerOp, Space
from ..declare.case import Choice
from ..declare.slots import gradient_label
from ..errors import BadInput
from ..files import check_writable
from ..harness.machine import describe_machine
from ..result import Report, held_to_own_backward
from ..row import Row
from ..workers.gather import gather
from ..workers.task import Task
from .request import RunRequest
from .tasks import CaseTask

_TILE = 64


@dataclass(frozen=True, kw_only=True)
class SearchTask(CaseTask):
    is_last: bool = False  # Only the smallest failure is explained, and saved.
    dump: Path | None = None

    def rows(self, op: BaseOp) -> Iterator[Row]:
        from ..checks.runner import judge_case  # This imports triton, which must wait for the device.

        if self.dump and isinstance(op, Op):
            self._save(op, self.dump)
        yield from judge_case(op, self.case_of(op), self.request.device, self.request.seed, explains=self.is_last)

    def _save(self, op: Op, path: Path) -> None:
        from ..checks.function.trial import FunctionTrial
        from ..dumps.writing import save_dump

        trial = FunctionTrial(op, self.case_of(op), self.request.device, self.request.seed)
        cotangents = {gradient_label(name): x for name, x in trial.oracle.cotangents.items()}
        save_dump(path, {"op": self.request.op, **trial.inputs, **cotangents})


class _Search:
    """It decides, whenever a case ends, which are to run next."""

    def __init__(self, space: Space, template: SearchTask, dump: Path | None) -> None:
        self._space, self._template, self._dump = space, template, dump
        self._choices: dict[str, Choice] = {}
        self._wanted: set[str] = set()
        self._ended: set[str] = set()
        self.first: str | None = None  # the names of the first case that failed, and of the smallest
        self.smallest: str | None = None

    def tasks(self, choices: Sequence[Choice]) -> list[SearchTask]:
        named = {self._space.case(choice).name: choice for choice in choices}
        self._choices |= named
        self._wanted = named.keys() - self._ended
        return [dataclasses.replace(self._template, case=name) for name in named if name in self._wanted]

    def __call__(self, task: Task, rows: list[Row]) -> Sequence[Task] | None:
        if task.case not in self._wanted:
            return None
        self._wanted.remove(task.case)
        self._ended.add(task.case)
        simpler = None
        if any(row.status == "fail" for row in rows):
            judged = next((row.choice for row in rows if row.refused), None)  # The kernel took another choice instead.
            choice = {n: self._space.value(n, x) for n, x in judged.items()} if judged else self._choices[task.case]
            self.first, self.smallest = self.first or task.case, self._space.case(choice).name
            simpler = self.tasks(list(self._space.simpler(choice)))
        if self.smallest and not self._wanted:
            return [dataclasses.replace(self._template, case=self.smallest, is_last=True, dump=self._dump)]
        return simpler


def search(request: RunRequest, *, cases: int, save: Path | None, jobs: int | None, timeout: float) -> Report:
    """Judge so many fresh cases. With `save`, the inputs of the smallest failure go into that file."""
    op = request.prepare()
    if not op.space:
        raise BadInput(f"op {op.name} has no Space to draw cases from: docs/cases.md shows how to declare one")
    if save and isinstance(op, OptimizerOp):
        raise BadInput("--save: an optimizer's case is a whole training, which no dump holds. Its name repeats it.")
    if save:
        check_writable(save)
    steer = _Search(op.space, SearchTask(request, op.name, "", ("run", *request.flags())), save)
    first = steer.tasks(fresh_choices(op.space, cases, request.seed))
    report = Report([op.name], run=request.as_run_info() | describe_machine(request.device))
    del report.run["suite"]  # No suite has these cases.
    done = gather(report, [(first, jobs)], timeout, steer)

    passed = [rows for task in first if (rows := done.get(task)) and all(row.status != "fail" for row in rows)]
    failed = {task.case: rows for task, rows in done.items() if any(row.status == "fail" for row in rows)}
    shown = failed.get(steer.smallest or "") or next(reversed(failed.values()), [])
    report.rows = held_to_own_backward([row for rows in (*passed, shown) for row in rows])
    notes = []
    if len(first) < cases:
        notes.append(f"The op's space has only {len(first)} cases within these limits.")
    if steer.first:
        notes.append(f"After {len(passed)} cases had not, {steer.first} failed. It was shrunk to {steer.smallest}.")
    if save and any(isinstance(task, SearchTask) and task.is_last for task in done) and save.exists():
        notes.append(f"Its inputs are saved in {save}.")
    report.run["notes"] = notes
    return report


def _with_sizes(space: Space, choice: Choice, sizes: Iterable[tuple[str, int]]) -> Choice:
    """The choice with each of these sizes that the space allows."""
    for name, n in sizes:
        if space.allows(choice | {name: n}):
            choice = choice | {name: n}
    return choice


def _in_whole_tiles(space: Space, choice: Choice, generator: random.Random) -> Choice:
    whole = {name: [n for n in space.dimensions[name] if n and n % _TILE == 0] for name in space.sizes}
    return _with_sizes(space, choice, [(name, generator.choice(found)) for name, found in whole.items() if found])


def _with_a_long_axis(space: Space, choice: Choice, generator: random.Random) -> Choice:
    """A size that can be long is the likelier to be picked. The others are usual, which leaves it room."""
    if not space.sizes:
        return choice
    most = {name: max(space.dimensions[name]) for name in space.sizes}
    (name,) = generator.choices(list(most), [1 + n for n in most.values()])
    length = generator.randint(max(most[name] // 2, min(space.dimensions[name])), most[name])
    usual = [(other, space.usual[other]) for other in space.sizes]
    return _with_sizes(space, choice, [*usual, (name, length)])


def fresh_choices(space: Space, count: int, seed: int) -> list[Choice]:
    """Random choices that take the regimes in turn. Each gets whole tiles, any sizes and a long axis in turn."""
    generator, found = random.Random(seed), dict[str, Choice]()
    regimes: list[Choice] = [{name: x} for name in space.regimes for x in space.dimensions[name]] or [{}]
    generator.shuffle(regimes)
    for index in range(20 * count):
        choice, (round_, turn) = space.drawn(generator), divmod(index, len(regimes))
        if resize := (_in_whole_tiles, None, _with_a_long_axis)[(round_ + turn) % 3]:
            choice = resize(space, choice, generator)
        sizes = {name: choice[name] for name in space.sizes}
        choice = space.completed(sizes | regimes[turn], choice) or choice
        found[space.case(choice).name] = choice
        if len(found) == count:
            break
    return list(found.values())
