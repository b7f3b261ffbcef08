"""What a kernel may refuse, what it may not, and what a pass then says."""

import functools
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F

import compare
from compare import Case, Op, Space
from compare.ops.ready import READY
from compare.pytest_plugin import gate_cases
from compare.report.terminal import as_text

pytestmark = pytest.mark.usefixtures("unexplained")
BF16, FP32 = torch.bfloat16, torch.float32


def product(x, w):
    return x * w


def pair(draw, size=1, rows=8, width=32):
    return {"x": draw.normal(rows, width, std=size), "w": draw.normal(rows, width)}


def op(kernel, draw=pair, checks=(), cases=None, **fields):
    return Op("product", kernel, product, cases or [Case("case", draw, checks=checks)], **fields)


def refusing(is_refused, kernel=product):
    def guarded(*args, **options):
        if is_refused(*args):
            raise NotImplementedError("not this")
        return kernel(*args, **options)

    return guarded


def kinds(report):
    return [row.kind for row in report.failures]


def fails_under_pytest(declared):
    option = Namespace(kerntwin_device="auto", kerntwin_suite="quick", kerntwin_seed=0, kerntwin_strict=False)
    has_failed = False
    for case in gate_cases(option, declared):
        try:
            case.check()
        except pytest.skip.Exception:
            pass
        except pytest.fail.Exception:
            has_failed = True
    return has_failed


def test_refusing_values_fails_and_refusing_a_shape_does_not():
    large = functools.partial(pair, size=100)
    of_values = op(refusing(lambda x, w: x.abs().max() > 10), large)
    assert kinds(compare.verify(of_values)) == ["refused_values"]
    assert fails_under_pytest(of_values)
    assert [row.kind for row in compare.verify(op(refusing(lambda x, w: len(x) == 8), large)).rows] == ["refused"]


def test_refusing_values_in_the_backward_fails():
    class Guarded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, dy):
            return refusing(lambda x, w: x.abs().max() > 10, lambda x, w: (dy * w, dy * x))(*ctx.saved_tensors)

    (row,) = compare.verify(op(Guarded.apply, functools.partial(pair, size=100), differentiable=("x", "w"))).failures
    assert (row.check, row.kind) == ("gradients", "refused_values")


def test_refusing_a_regime_of_integers_fails_even_for_a_kernel_that_refuses_the_cases_dtype_too():
    def inputs(draw, regime):
        return {"x": draw.normal(8, 32), "w": draw.integers(8, 32, low=-1 if regime == "padded" else 0, high=3)}

    space = Space(inputs, regimes={"regime": ("usual", "padded")}, calls=())
    for is_refused in (lambda x, w: w.min() < 0, lambda x, w: w.min() < 0 or x.dtype is not BF16):
        report = compare.verify(op(refusing(is_refused), cases=space), pattern="regime=padded-fp32")
        assert kinds(report) == ["refused_values"]


def test_the_lengths_in_a_static_tensor_may_be_refused():
    def case(name, bounds):
        return Case(name, lambda draw: {"x": draw.normal(8, 32), "bounds": torch.tensor(bounds)}, checks="stale")

    kernel = refusing(lambda x, bounds: (bounds % 4).any(), lambda x, bounds: 2 * x)
    cases = [case("whole", [0, 4, 8]), case("ragged", [0, 3, 8])]
    report = compare.verify(Op("double", kernel, lambda x, bounds: 2 * x, cases, static="bounds"))
    assert (report.exit_status, report.partial) == (0, True)


@pytest.mark.parametrize(
    ("is_refused", "exit_status"),
    [
        (lambda x, w: x.shape[1] > 1, 3),
        (lambda x, w: x.shape[1] > 2, 3),
        (lambda x, w: x.shape[1] > 32, 0),
        (lambda x, w: len(x) > 1, 0),  # a batch of one
    ],
)
def test_taking_only_a_trivial_size_is_no_verdict(is_refused, exit_status):
    shapes = {"one": (8, 1), "two": (8, 2), "single": (1, 32), "real": (8, 32), "wide": (8, 64)}
    cases = [Case(name, functools.partial(pair, rows=n, width=m), checks=()) for name, (n, m) in shapes.items()]
    declared = op(refusing(is_refused), cases=cases, axes=dict.fromkeys("xw", ("batch", "channel")))
    report = compare.verify(declared)
    assert (report.exit_status, "only a trivial size (channel" in as_text(report)) == (exit_status, exit_status == 3)
    assert fails_under_pytest(declared) == (exit_status == 3)


def test_an_attention_of_one_key_is_not_judged_and_one_of_one_query_is():
    one_key = refusing(lambda q, k, v: k.shape[2] > 1, lambda q, k, v: v.clone())
    assert compare.verify("attention", one_key, pattern="usual-fp32", forward_only=True).exit_status == 3
    decode = refusing(lambda q, k, v: q.shape[2] > 1, F.scaled_dot_product_attention)
    assert compare.verify("attention", decode, pattern="more_keys=59-fp32", forward_only=True).ok


def test_another_spelling_of_an_option_is_set_and_an_unknown_parameter_is_named():
    def attention(q, k, v, causal, sm_scale, softcap=0.0, *, lag=0):
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        return F.scaled_dot_product_attention(q, k, v, seen.tril(lag) if causal else None, scale=sm_scale + 0)

    def verify(kernel, case):
        return compare.verify("attention", kernel, pattern=case, forward_only=True, strict=True)

    assert verify(attention, "usual-fp32").ok
    report = verify(attention, "is_causal=true-fp32")
    assert report.ok and "no case set the kernel's `softcap`, `lag`, so" in as_text(report)
    assert kinds(verify(functools.partial(attention, lag=1), "is_causal=true-fp32")) == ["over_budget"]


def test_a_parameter_of_a_users_own_kernel_is_named_unless_some_case_sets_it():
    def scaled(x, w, factor=1, offset=0):
        return x * w * factor + offset

    cases = [Case("plain", pair, checks=()), Case("scaled", lambda draw: pair(draw) | {"factor": 2}, checks=())]
    assert "no case set the kernel's `offset`, so" in as_text(compare.verify(Op("scaled", scaled, scaled, cases)))


def test_a_guard_on_the_dtype_that_is_no_refusal_fails_and_gets_advice():
    def doubled(x, longest=100):
        assert x.dtype is torch.bfloat16 and len(x) < longest
        return 2 * x

    def text(kernel, dtype):
        sizes = {"short": (8, torch.bfloat16), "long": (64, dtype)}
        cases = [Case(name, lambda d, n=n: {"x": d.normal(n)}, dtype, checks=()) for name, (n, dtype) in sizes.items()]
        report = compare.verify(Op("doubled", kernel, lambda x: 2 * x, cases))
        assert kinds(report) == ["raised"]
        return as_text(report)

    assert "raised in fp32, and passed no case there" in text(doubled, torch.float32)
    assert "--where dtype" not in text(functools.partial(doubled, longest=10), torch.bfloat16)


def as_if_dense(x):
    return x.as_strided(x.shape, (x.shape[1], 1))


def asserting(is_fine, misread=""):
    """It guards its strides, and takes those of the tensors in `misread` to be dense."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            assert is_fine(x, w)
            ctx.save_for_backward(x, w)
            return (as_if_dense(x) if "x" in misread else x) * (as_if_dense(w) if "w" in misread else w)

        @staticmethod
        def backward(ctx, dy):
            (x, w), dy = ctx.saved_tensors, as_if_dense(dy) if "dy" in misread else dy
            return dy * w, dy * x

    return Product.apply


def x_is_dense(x, w):
    return x.is_contiguous()


def test_a_loud_refusal_of_strides_is_a_pass_that_says_so_unless_the_kernel_is_the_ops_own():
    fields = {"checks": "layout", "differentiable": ("x", "w")}
    report = compare.assert_matches(op(asserting(x_is_dense, "x"), **fields), strict=True)
    assert "the kernel refuses other strides for x, and so" in as_text(report)
    assert set(kinds(compare.verify(op(asserting(x_is_dense), own_kernel=True, **fields)))) == {"raised"}


@pytest.mark.parametrize(
    ("is_fine", "misread"),
    [
        (x_is_dense, "w"),
        (x_is_dense, "dy"),
        (lambda x, w: x.stride(1) == 1, "x"),
        (lambda x, w: x.stride(1) == 1 and x.stride(0) % 16 == 0, "x"),
    ],
    ids=["another input", "the cotangent", "the last stride alone", "the alignment alone"],
)
def test_a_refusal_of_some_strides_hides_no_misreading_of_others(is_fine, misread):
    report = compare.verify(op(asserting(is_fine, misread), checks="layout", differentiable=("x", "w")))
    assert {row.check for row in report.failures} == {"layout"}
    assert "raised" not in kinds(report)


def test_a_case_whose_own_inputs_are_strided_is_judged_with_the_refused_ones_dense():
    def halves(draw):
        return dict(zip("xw", draw.normal(8, 64).chunk(2, 1), strict=True))

    def verify(kernel):
        return compare.verify(op(kernel, halves, differentiable=("x", "w")), strict=True)

    report = verify(asserting(x_is_dense, "x"))
    assert report.ok and "refuses other strides for x, and so" in as_text(report)
    assert "accuracy" in {row.check for row in verify(asserting(x_is_dense, "w")).failures}
    assert kinds(verify(asserting(lambda x, w: False))) == ["raised"]


def test_a_kernel_of_one_dtype_meets_a_listed_case_in_that_dtype():
    def overflowing(gate, up):
        return (gate * gate.float().exp() / (1 + gate.float().exp()) * up).to(gate.dtype)

    def verify(kernel):
        narrow = refusing(lambda gate, up: gate.dtype is not BF16, kernel)
        return compare.verify("swiglu", narrow, pattern="saturated-fp16", forward_only=True)

    assert verify(READY["swiglu"].plain).ok
    assert verify(overflowing).failures[0].reason.startswith("with dtype=bf16: ")


def test_a_kernel_of_whole_tiles_still_meets_a_long_axis():
    space = Space(pair, sizes={"width": (40, 64, 1000)}, calls=())
    first_block = refusing(lambda x, w: x.shape[1] % 64, lambda x, w: x * w * (x.shape[1] <= 512))
    (row,) = compare.verify(op(first_block, cases=space), pattern="width=1000-fp32").failures
    assert row.reason.startswith("with width=1024: ")
