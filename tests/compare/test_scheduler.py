"""Which task starts next, and on which worker."""

import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from compare.commands.request import RunRequest
from compare.commands.run import RunTask, _effort
from compare.ops.selection import find_ops, select
from compare.workers.turns import Seat, Turns, in_order


def task(name, gib=0, mesh=(), effort=0):
    return RunTask(RunRequest(""), "op", name, (), gpu_gib=gib, team=mesh, effort=effort)


def fill(turns, seats, waiting, now=0):
    while pair := turns.next(seats, waiting, now):
        pair[0].take(pair[1])
        waiting.remove(pair[1])
    return [seat.task and seat.task.case for seat in seats]


def test_a_case_in_another_dtype_waits_for_the_worker_that_has_its_shapes():
    names = ["long-bf16", "long-fp32", "short-bf16", "wide-bf16", "long-fp16-ranks2"]
    waiting, turns, seats = [task(name) for name in names], Turns(0), [Seat(), Seat()]
    started = []
    for ended in (0, 1, 0, 0):
        seats[ended].task = None
        started.append(fill(turns, seats, waiting))
    assert started == [[names[0], names[2]], [names[0], names[3]], [names[1], names[3]], [names[4], names[3]]]


def test_a_slow_case_does_not_wait_for_that_worker_behind_quick_ones():
    efforts = {"long-bf16": 4, "long-fp32": 3, "wide-bf16": 2, "short-bf16": 1}
    waiting, seats = in_order([task(name, effort=x) for name, x in efforts.items()]), [Seat() for _ in range(3)]
    assert fill(Turns(0), seats, waiting) == ["long-bf16", "wide-bf16", "long-fp32"]


def test_a_mesh_keeps_its_ranks_and_gets_more_only_if_its_cases_are_slow():
    waiting = [task("plain"), *(task(f"sharded{i}", 2, (2,)) for i in range(5))]
    turns, seats = Turns(50), [Seat() for _ in range(3)]
    assert fill(turns, seats, waiting) == ["sharded0", "plain", None]
    seats.reverse()
    seats[1].task = seats[2].task = None
    assert fill(turns, seats, waiting, now=5) == [None, None, "sharded1"]
    assert fill(turns, seats, waiting, now=20) == [None, "sharded2", "sharded1"]  # That seat has a process.


def test_the_teams_of_several_meshes_do_not_wait_for_the_same_kernels():
    waiting = in_order([task(f"{name}-bf16-ranks{n}", n, (n,)) for name in "abc" for n in (2, 3)])
    turns, seats = Turns(50), [Seat() for _ in range(4)]
    assert fill(turns, seats, waiting) == ["a-bf16-ranks3", "b-bf16-ranks2", None, None]
    seats[1].task = None
    assert fill(turns, seats, waiting, now=5) == ["a-bf16-ranks3", "c-bf16-ranks2", None, None]
    assert fill(turns, seats, waiting, now=60) == ["a-bf16-ranks3", "c-bf16-ranks2", "b-bf16-ranks3", None]


def test_resting_ranks_count_against_the_room_until_they_have_made_way():
    turns, seats = Turns(10), [Seat(), Seat()]
    fill(turns, seats, [task("sharded", 3, (3,))])
    seats[0].task, waiting = None, [task("large", 8)]
    assert turns.in_the_way(seats, []) == []
    assert fill(turns, seats, waiting) == [None, None]
    assert turns.in_the_way(seats, waiting) == seats[:1]
    seats[0].clear()
    assert fill(turns, seats, waiting) == ["large", None]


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
    assert set(fill(Turns(0), [Seat() for _ in large], quick_first + large)) == {x.case for x in large}


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([(), (2,), (2, 2)])), max_size=12), st.randoms())
def test_every_task_gets_one_turn_within_the_room(needs, random):
    tasks = [task(f"case{i}", gib + (math.prod(mesh) if mesh else 4), mesh) for i, (gib, mesh) in enumerate(needs)]
    waiting, turns, seats, ended = in_order(tasks), Turns(10), [Seat() for _ in range(3)], []
    for now in range(2 * len(tasks)):
        fill(turns, seats, waiting, now)
        busy = [seat for seat in seats if seat.task]
        resting = sum(math.prod(seat.team) for seat in seats if seat.team and not seat.task)
        assert sum(seat.task.gpu_gib for seat in busy) + resting <= 10
        for seat in turns.in_the_way(seats, waiting):
            seat.clear()
        if busy:
            ended.append((seat := random.choice(busy)).task)
            seat.task = None
    assert Counter(ended) == Counter(tasks)
