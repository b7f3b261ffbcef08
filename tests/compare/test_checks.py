"""Each check, on a small op of our own whose kernel has that check's fault."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from helpers import failed

import compare
from compare import Case, Op


def op(kernel, reference=lambda x: 2 * x, draw=lambda d: {"x": d.normal(40, 24)}, dtype=torch.float32, **options):
    return Op(
        "double", kernel, reference, [Case("case", draw, dtype)], {"x": ("token", "c"), "y": ("token", "c")}, **options
    )


def only_failure(report):
    (row,) = report.failures
    return row


@triton.jit
def _double(x, y, N, LOAD_PAST: tl.constexpr = 0, STORE_PAST: tl.constexpr = 0, FACTOR: tl.constexpr = 2):
    i = tl.arange(0, 1024)
    tl.store(y + i, FACTOR * tl.load(x + i, mask=i < N + LOAD_PAST), mask=i < N + STORE_PAST)


def launching(kernel=_double, **constants):
    def run(x):
        y = x.new_empty(x.shape)
        kernel[(1,)](x.contiguous(), y, x.numel(), **constants)
        return y

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_right_kernel_passes_every_check(dtype):
    report = compare.assert_matches(op(launching(), dtype=dtype))
    checks = {"accuracy", "memory", "determinism", "stale", "held", "layout", "no_grad", "compiled"}
    assert {row.check for row in report.rows if row.status == "pass"} - {"graphed", "persistence"} == checks


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x: 1 / 0, "the kernel raised: ZeroDivisionError: division by zero"),
        (lambda x: 2 * x.T, "expected shape [40, 24], got [24, 40]"),
        (lambda x: 2 * x.double(), "expected dtype torch.float32, got torch.float64"),
        (lambda x: None, "expected a tensor, got NoneType"),
        (lambda x: (x, x), "expected 1 result(s) (y), got 2"),
        (torch.zeros_like, "the error is over its budget"),
    ],
)
def test_a_bad_result_is_a_failed_row_with_the_reason(kernel, reason):
    with pytest.raises(AssertionError) as caught:
        compare.assert_matches(op(kernel))
    assert only_failure(caught.value.report).reason == reason
    assert reason in str(caught.value)


def test_a_refusal_is_unsupported_and_never_a_pass_but_an_ops_own_kernel_may_not_refuse():
    def refusing(x):
        raise NotImplementedError("24 channels")

    report = compare.verify(op(refusing))
    assert (report.exit_status, dict(report.counts())) == (3, {"unsupported": 1})
    assert compare.verify(op(refusing, own_kernel=True)).exit_status == 1


def test_a_marked_reference_that_is_not_fp64_is_no_truth():
    with pytest.raises(ValueError, match=r"float64, got torch\.float32"):
        compare.verify(op(launching(), lambda x, marks=None: 2 * x.astype("float32")))


def test_a_wrong_gradient():
    assert compare.verify(op(lambda x: 2 * x, differentiable=("x",))).ok
    assert failed(compare.verify(op(lambda x: x + x.detach(), differentiable=("x",)))) == {"dx"}


def test_a_row_that_zeros_would_pass_is_inconclusive():
    cancelling = op(
        lambda x: (x + 1e-4) - x,
        lambda x: (x + 1e-4) - x,
        lambda d: {"x": 1 + 0 * d.normal(40, 24)},
        torch.bfloat16,
    )
    report = compare.verify(cancelling)
    assert (report.rows[0].status, report.exit_status) == ("inconclusive", 3)


def test_rows_never_written():
    def kernel(x):
        y = torch.empty_like(x)
        y[:-1] = 2 * x[:-1]
        return y

    report = compare.verify(op(kernel))
    assert report.failures[0].reason.startswith("24 of 960 values differ")
    assert report.failures[0].worst_tile["token"] == [32, 39]


@pytest.mark.parametrize(
    ("offset", "reason"), [(0, "changed this input"), (960, "past the end"), (-1, "before the start")]
)
def test_a_write_to_an_input_or_beside_it(offset, reason):
    def kernel(x):
        y = 2 * x
        x.as_strided((), (), x.storage_offset() + offset).fill_(7)
        return y

    assert reason in only_failure(compare.verify(op(kernel))).reason


@pytest.mark.interpreter
@pytest.mark.parametrize(("fault", "verb"), [("LOAD_PAST", "loads"), ("STORE_PAST", "stores")])
def test_the_interpreter_checks_every_access(fault, verb):
    assert (
        f"_double, program (0, 0, 0): {verb} 1 element(s)"
        in only_failure(compare.verify(op(launching(**{fault: 1})))).reason
    )


def test_a_stale_copy():
    cache = {}

    def kernel(x):
        return 2 * cache.setdefault(x.data_ptr(), (x, x.clone()))[1]

    assert only_failure(compare.verify(op(kernel))).check == "stale"


def test_dense_strides_assumed():
    report = compare.verify(op(lambda x: 2 * x.as_strided(x.shape, (24, 1))))
    assert failed(report) == failed(report, "layout") == {"sliced", "transposed"}


def test_variation_passes_within_the_budget_unless_the_kernel_is_the_ops_own():
    def varying(size):
        calls = itertools.count()
        return lambda x: 2 * x * (1 + size * min(1, next(calls)))

    (row,) = [row for row in compare.assert_matches(op(varying(2**-23))).rows if row.check == "determinism"]
    assert "within the budget" in row.reason
    assert only_failure(compare.verify(op(varying(2**-23), own_kernel=True))).check == "determinism"
    assert only_failure(compare.verify(op(varying(1e-3)))).check == "determinism"


def test_every_config_of_an_autotuner_is_verified_not_only_the_winner():
    times = itertools.count(1)
    configs = [triton.Config({"FACTOR": factor}) for factor in (2, 3)]
    tuned = triton.autotune(configs, key=[], do_bench=lambda run, quantiles: [next(times)] * 3)(_double)
    assert failed(compare.verify(op(launching(tuned)))) == {"autotuner config 1"}
