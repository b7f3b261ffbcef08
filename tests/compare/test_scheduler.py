"""Which task starts next, and on which worker."""

import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from compare.commands.request import RunRequest
from compare.commands.run import RunTask, _effort
from compare.ops.selection import find_ops, select
from compare.workers.scheduler import Scheduler, WorkerSlot, in_order


def task(name, gib=0, mesh=(), effort=0):
    return RunTask(RunRequest(""), "op", name, (), gpu_gib=gib, team=mesh, effort=effort)


def fill(scheduler, slots, waiting, now=0):
    while pair := scheduler.next(slots, waiting, now):
        pair[0].take(pair[1])
        waiting.remove(pair[1])
    return [slot.task and slot.task.case for slot in slots]


def test_a_case_in_another_dtype_waits_for_the_worker_that_has_its_shapes():
    names = ["long-bf16", "long-fp32", "short-bf16", "wide-bf16", "long-fp16-ranks2"]
    waiting, scheduler, slots = [task(name) for name in names], Scheduler(0), [WorkerSlot(), WorkerSlot()]
    started = []
    for ended in (0, 1, 0, 0):
        slots[ended].task = None
        started.append(fill(scheduler, slots, waiting))
    assert started == [[names[0], names[2]], [names[0], names[3]], [names[1], names[3]], [names[4], names[3]]]


def test_a_slow_case_does_not_wait_for_that_worker_behind_quick_ones():
    efforts = {"long-bf16": 4, "long-fp32": 3, "wide-bf16": 2, "short-bf16": 1}
    waiting, slots = in_order([task(name, effort=x) for name, x in efforts.items()]), [WorkerSlot() for _ in range(3)]
    assert fill(Scheduler(0), slots, waiting) == ["long-bf16", "wide-bf16", "long-fp32"]


def test_a_mesh_keeps_its_ranks_and_gets_more_only_if_its_cases_are_slow():
    waiting = [task("plain"), *(task(f"sharded{i}", 2, (2,)) for i in range(5))]
    scheduler, slots = Scheduler(50), [WorkerSlot() for _ in range(3)]
    assert fill(scheduler, slots, waiting) == ["sharded0", "plain", None]
    slots.reverse()
    slots[1].task = slots[2].task = None
    assert fill(scheduler, slots, waiting, now=5) == [None, None, "sharded1"]
    assert fill(scheduler, slots, waiting, now=20) == [None, "sharded2", "sharded1"]  # That slot has a process.


def test_the_teams_of_several_meshes_do_not_wait_for_the_same_kernels():
    waiting = in_order([task(f"{name}-bf16-ranks{n}", n, (n,)) for name in "abc" for n in (2, 3)])
    scheduler, slots = Scheduler(50), [WorkerSlot() for _ in range(4)]
    assert fill(scheduler, slots, waiting) == ["a-bf16-ranks3", "b-bf16-ranks2", None, None]
    slots[1].task = None
    assert fill(scheduler, slots, waiting, now=5) == ["a-bf16-ranks3", "c-bf16-ranks2", None, None]
    assert fill(scheduler, slots, waiting, now=60) == ["a-bf16-ranks3", "c-bf16-ranks2", "b-bf16-ranks3", None]


def test_resting_ranks_count_against_the_room_until_they_have_made_way():
    scheduler, slots = Scheduler(10), [WorkerSlot(), WorkerSlot()]
    fill(scheduler, slots, [task("sharded", 3, (3,))])
    slots[0].task, waiting = None, [task("large", 8)]
    assert scheduler.in_the_way(slots, []) == []
    assert fill(scheduler, slots, waiting) == [None, None]
    assert scheduler.in_the_way(slots, waiting) == slots[:1]
    slots[0].clear()
    assert fill(scheduler, slots, waiting) == ["large", None]


def test_slow_neighbours_start_apart_and_quick_ones_keep_their_order():
    slow, quick = ([task(f"case{i}", effort=effort) for i in range(100)] for effort in (3, 1))
    order = in_order(quick + slow)
    assert (set(order[:100]), order[100:]) == (set(slow), quick)
    assert len(set(order[:16]) & set(slow[:16])) < 6


def test_no_case_of_real_size_is_left_among_the_quick_ones():
    cases = select([op.on_ranks(None) for op in find_ops((), None).values()], "full", None)
    tasks = {task(f"{op.name} {case.name}", effort=_effort(op, case)): case for op, case in cases}
    quick_first = [x for x, case in tasks.items() if not case.gpu_gib and x.effort < 2]
    large = [x for x, case in tasks.items() if case.gpu_gib]
    assert len(quick_first) > len(large) > 0
    assert set(fill(Scheduler(0), [WorkerSlot() for _ in large], quick_first + large)) == {x.case for x in large}


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([(), (2,), (2, 2)])), max_size=12), st.randoms())
def test_every_task_gets_one_turn_within_the_room(needs, random):
    tasks = [task(f"case{i}", gib + (math.prod(mesh) if mesh else 4), mesh) for i, (gib, mesh) in enumerate(needs)]
    waiting, scheduler, slots, ended = in_order(tasks), Scheduler(10), [WorkerSlot() for _ in range(3)], []
    for now in range(2 * len(tasks)):
        fill(scheduler, slots, waiting, now)
        busy = [slot for slot in slots if slot.task]
        resting = sum(math.prod(slot.team) for slot in slots if slot.team and not slot.task)
        assert sum(slot.task.gpu_gib for slot in busy) + resting <= 10
        for slot in scheduler.in_the_way(slots, waiting):
            slot.clear()
        if busy:
            ended.append((slot := random.choice(busy)).task)
            slot.task = None
    assert Counter(ended) == Counter(tasks)
