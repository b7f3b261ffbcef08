"""The spreads of an earlier run spare a later one its noisy runs, and only where they would come out the same."""

import dataclasses
import math

import pytest
import torch

from compare import Case
from compare.budget import cache_files, disk_cache, models
from compare.budget.verdict import Budget
from compare.checks.function.trial import FunctionTrial
from compare.ops import OPS
from compare.ops.registry import READY

SOLVE, NORM = OPS["solve_tril"], READY["rms_norm"]


@pytest.fixture
def judge(empty_cache, monkeypatch, device):
    """judge(op, case) is the figures of results that are slightly off, and whether noisy runs were made for them."""
    added, add = [], Budget.add
    monkeypatch.setattr(Budget, "add", lambda self, noisy: (added.append(1), add(self, noisy)))

    def judged(op, case, seed=0, result=lambda truth, dtype: (1.001 * truth).to(dtype)):
        added.clear()
        oracle = FunctionTrial(op, case, device, seed).oracle
        verdicts = {name: oracle.judge(name, result(x, oracle.slots[name].dtype)) for name, x in oracle.truths.items()}
        return {name: (x.status, x.figures) for name, x in verdicts.items()}, bool(added)

    return judged


def norm_case(change=lambda x: x, dtype=torch.float32, **fields):
    def inputs(draw):
        return change({"x": draw.normal(40, 24), "weight": draw.normal(24), "eps": 1e-6})

    return Case("small", inputs, dtype, **fields)


@pytest.mark.parametrize(
    ("op", "case"), [(SOLVE, SOLVE.cases[0]), (NORM, norm_case(dtype=torch.bfloat16, precision="eager"))]
)
def test_a_later_run_has_the_same_figures_without_noisy_runs(judge, monkeypatch, op, case):
    first, second = judge(op, case), judge(op, case)
    monkeypatch.setenv(cache_files.SWITCH, "0")
    figures, _ = judge(op, case)
    assert [first, second] == [(figures, True), (figures, False)]


def one_ulp_more(inputs):
    inputs["x"][-1, -1] = torch.nextafter(inputs["x"][-1, -1], inputs["x"].new_tensor(math.inf))
    return inputs


def test_whatever_the_spread_depends_on_makes_another_entry(judge, monkeypatch):
    assert [judge(NORM, norm_case())[1] for _ in range(2)] == [True, False]
    others = {
        "one input": (NORM, norm_case(one_ulp_more)),
        "a constant": (NORM, norm_case(lambda x: x | {"eps": 1e-5})),
        "a cotangent": (NORM, norm_case(cotangents={NORM.outputs[0]: torch.ones(40, 24)})),
        "tf32": (NORM, norm_case(tf32=True)),
        "the level": (NORM, norm_case(precision="eager")),
        "the tiles": (dataclasses.replace(NORM, tile={"token": 4, "row": 4}), norm_case()),
        "the seed": (NORM, norm_case(), 1),
    }
    assert [what for what, args in others.items() if not judge(*args)[1]] == []
    monkeypatch.setattr(disk_cache, "imported_source", lambda: "a limit was edited")
    assert judge(NORM, norm_case())[1]


def test_a_result_in_a_coarser_dtype_gets_a_spread_of_its_own(judge):
    def in_bf16(truth, dtype):
        return truth.bfloat16()

    figures, _ = judge(NORM, norm_case(), result=in_bf16)
    assert judge(NORM, norm_case(), result=in_bf16) == (figures, True)
    assert {status for status, _ in figures.values()} == {"pass"}


def test_an_overflow_is_still_excused_only_where_the_truth_does_not_fit(judge):
    case = norm_case(lambda x: x | {"weight": torch.full_like(x["weight"], 6e4)}, torch.float16, gradients=False)
    honest, output = judge(NORM, case, result=lambda truth, dtype: truth.to(dtype))[0], NORM.outputs[0]
    assert honest[output][0] == "pass"
    assert judge(NORM, case, result=lambda truth, dtype: truth.to(dtype)) == (honest, False)
    assert judge(NORM, case, result=lambda truth, dtype: (truth * math.inf).to(dtype))[0][output][0] == "fail"


def test_a_users_reference_and_very_large_inputs_are_measured_each_time(judge, monkeypatch):
    mine = dataclasses.replace(NORM, reference=lambda x, weight, eps: NORM.reference(x, weight, eps))
    assert [judge(mine, norm_case())[1] for _ in range(2)] == [True, True]
    monkeypatch.setattr(models, "_MOST_HASHED", 1000)
    assert [judge(NORM, norm_case())[1] for _ in range(2)] == [True, True]
