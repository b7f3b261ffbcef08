"""Generated cases: what they cover, the faults that they catch, narrow kernels, and the search."""

import dataclasses
import itertools
import random
import shlex

import pytest
import torch
import torch.nn.functional as F
from helpers import python

import compare
from compare import Op, Space
from compare.declare.drawn import Drawn
from compare.ops.registry import NAMED
from compare.report.terminal import as_text

SPACES = {name: op for name, op in NAMED.items() if op.space}
KDA, MOE = NAMED["kda_recurrent"], NAMED["moe_lora"]


@pytest.mark.parametrize("op", SPACES.values(), ids=SPACES)
def test_the_quick_suite_has_each_regime_and_each_pair_of_options_that_can_occur(op):
    space, generator = op.space, random.Random(0)
    quick = [case.choice for case in op.cases if case.quick and case.choice]
    drawn = [space.drawn(generator) for _ in range(150)]
    assert all(map(space.allows, quick + drawn))
    for a, b in itertools.combinations(space.options, 2):
        assert {(x[a], x[b]) for x in drawn} <= {(x[a], x[b]) for x in quick}, (a, b)
    for name in space.regimes.keys() - {"steps"}:
        assert {x[name] for x in drawn} <= {x[name] for x in quick}
    for choice in drawn[:15]:
        case = space.case(choice)
        assert space.named(case.name).choice == choice and Drawn(op, case, "cpu", 0).inputs


def test_pins_and_declarations_are_checked():
    assert {(x.choice["K"], x.dtype) for x in KDA.where({"K": "100", "dtype": "bfloat16"}).cases} == {
        (100, torch.bfloat16)
    }
    for pins, message in [
        ({"dtyp": "bf16"}, "Did you mean dtype"),
        ({"K": "wide"}, "K: expected a value such as 16"),
        ({"K": "-3"}, "K: expected a value"),
        ({"B": 2, "cu_seqlens": True}, "no case with B=2, cu_seqlens=true"),
    ]:
        with pytest.raises(ValueError, match=message):
            KDA.where(pins)
    with pytest.raises(ValueError, match="has no Space"):
        dataclasses.replace(KDA, space=None).where({"K": 1})
    with pytest.raises(ValueError, match="a list of values for T"):
        Space(dict, sizes={"T": 3})


def zero_state_without_a_first(*x, **o):
    out, state = KDA.plain(*x, **o)
    return out, state if "initial_state" in o or state is None else state * 0


def no_epsilon(q, k, *x, **o):
    if o.pop("use_qk_l2norm_in_kernel", False):
        q, k = (F.normalize(y, dim=-1) for y in (q, k))
    return KDA.plain(q, k, *x, **o)


def branch_by_multiplying(q, k, v, g, beta, use_gate_in_kernel, A_log, dt_bias, **o):
    x = g + dt_bias.view(g.shape[2:])
    return KDA.plain(q, k, v, -A_log.exp()[:, None] * ((x < 20) * x.exp().log1p() + (x >= 20) * x), beta, **o)


def bounds_by_identity(*x, seen=[], **o):  # noqa: B006
    if not (seen and seen[0] is o["cu_seqlens"]):
        seen[:] = o["cu_seqlens"], o["cu_seqlens"].clone()
    return KDA.plain(*x, **o | {"cu_seqlens": seen[1]})


def one_workspace(*x, memory={}, **o):  # noqa: B006
    out, state = KDA.plain(*x, **o)
    return memory.setdefault(out.shape, out).copy_(out), state


def wrong_state_when_short(*x, **o):
    out, state = KDA.plain(*x, **o)
    return out, state if x[0].shape[1] > 4 else state.mT


def padding_by_multiplying(x, ids, weights, *rest, **o):
    return MOE.plain(x, ids.clamp(min=0), weights * (ids >= 0), *rest, **o)


@pytest.mark.parametrize(
    ("op", "faulty", "has", "check"),
    [
        (KDA, zero_state_without_a_first, {"initial_state": False, "output_final_state": True}, "accuracy"),
        (KDA, no_epsilon, {"regime": "tiny-rows"}, "accuracy"),
        (KDA, branch_by_multiplying, {"regime": "saturated-gate"}, "accuracy"),
        (KDA, bounds_by_identity, {"cu_seqlens": True, "calls": "edited"}, "stale"),
        (KDA, one_workspace, {"calls": "held"}, "held"),
        (KDA, wrong_state_when_short, {"calls": "continued"}, "continued"),
        (MOE, padding_by_multiplying, {"regime": "nan-padding"}, "accuracy"),
    ],
)
def test_a_quick_case_catches_the_fault(op, faulty, has, check, unexplained):
    name = next(case.name for case in op.cases if case.quick and has.items() <= case.choice.items())
    assert compare.verify(op, op.plain, pattern=name, forward_only=True, strict=True).ok
    assert check in {row.check for row in compare.verify(op, faulty, pattern=name, forward_only=True).failures}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault, workspace={}):  # noqa: B006
        ctx.fault, ctx.x = fault, workspace.setdefault(0, x.clone()).copy_(x) if fault == "held" else x.clone()
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return (ctx.x.mul_(2) if ctx.fault == "twice" else 2 * ctx.x) * dy, None


@pytest.mark.parametrize("fault", [None, "held", "twice"])
def test_a_backward_that_loses_what_it_saved_fails_a_users_plain_case(fault):
    case = compare.Case("case", lambda draw: {"x": draw.normal(40, 8)})
    op = Op("square", lambda x: Square.apply(x, fault), lambda x: x * x, [case], differentiable="x")
    assert [row.check for row in compare.verify(op).failures] == [fault] * bool(fault)


def narrow(fault):
    def kernel(q, k, v, g, beta, **o):
        takes = q.dtype is torch.bfloat16 and q.shape[3] == v.shape[3] == 128
        if not (takes and o.get("lower_bound") == -5 and o.get("state_v_first")):
            raise NotImplementedError("not for this")
        return (no_epsilon if fault else KDA.plain)(q, k, v, g, beta, **o)

    return kernel


def test_a_narrow_kernel_still_meets_a_regime_and_the_report_says_what_it_refuses(unexplained):
    report = compare.assert_matches(KDA, narrow(False), pattern="regime=tiny-rows-fp32")
    assert report.partial and "refuses K 16; V 16; state_v_first false; lower_bound none; dtype fp32" in as_text(report)
    assert compare.verify(KDA, narrow(True), pattern="regime=tiny-rows-fp32").exit_status == 1
    pins = {"K": 128, "V": 128, "dtype": "bf16", "lower_bound": -5, "state_v_first": True}
    assert compare.verify(KDA, narrow(False), pattern="regime=tiny-rows-bf16", where=pins, strict=True).ok


THEIRS = """
import os
from compare import Op, Space, edges

def inputs(draw, rows, width, negated):
    return {"x": draw.normal(rows, width), "negated": negated}

def reference(x, negated):
    return -x if negated else x + 0

def wrong(x, negated):
    return reference(x, negated and x.shape[1] < 33)

def crashing(x, negated):
    return os._exit(7) if len(x) > 1 else reference(x, negated)

SPACE = Space(inputs, sizes={"rows": (2, 1, 3), "width": (8, *edges(64))}, options={"negated": (False, True)})
OP = Op("theirs", reference, reference, SPACE)
"""


def test_a_search_shrinks_its_first_failure_and_both_its_command_and_its_dump_repeat_it(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)
    args = ["theirs:OP", "--kernel", "theirs:wrong", "--jobs", 1]
    found = python("-m", "compare", "search", *args, "--save", "small.pt", "--json", "out.json", cwd=tmp_path)
    assert found.returncode == 1, found.stdout + found.stderr
    (row,) = compare.Report.load(tmp_path / "out.json").failures
    assert (row.case, row.kind) == ("rows=1,width=33,negated=true-fp32", "not_equal")
    assert python("-m", "compare", *shlex.split(row.repeat)[1:], cwd=tmp_path).returncode == 1
    theirs = {}
    exec(THEIRS, theirs)
    replayed = compare.replay_dump(tmp_path / "small.pt", op=theirs["OP"], kernel=theirs["wrong"])
    assert replayed.run["diagnosis"] == "kernel_fault"


@pytest.mark.slow
def test_a_search_passes_a_right_kernel_and_shrinks_a_crash(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)
    args = ["-m", "compare", "search", "theirs:OP", "--cases", 20, "--jobs", 1]
    assert python(*args, cwd=tmp_path).returncode == 0
    crashed = python(*args, "--kernel", "theirs:crashing", "--where", "width=4", cwd=tmp_path)
    assert (crashed.returncode, "shrunk to usual-fp32" in crashed.stdout) == (1, True), crashed.stdout


@pytest.mark.parametrize("name", ["solve_tril", "swiglu", pytest.param("kda_recurrent", marks=pytest.mark.slow)])
def test_a_few_drawn_cases_pass(name):
    op, generator = NAMED[name], random.Random(1)
    cases = [op.space.case(op.space.drawn(generator) | {"calls": "once"}, quick=True) for _ in range(2)]
    compare.assert_matches(dataclasses.replace(op, cases=cases))
