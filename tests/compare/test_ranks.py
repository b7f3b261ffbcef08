import dataclasses
import functools
import itertools
import math
import os

import psutil
import pytest
import sharded_kernels as theirs
import torch
from click.testing import CliRunner
from helpers import ROOT, python
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Shard

import compare
from compare import Case, Op, Report, Sharding
from compare.checks.runner import judge_case
from compare.cli import main
from compare.declare.drawn import Drawn
from compare.harness.ranks.joining import backend_for
from compare.harness.ranks.pieces import Placed
from compare.harness.ranks.team import Launch, Team
from compare.ops import OPS

TESTS = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])


def failures(report):
    return {(row.check, row.tensor): row for row in report.failures}


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([None, 0, 1, "partial"])), min_size=1, max_size=2),
    st.integers(0, 7),
)
def test_pieces_join_to_the_whole_and_copies_are_equal(dimensions, rows):
    where, whole = Placed(*zip(*dimensions, strict=True)), torch.arange(1.0, 1 + rows * 5).view(rows, 5)
    pieces = [where.cut(whole, rank) for rank in range(math.prod(where.mesh))]
    assert torch.equal(where.join(pieces).float(), whole)
    assert all(torch.equal(pieces[a], pieces[b]) for ranks in where.copies() for a, b in itertools.pairwise(ranks))
    assert bool(where.copies()) == any(place is None and count > 1 for count, place in dimensions)


def waves_on_ranks(offset_until):
    return theirs.waves_op(offset_until).on_ranks(None)


def test_ranks_go_on_to_a_like_case_unless_theirs_has_failed(unexplained):
    def ranks_after(offset_until):
        op = (find := functools.partial(waves_on_ranks, offset_until))()
        rows = list(judge_case(op, op.cases[0], "cpu", 0, launch=Launch(find)))
        resting = Team._resting and [rank._process._process.pid for rank in Team._resting._ranks]
        return resting, any(row.status == "fail" for row in rows)

    first = ranks_after(4)
    assert ranks_after(4) == first and len(first[0]) == 4 and not first[1]
    assert ranks_after(1) == (None, True)
    assert not any(map(psutil.pid_exists, first[0]))


def test_a_missing_offset_names_the_first_rank_that_lacks_it(unexplained):
    found = failures(compare.verify(theirs.waves_op(offset_until=1)))
    assert set(found) == {("accuracy", "y"), ("gradients", "dx")}
    assert all(row.groups == {"rank": [2, 3]} and row.reason.startswith("first bad rank 2;") for row in found.values())


@pytest.mark.parametrize(
    ("fault", "ranks", "failed", "words"),
    [
        ("missing", 2, [("accuracy", "y"), ("replicas", "y")], "a reduction is missing"),
        ("doubled", 3, [("accuracy", "y")], "about 3 times the truth"),
        pytest.param("dx-missing", 2, [("gradients", "dx"), ("replicas", "dx")], "is missing", marks=pytest.mark.slow),
        ("dx-doubled", 2, [("gradients", "dx")], "about 2 times the truth"),
        ("drifts", 3, [("replicas", "y")], "first bad rank 1; the copies on ranks 0 and 1 differ"),
        ("raises", 2, [("accuracy", "")], "on rank 1, the kernel raised: ValueError: no such shard"),
    ],
)
def test_a_wrong_reduction_fails_and_is_explained(fault, ranks, failed, words):
    found = failures(compare.verify(theirs.mlp_op(fault), ranks=ranks))
    assert list(found) == failed
    assert words in f"{found[failed[0]].reason} {found[failed[0]].explanation}"


@pytest.mark.parametrize(("where", "ranks"), [("forward", [1]), ("backward", [1]), ("nowhere", [0, 1])])
def test_a_rank_that_raises_gives_its_row_wherever_its_peers_wait(where, ranks):
    """A peer that is left to sleep for ten minutes then ends its process, which would make the row a crash."""
    (row,) = compare.verify(theirs.waiting_op(where), ranks=2).failures
    assert (row.kind, row.groups) == ("raised", {"rank": ranks})


def test_an_honest_reduction_in_bf16_passes():
    report = compare.assert_matches(theirs.mlp_op("right", dtype=torch.bfloat16), ranks=4, strict=True)
    assert [row.tensor for row in report.rows if row.check == "replicas"] == ["y", "dx"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("pass", "ring")),
        pytest.param({"precision": "fused"}, ("fail", "fused"), marks=pytest.mark.slow),
        pytest.param({"scale": 1.01}, ("fail", "ring"), marks=pytest.mark.slow),
    ],
)
def test_a_sum_that_is_rounded_on_8_ranks_has_a_level_of_its_own(options, expected, unexplained):
    row = compare.verify(theirs.row_parallel_op(**options), ranks=8).rows[0]
    assert (row.status, row.precision) == expected


def _check_fatal(folder, result, last):
    report = Report.load(folder / "out.json")
    assert [(row.kind, row.groups) for row in report.failures] == [
        ("crashed", {"rank": [last]}),
        ("timed_out", {"rank": [last]}),
    ], result.stdout + result.stderr
    assert "waited in all_reduce" in report.failures[1].reason and "in mlp" in report.failures[1].location
    assert report.failures[0].repeat.endswith(f"--ranks {last + 1} --seed 0 -k dies-ranks{last + 1}")
    assert {row.status for row in report.rows if row.case.startswith("right")} == {"pass", "info"}
    left = [psutil.Process(pid) for pid in map(int, (folder / "pids").read_text().split()) if psutil.pid_exists(pid)]
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


FATAL = ["-m", "compare", "run", "sharded_kernels:FATAL", "--timeout", 8, "--json", "out.json"]


@pytest.mark.slow
def test_a_rank_that_dies_or_hangs_is_one_row_and_leaves_no_process(tmp_path):
    result = python(*FATAL, "--ranks", 3, "--jobs", 1, cwd=tmp_path, PYTHONPATH=TESTS)
    assert result.returncode == 1
    _check_fatal(tmp_path, result, 2)


def torchrun(count, *args, cwd):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", count, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return python(*launcher, *args, cwd=cwd, PYTHONPATH=TESTS, GLOO_SOCKET_IFNAME="lo")


def test_under_torchrun_too_and_only_the_first_process_reports(tmp_path):
    result = torchrun(2, *FATAL, cwd=tmp_path)
    assert (result.returncode, result.stdout.count("FAIL mlp dies-ranks2")) == (1, 1), result.stderr
    _check_fatal(tmp_path, result, 1)


def test_the_example_trains_with_all_three(tmp_path):
    result = torchrun(2, ROOT / "examples/train_on_ranks.py", "--steps", 3, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert len(losses) == 3 and losses[2] < losses[1] < losses[0]


@pytest.mark.slow
def test_the_example_has_the_same_losses_on_any_count_of_ranks_and_after_resuming(tmp_path):
    def losses(ranks, *args):
        result = torchrun(ranks, ROOT / "examples/train_on_ranks.py", *args, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return [float(line.split()[-1]) for line in result.stdout.splitlines()]

    resumed = [x for ranks, steps in ((4, 2), (3, 4)) for x in losses(ranks, "--steps", steps, "--checkpoint", "saved")]
    assert resumed == pytest.approx(losses(1, "--steps", 4), rel=1e-3)


@pytest.mark.slow
def test_a_rank_that_skips_a_collective_is_named(tmp_path):
    (tmp_path / "mine.py").write_text("import sharded_kernels\nOP = sharded_kernels.mlp_op('leaves').forward_only()")
    result = python("-m", "compare", "run", "mine:OP", "--timeout", 5, cwd=tmp_path, PYTHONPATH=TESTS)
    assert "rank 1 returned while rank 0 waited in all_reduce" in result.stdout


@pytest.mark.parametrize(
    ("op", "ranks", "pattern"),
    [
        ("kda_chunk", 3, "cp-crossing-bend"),
        ("moe_lora", 4, "ep-tp-hostile"),
        pytest.param("psgd_quad", 2, "fsdp-whiten", marks=pytest.mark.slow),
    ],
)
def test_our_sharded_kernels_pass(op, ranks, pattern):
    assert compare.assert_matches(op, ranks=ranks, pattern=pattern, suite="full", strict=True).rows


@pytest.mark.slow
@pytest.mark.parametrize("op", ["kda_chunk", "moe_lora", "psgd_quad"])
def test_every_sharded_case_of_the_full_suite_passes(op):
    compare.assert_matches(op, suite="full", pattern="*-ranks[234]")


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["kda_chunk", "moe_lora", "psgd_quad"])
def test_one_rank_has_a_card_of_its_own_and_so_takes_nccl(op):
    report = compare.assert_matches(op, ranks=1)
    assert {row.reason.split(",")[0] for row in report.rows if row.check == "ranks"} == {"1 on nccl"}


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_the_packs_of_our_sharded_cases_fit_any_count_of_ranks(ranks):
    op = OPS["kda_chunk"].on_ranks(ranks)
    for case in (case for case in op.cases if not case.gpu_gib):
        inputs = Drawn(op, case, "cpu", 0).inputs
        assert inputs["cu_seqlens"].diff().min() >= 0 and inputs["cu_seqlens"][-1] == inputs["q"].shape[1]


def test_the_backend_is_nccl_only_with_a_card_for_each_rank():
    assert [backend_for(*x) for x in (("cuda", 8, 8), ("cuda", 1, 2), ("cpu", 8, 2))] == ["nccl", "gloo", "gloo"]


@pytest.mark.slow
def test_any_optimizer_is_judged_on_shards():
    def normalised(lr=1e-2):
        return lambda p: {}, lambda g, state, p: (-lr * g / ((g**2).sum() ** 0.5 + 1e-30), state)

    op = compare.optimizer_op("normalised", theirs.NormalisesItsShard, normalised)
    op = dataclasses.replace(op, cases=op.cases[:1])
    assert (compare.verify(op).ok, compare.verify(op, ranks=2).exit_status) == (True, 1)
    compare.assert_matches("adamw", torch.optim.AdamW, ranks=3, pattern=None)


def test_sharded_cases_are_in_the_full_suite_of_our_own_kernels_only():
    for name in ("kda_chunk", "moe_lora", "psgd_quad"):
        split = [case for case in OPS[name].on_ranks(None).cases if case.ranks]
        assert ({case.ranks for case in split}, any(case.quick for case in split)) == ({2, 3, 4}, False)
        other = dataclasses.replace(OPS[name], kernel=print)
        assert [{case.ranks for case in other.on_ranks(ranks).cases} for ranks in (None, 5)] == [{0}, {5}]


@pytest.mark.parametrize(
    ("sharding", "kernel", "message"),
    [
        ({"X": Shard(0)}, theirs.twice, "`sharding` has 'X'.* Did you mean 'x'"),
        ({"x": Shard(2)}, theirs.twice, "a Shard of one of its 2 axes"),
        ({"x": "tokens"}, theirs.twice, "got 'tokens'"),
        ({"y": Partial("max")}, theirs.twice, "expected y to be placed by"),
        ({"x": (Shard(0), None)}, theirs.twice, "for each dimension of the mesh"),
        ({"x": Shard(0), "dx": Shard(1)}, theirs.twice, "dx to be cut along the axes that x is"),
        (Sharding({}, mesh=lambda ranks: (3,)), theirs.twice, "a shape of 2 ranks, got"),
        ({}, lambda x: x, "cannot import the kernel"),
        ((), theirs.twice, "does not declare how its tensors are placed"),
    ],
)
def test_a_wrong_declaration_is_named_before_any_rank_starts(sharding, kernel, message):
    case = Case("case", lambda draw: {"x": draw.normal(4, 4)})
    with pytest.raises(ValueError, match=message):
        compare.verify(Op("op", kernel, lambda x: 2 * x, [case], differentiable="x", sharding=sharding), ranks=2)


def test_pins_that_leave_no_sharded_case_are_named():
    with pytest.raises(ValueError, match="leave out --where"):
        compare.verify("kda_chunk", ranks=2, where={"K": 16})


def test_too_many_ranks_are_refused_at_once():
    result = CliRunner().invoke(main, ["run", "--ranks", "65"])
    assert (result.exit_code, "at most 64" in result.output) == (2, True)
