"""The one loop that runs a command's tasks, shows their progress, and stops on an interrupt."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ..budget import cache_files
from ..harness.fork_server import ForkServer
from ..report.progress import Progress
from ..result import Report
from ..row import Kind, Row
from .interrupts import INTERRUPTS
from .pool import Pool, default_jobs
from .task import Task
from .worker import fork_server_for

Phase = tuple[Sequence[Task], int | None]  # tasks, and how many workers they get; None leaves that to the machine
# Given a task that has ended, and its rows, it may return tasks to run in the place of those that are waiting.
Steer = Callable[[Task, list[Row]], Sequence[Task] | None]


def _disturbance(rows: Sequence[Row]) -> str | None:
    """The reason of any trouble that other cases may have caused, by taking the memory."""
    if any(row.status == "fail" for row in rows):  # A fault that shows only now and then must not get away.
        return None
    return next((row.reason for row in rows if row.kind is Kind.OUT_OF_ROOM), None)


def gather(
    report: Report,
    phases: Sequence[Phase],
    timeout: float,
    steer: Steer | None = None,
    fork_server: ForkServer | None = None,
    second_tries: bool = False,
) -> dict[Task, list[Row]]:
    """Run one phase after the other on the report's device. Returns the rows of the tasks that ended, in their order.

    The report gets those rows, the time that each case took, and whether the run was interrupted. A caller that
    has slow imports of its own may have started the `fork_server` before those. With `second_tries`, a task that the
    others may have disturbed runs once more at the end, alone.
    """
    device, tasks = report.run["device"], [task for phase, _ in phases for task in phase]
    done: dict[Task, list[Row]] = {}
    durations: dict[str, dict[str, float]] = report.run.setdefault("durations", {})
    left = len(tasks)

    def phases_to_run() -> Iterator[Phase]:
        nonlocal left
        yield from phases
        if not second_tries:
            return
        again = {task: reason for task, rows in done.items() if (reason := _disturbance(rows))}
        if again and len(tasks) > 1 and not INTERRUPTS.received:
            notes = [f"{task.label()} got a second try, alone. In the first, {why}" for task, why in again.items()]
            report.run["notes"] = [*report.run.get("notes", []), *notes]
            left = len(again)
            progress.expect(left)
            yield list(again), 1

    INTERRUPTS.defer()
    with contextlib.ExitStack() as stack, Progress(len(tasks)) as progress:
        cache_files.prune()  # An earlier run may have been killed before it could.
        stack.callback(cache_files.prune)
        fork_server = fork_server or stack.enter_context(contextlib.closing(fork_server_for(device)))
        for phase, jobs in phases_to_run():
            with Pool(phase, fork_server, device, jobs or default_jobs(device), timeout) as pool:
                progress.say(f"starting {pool.jobs} worker(s) on {report.run['device_name']}")
                while pool.pending and not INTERRUPTS.received:
                    for task, rows, seconds in pool.step():
                        done[task] = task.finish(rows)
                        left -= 1
                        if steer and (instead := steer(task, done[task])) is not None:
                            left = pool.replace(instead)
                            progress.expect(left + 1)
                        of_op = durations.setdefault(task.op, {})
                        of_op[task.case] = round(of_op.get(task.case, 0) + seconds, 2)
                        failed = any(row.status == "fail" for row in done[task])
                        progress.advance(f"{task.label()}: FAIL" if failed else task.label())
                    progress.waiting_for([task.label() for task in pool.running])
    ordered = {task: done[task] for task in (*tasks, *done) if task in done}
    report.rows, report.interrupted = [row for rows in ordered.values() for row in rows], left > 0
    return ordered
