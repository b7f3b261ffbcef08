"""What the benchmark reports, and when it refuses to. No test here depends on how long anything takes."""

import dataclasses
from pathlib import Path

import pytest
import torch
import triton
from helpers import one_case, python

import compare
from compare import Benchmark, Case, Op, Peer, Report, Row
from compare.checks.runner import exam_for
from compare.commands.bench import clock
from compare.commands.bench.jobs import matmul_dtype, new_lengths, verification
from compare.commands.bench.tables import only_verified, tables
from compare.ops import OPS
from compare.ops.moe_lora import MoeInputs
from compare.ops.moe_lora.peers import grouped_mm
from compare.row import Kind

THEIRS = """
from compare import Benchmark, Case, Op, Peer

def kernel(x, factor):
    return x * factor

def benchmark(name, factor):
    case = Case(name, lambda draw: {"x": draw.normal(400, 80), "factor": factor})
    peers = [Peer("adding", lambda x: {"": lambda x, factor: x + x}), Peer("gone", lambda x: __import__("not_there"))]
    return Benchmark(case, lambda inputs, backward: (0, 2 * inputs["x"].nbytes), peers, first_call=True)

BENCHMARKS = [benchmark("right", 2), benchmark("wrong", 3)]
OP = Op("theirs", kernel, lambda x, factor: 2 * x, [], differentiable=("x",), benchmarks=BENCHMARKS)
"""


def rows_of(case, ms, peer_ms, *verdicts):
    def info(check, who, value, reason=""):
        return Row("op", case, check, who, "info", reason, stage="forward", value=value)

    return [
        info("floor", "", 0.5, "ceilings"),
        *(info(check, "ours", value) for check, value in (("time", ms), ("peak memory", 10.2))),
        *(info("time", "peer", value, setting) for setting, value in (("slow", 2 * peer_ms), ("fast", peer_ms))),
        *(info("peak memory", "peer", value, setting) for setting, value in (("slow", 20), ("fast", 30))),
        Row("op", case, "time", "other", "info", "absent: no such module", kind=Kind.UNAVAILABLE),
        Row("op", case, "peer's gate", "peer", "info", "passes"),
        *(Row("op", case, "accuracy", "y", status) for status in verdicts),
    ]


def test_a_peer_gets_its_best_setting_and_an_absent_one_is_shown():
    lines, means = tables(only_verified(rows_of("a", 1.0, 2.0, "pass") + rows_of("b", 1.0, 8.0, "pass")))
    assert lines.rows[:2] == [
        ["a", 1.0, 2.0, 10, "peer (fast)", 2.0, 2.0, 20, "passes"],
        ["a", 1.0, 2.0, 10, "other", "absent", None, None, "absent: no such module"],
    ]
    assert means.rows == [["op, forward", "peer", 2, pytest.approx(4.0), 2.0]]


def test_the_hosts_time_is_a_median_over_the_cases():
    rows = [
        Row("op", f"{ms}", "host time", "peer", "info", "fast", stage="forward", value=ms) for ms in (1.0, 9.0, 2.0)
    ]
    assert [table.rows for table in tables(rows)] == [[["op", "forward", "peer (fast)", 2.0]]]


@pytest.mark.parametrize("verdicts", [("pass", "fail"), ("pass", "inconclusive"), ("unsupported",), ()])
def test_a_result_that_did_not_pass_gets_no_time(verdicts):
    rows = only_verified(rows_of("a", 1.0, 2.0, *verdicts))
    assert [row for row in rows if row.tensor == "ours"] == []
    (lines,) = tables(rows)
    assert lines.rows[0][:7] == ["a", "not verified", None, None, "peer (fast)", 2.0, None]


def test_every_setting_of_a_peer_is_judged(device):
    def forgetful(x):
        return x + x.detach()

    peers = [
        Peer("honest", lambda inputs: {"": lambda x: x + x}),
        Peer("hasty", lambda inputs: {"safe": lambda x: x + x, "fast": forgetful}),
        Peer("gone", lambda inputs: __import__("not_there")),
    ]
    op = Op("double", lambda x: 2 * x, lambda x: 2 * x, [], differentiable=("x",))
    benchmark = Benchmark(Case("case", lambda draw: {"x": draw.normal(40, 8)}), lambda *_: (0, 0), peers)
    rows = list(verification(op, benchmark, device, 0))
    assert {row.tensor: row.reason for row in rows if row.status == "info"} == {"honest": "passes", "hasty": "fails dx"}
    assert {row.tensor for row in rows if row.decides} == {"y", "dx"}


@pytest.mark.parametrize(("compiles_for", "late"), [({5, 6}, 0), ({5, 8, 9}, 2)])
def test_new_lengths_are_timed_apart_from_known_ones_and_late_compiles_are_counted(
    device, monkeypatch, compiles_for, late
):
    seen = []

    def kernel(x):
        if len(x) in compiles_for:
            Path(triton.knobs.cache.dir, str(len(x))).touch()
        seen.append(len(x))
        return 2 * x

    def pretended_ms(call):
        call()
        return 1.0 if seen.count(seen[-1]) > 1 else float(seen[-1])

    def rows_by(T):
        return lambda draw: {"x": draw.normal(T, 8)}

    monkeypatch.setattr(clock, "wall_ms_once", pretended_ms)
    benchmark = Benchmark(Case("case", rows_by(4)), lambda *_: (0, 0), other_lengths=[*map(rows_by, range(5, 11))])
    (table,) = tables(list(new_lengths(Op("double", kernel, lambda x: 2 * x, []), benchmark, device, 0)))
    assert table.rows == [["double", "case", "forward", 9.0, 1.0, 9.0, 10.0, late]]
    assert seen[:22] == ([4] * 10 + [5]) * 2  # A host that is still cold from drawing would slow the first call alone.
    with pytest.raises(ValueError, match="expected more than 3 other_lengths, got 2"):
        dataclasses.replace(benchmark, other_lengths=benchmark.other_lengths[:2])


def test_the_moe_peer_computes_the_same_function():
    assert compare.verify(one_case("moe_lora", MoeInputs(20, 4, 32, 16, 2, 8), torch.bfloat16), grouped_mm).ok


def test_the_floors_count_each_tensor_once(draw):
    first = OPS["kda_chunk"].benchmarks[0]
    inputs = dataclasses.replace(first.case.draw, T=4, H=2)(draw(torch.bfloat16))
    tile, small = 4 * 2 * 128 * 2, 4 * 2 * 2 + 2 * 4 + 2 * 128 * 4
    assert first.work(inputs, False) == (6 * 4 * 2 * 128 * 128, 5 * tile + small)
    assert first.work(inputs, True)[1] == 14 * tile + 3 * small
    inputs = MoeInputs(T=3, E=4, H=16, I=8, k=2, r=1, routing="last")(draw())
    expert = 3 * 16 * 8 + 3 * (16 + 8)
    assert OPS["moe_lora"].benchmarks[0].work(inputs, False) == (2 * 6 * expert, 4 * (expert + 2 * 3 * 16))


@pytest.mark.parametrize(("name", "dtype"), [("usual-fp32", torch.float32), ("bf16-factors-fp32", torch.bfloat16)])
def test_an_optimizers_floor_has_the_rate_of_the_dtype_that_it_multiplies_in(device, name, dtype):
    op = OPS["psgd_quad"]
    (case,) = (case for case in op.cases if case.name == name)
    assert matmul_dtype(op, exam_for(op, case, device, 0).trial) is dtype


@pytest.mark.slow
def test_bad_requests_name_their_cause(device):
    result = python("-m", "compare", "bench", "solve_tril")
    assert (result.returncode, "declares no benchmarks" in result.stderr) == (2, True)
    result = python("-m", "compare", "bench", "-k", "nothing")
    assert result.returncode == 3
    assert "no GPU" in result.stderr if device == "cpu" else "no case was selected" in result.stdout


@pytest.mark.gpu
def test_a_run_times_the_right_kernel_and_not_the_wrong_one(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)
    result = python("-m", "compare", "bench", "theirs:OP", "--json", "out.json", "--html", "out.html", cwd=tmp_path)
    assert result.returncode == 1, result.stdout + result.stderr
    report = Report.load(tmp_path / "out.json")
    timed = {(row.case, row.check, row.stage) for row in report.rows if row.tensor == "ours"}
    figures = ("time", "peak memory", "host time")
    passes = [(check, stage) for check in figures for stage in ("forward", "forward and backward")]
    assert timed == {("right", *each) for each in [*passes, ("first call", "forward and backward")]}
    assert all(text in result.stdout for text in ("not verified", "absent", "passes", "geometric mean"))
