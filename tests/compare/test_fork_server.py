"""Forked workers: how they end, and what a run does without the process that forks them."""

import contextlib
import mmap
import os
import signal
import time

import psutil
import pytest

from compare.commands.request import RunRequest
from compare.commands.tasks import CaseTask
from compare.harness.fork_server import Child, ForkServer
from compare.row import Kind, Row
from compare.workers.pool import Pool
from compare.workers.worker import serve


def obeys(connection):
    connection.send((os.getcwd(), os.environ.get("ORDER"), os.getppid()))
    if (code := connection.recv()) < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)


@pytest.fixture
def fork_server():
    with contextlib.closing(ForkServer.importing([], {})) as made:
        yield made


def test_a_child_starts_where_its_caller_is_now_and_tells_how_it_ended(fork_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in (7, -signal.SIGTERM):
        monkeypatch.setenv("ORDER", str(code))
        child = Child(fork_server, obeys)
        assert child.connection.recv()[:2] == (str(tmp_path), str(code))
        assert child.is_alive()
        child.connection.send(code)
        assert (child.last_code(), child.is_alive()) == (code, False)


def test_cases_that_can_get_no_worker_are_the_judges_trouble(fork_server):
    child = Child(fork_server, obeys)
    psutil.Process(child.connection.recv()[2]).kill()
    with Pool([CaseTask(RunRequest(""), "op", name, ()) for name in "ab"], fork_server, "cpu", 2, 1) as pool:
        assert [row.kind for ended in pool.step() for row in ended.rows] == [Kind.JUDGE_BROKE] * 2
        assert not pool.pending
    assert child.close() == -signal.SIGKILL


MAPPED = []


class Mapping(CaseTask):
    def load(self):
        return int(self.case)

    def rows(self, count):
        MAPPED.extend(mmap.mmap(-1, 1) for _ in range(count))
        yield Row(self.op, self.case, "process", "", "info", value=os.getpid())


def test_a_worker_makes_way_before_it_runs_out_of_memory_mappings(fork_server):
    """A search of some hundred cases got there, and then crashed in XLA's compiler."""
    tasks, rows = [Mapping(RunRequest(""), "op", str(n), ()) for n in (1, 33_000, 33_001)], []
    with Pool(tasks, fork_server, "cpu", 1, 60) as pool:
        while pool.pending:
            rows += [row for ended in pool.step() for row in ended.rows]
    assert [row.status for row in rows] == ["info"] * 3
    assert rows[0].value == rows[1].value != rows[2].value


def test_a_worker_whose_ranks_are_in_the_way_has_ended_before_a_large_case_starts(fork_server, monkeypatch):
    def pids(pool):
        found = {}
        while pool.pending:
            found |= {ended.task.op: ended.rows[0].value for ended in pool.step()}
        return found

    def task(name, gib, team=()):
        return Mapping(RunRequest(""), name, "0", (), gpu_gib=gib, team=team)

    monkeypatch.setattr("compare.workers.pool._free_gib", lambda device: 12)
    with Pool([task("sharded", 4, (4,)), task("small", 0)], fork_server, "cpu", 2, 60) as pool:
        before = pids(pool)
        pool.replace([task("medium", 6)])
        assert (pids(pool), psutil.pid_exists(before["sharded"])) == ({"medium": before["small"]}, True)
        pool.replace([task("large", 10)])
        assert (pids(pool), psutil.pid_exists(before["sharded"])) == ({"large": before["small"]}, False)


@pytest.mark.parametrize("busy", [False, True])
def test_a_worker_whose_judge_has_gone_ends_without_a_word(busy, capfd):
    with contextlib.closing(ForkServer.importing([], {})) as own:
        child = Child(own, serve, "cpu", 0)
        if busy:
            child.connection.send(Mapping(RunRequest(""), "op", "0", ()))
        child.connection.close()
        deadline = time.monotonic() + 120
        while child.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (child.is_alive(), "Traceback" in capfd.readouterr().err) == (False, False)
