"""The verdict from a reference that marks nothing: honest kernels pass, and faulty ones fail with their cause."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import failed, judged
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend import core

import compare
import jax_ref
from compare.budget.traced.rules import _RULES
from compare.report.terminal import as_text

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def cause(report):
    assert report.exit_status == 1
    assert report.failures[0].explanation in as_text(report)
    return report.failures[0].explanation


@pytest.mark.parametrize("name", zoo.ZOO)
def test_honest_code_passes_whole_and_a_result_that_is_3_percent_off_does_not(name):
    eager = zoo.op(name, BF16, fused=False) if zoo.ZOO[name][3] else zoo.op(name, FP32, fused=False)
    assert {row.status for row in compare.assert_matches(eager, strict=True).rows} == {"pass"}
    fused = zoo.op(name, BF16, fused=True, precision="fused")

    def off(*args):
        first, *others = fused.kernel(*args)
        return first * 1.03, *others

    compare.assert_matches(fused, strict=True)
    assert fused.outputs[0] in failed(compare.verify(fused, off))


def test_every_floating_point_primitive_of_lax_has_a_rule():
    names = {
        x.name for module in (jax.lax, jax.lax.linalg) for x in vars(module).values() if isinstance(x, core.Primitive)
    }
    integers = "and or xor not clz mulhi population_count shift_left shift_right_arithmetic shift_right_logical"
    integers += " reduce_and reduce_or reduce_xor lu_pivots_to_permutation rng_bit_generator axis_index"
    collectives = {name for name in names if name.startswith(("all_", "pm", "pp", "ps", "ragged_all", "pxor"))}
    # These hold any function, or none: the report names them.
    opaque = "reduce reduce_window select_and_scatter rng_uniform after_all create_token dce_sink random_gamma_grad"
    assert names - set(_RULES) - collectives - {*integers.split(), *opaque.split()} == set()


def test_a_primitive_with_no_rule_is_named():
    def reference(x):
        return jax.lax.reduce(x, 0.0, lambda a, b: jnp.hypot(a, b), (1,))

    report = judged(lambda x: x.norm(dim=1), reference, zoo.X)
    assert (report.ok, "no rule for `reduce`" in as_text(report)) == (True, True)


def attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / 8, -jnp.inf)) @ v


def marked_attention(q, k, v, marks=jax_ref.EXACT):
    scores = marks.single(marks.dot("td,sd->ts", q, k) / 8)
    return marks.dot("ts,sd->td", jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), scores, -jnp.inf)), v)


class Flash(torch.autograd.Function):
    """In fp64, but that its backward reads the saved, rounded output."""

    @staticmethod
    def forward(ctx, *qkv):
        q, k, v = (x.double() for x in qkv)
        p = (q @ k.T / 8).masked_fill(q.new_ones(len(q), len(q)).triu(1) > 0, -torch.inf).softmax(-1)
        ctx.kept = q, k, v, p, (p @ v).to(BF16)
        return ctx.kept[-1].clone()

    @staticmethod
    def backward(ctx, do):
        (q, k, v, p, o), do = ctx.kept, do.double()
        ds = p * (do @ v.T - (do * o).sum(-1, True)) / 8
        return (ds @ k).to(BF16), (ds.T @ q).to(BF16), (p.T @ do).to(BF16)


@pytest.mark.parametrize("reference", [attention, marked_attention])
@pytest.mark.parametrize(("std", "mean"), [(1, 3), (4, 0)])
def test_a_backward_may_read_a_saved_output(reference, std, mean):
    def draw(d):
        return {
            "q": d.normal(200, 64, std=std),
            "k": d.normal(200, 64, std=std, mean=mean),
            "v": d.normal(200, 64, mean=mean),
        }

    precision = "fused" if reference is attention else None  # Marks have no levels.
    assert judged(Flash.apply, reference, draw, differentiable=("q", "k", "v"), precision=precision).ok


def test_marks_override_the_trace():
    def in_fp32(x, marks=jax_ref.EXACT):
        return marks.single(jnp.sin(marks.single(8 * jnp.tanh(x))))

    def in_bf16(x, marks=jax_ref.EXACT):
        return jnp.sin(marks.stored(8 * jnp.tanh(x)))

    references = (lambda x: in_fp32(x), in_fp32, in_bf16)
    assert [judged(lambda x: (8 * x.tanh()).sin(), each, zoo.X).ok for each in references] == [True, False, True]


@pytest.mark.parametrize(
    "reference", [lambda a, b: a @ b, lambda a, b, marks=jax_ref.EXACT: marks.dot("ik,kj->ij", a, b)]
)
def test_a_long_sum_of_one_sign_may_be_sequential(reference):
    def one_by_one(a, b):
        total = a.new_zeros(32, 32)
        for column, row in zip(a.T, b, strict=True):
            total = total + column[:, None] * row
        return total

    assert judged(one_by_one, reference, lambda d: {"a": d.uniform(32, 4096), "b": d.uniform(4096, 32)}, FP32).ok


def test_either_level_passes_unless_one_is_named_and_the_report_says_which():
    def run(kernel, precision=None):
        return judged(kernel, lambda x: jax.nn.logsumexp(x, -1), zoo.X, differentiable="x", precision=precision)

    def eager(x):
        return x.logsumexp(-1)

    assert "met the eager level" in as_text(run(eager))
    assert "met the fused level" in as_text(run(lambda x: eager(x.float()).to(BF16)))
    assert run(eager, "eager").ok
    assert (
        cause(run(eager, "fused")) == "it would be within the budget if every step rounded to bf16, as eager code does"
    )
    with pytest.raises(ValueError, match='expected precision "fused", "eager", "fp8", "fast_accum" or None'):
        run(eager, "fast")


def tf32(x):
    return (x.view(torch.int32) & -8192).view(FP32)


def bf16_accumulator(a, b):
    total = a.new_zeros(32, 32)
    for x, y in zip(a.split(128, 1), b.split(128), strict=True):
        total = (total.float() + x.float() @ y.float()).to(a.dtype)
    return total


@pytest.mark.parametrize(
    ("kernel", "dtype", "expected"),
    [
        (lambda a, b: tf32(a) @ tf32(b), FP32, "if tf32 were allowed"),
        (lambda a, b: (a.to(BF16) @ b.to(BF16)).float(), FP32, "if every step rounded to bf16"),
        (bf16_accumulator, BF16, "if the sums were kept in bf16"),
        (lambda a, b: a[:, 1:] @ b[1:], BF16, "the maths differs"),
        (lambda a, b: (a.float() @ b.float() * 1.1).to(BF16), BF16, "the maths differs: the result is about 1.1"),
    ],
)
def test_a_failure_says_what_would_explain_it(kernel, dtype, expected):
    assert expected in cause(judged(kernel, jnp.matmul, zoo.normal(a=(32, 4096), b=(4096, 32)), dtype))


def test_a_smooth_error_is_laid_to_the_maths_however_small_it_is():
    report = judged(lambda x: F.gelu(x, approximate="tanh"), lambda x: jax.nn.gelu(x, False), zoo.X, FP32)
    assert "the maths differs" in cause(report)


@pytest.mark.parametrize("given", [True, False], ids=["given", "computed"])
def test_fp32_angles_stay_fp32(given):
    angles = torch.arange(48.0)[:, None] * 4 * 1e4 ** -torch.linspace(0, 1, 96)

    def run(dtype):
        def kernel(x, angle=angles):
            return x * angle.to(x.device, dtype).float().cos().to(BF16)

        def reference(x, angle=None):
            return x * jnp.cos(
                jnp.arange(48.0)[:, None] * 4 * 1e4 ** -jnp.linspace(0, 1, 96) if angle is None else angle
            )

        return judged(kernel, reference, lambda d: zoo.X(d) | ({"angle": angles} if given else {}))

    assert run(FP32).ok
    assert "wider inputs and constants too" in cause(run(BF16))


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_a_scale_that_is_under_two_ulps_off_is_not_lost_in_eager_codes_budget(seed):
    def run(width):
        def kernel(x, w):
            return (x.float() * (x.float().square().sum(-1, True) / width + 1e-6).rsqrt() * w).to(BF16)

        return judged(kernel, zoo.ZOO["rms norm"][0], zoo.normal(x=(75, 300), w=(300,)), seed=seed)

    assert (run(300).ok, "times the truth" in cause(run(304))) == (True, True)


def test_a_running_sum_may_not_keep_its_carry_in_bf16():
    def kernel(x):
        parts = [x[:, :1] * 0]
        for block in x.split(64, 1):
            parts.append((block.float().cumsum(1) + parts[-1][:, -1:]).to(BF16))
        return torch.cat(parts[1:], 1)

    assert "sums were kept in bf16" in cause(judged(kernel, lambda x: x.cumsum(1), zoo.normal(x=(8, 4096))))


def test_ties_excuse_neither_a_wrong_weight_nor_a_wrong_choice_nor_a_wrong_gradient():
    op = zoo.op("router", BF16, fused=True)

    def second_best_for_one_token(x, w):
        p, ids = op.kernel(x, w)
        return p, torch.where(torch.arange(256, device=x.device)[:, None] == p[:, 0].argmax(), ids.roll(1, 1), ids)

    def wrong_dw(x, w):
        return op.kernel(x, w + (w - w.detach()) / 10)

    assert ("ids", "not_equal") in [(x.tensor, x.kind) for x in compare.verify(op, second_best_for_one_token).failures]
    assert failed(compare.verify(op, wrong_dw)) == {"dw"}


def test_an_order_of_its_own_in_one_ranking_excuses_no_wrong_gradient_through_another(unexplained):
    op = zoo.op("sort, argmax and sign", BF16, fused=False)
    assert failed(compare.verify(op, lambda x, w: op.kernel(x + (x - x.detach()) / 10, w))) == {"dx"}


@pytest.mark.parametrize(("picked", "ok"), [(1, True), (3, True), (2, False)])
def test_an_exact_tie_may_fall_either_way_and_no_other(picked, ok):
    def draw(d):
        return {"x": torch.tensor([[0, 5, 4.9, 5]], dtype=BF16)}

    assert judged(lambda x: x.new_full((1,), picked, dtype=torch.int32), lambda x: x.argmax(-1), draw).ok == ok


def test_a_comparison_of_exact_values_is_exact():
    def run(kernel):
        return judged(kernel, lambda x: x >= 1, lambda d: {"x": d.normal(8, 64).round()})

    assert (run(lambda x: x >= 1).ok, run(lambda x: x > 1).ok) == (True, False)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_goes_in_and_out_through_every_check(fp8):
    def run(factor):
        def kernel(a, b):
            return (a.float() @ b.float() * factor).to(fp8)

        def draw(d):
            return {"a": d.normal(40, 32, dtype=fp8), "b": d.normal(32, 24, dtype=fp8)}

        fields = {"output_dtypes": {"y": fp8}}
        return judged(kernel, jnp.matmul, draw, BF16, ("a", "b"), fields=fields, checks=compare.declare.EXTRA_CHECKS)

    report = run(1)
    assert (report.ok, report.partial) == (True, False), as_text(report)
    assert {"gradients", "memory", "determinism", "stale", "layout"} < {row.check for row in report.rows}
    assert "y" in failed(run(1.25))


@pytest.mark.parametrize("target", [torch.int8, torch.float8_e4m3fn])
def test_quantizing_is_maths_and_truncating_is_not_it(target):
    def reference(x):
        scaled = x * (100 / jnp.abs(x).max(-1, keepdims=True))
        return jnp.round(scaled) if target is torch.int8 else scaled.astype(jnp.float8_e4m3fn)

    def run(rounding):
        def kernel(x):
            return rounding(x.float() * (100 / x.float().abs().amax(-1, True))).to(target)

        return judged(kernel, reference, zoo.X, fields={"output_dtypes": {"y": target}}, precision="fused")

    nearest, truncated = (
        (torch.round, torch.trunc)
        if target is torch.int8
        else (torch.clone, lambda x: (x.view(torch.int32) & -(2**20)).view(FP32))
    )
    assert (run(nearest).ok, run(truncated).ok) == (True, False)


def test_our_own_ops_keep_to_their_marks():
    op = compare.ops.OPS["solve_tril"]
    report = compare.verify(dataclasses.replace(op, cases=op.cases[:1]))
    assert {row.precision for row in report.rows} == {None}


def test_batched_solves_run_one_matrix_at_a_time():
    """Two batched calls of LAPACK at once can hang on two cores, and a backward has two."""

    def solve(a: torch.Tensor, b: torch.Tensor):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    def inputs(draw):
        return {"a": draw.normal(2, 4, 64, 64, std=0.1), "b": draw.normal(2, 4, 64, 64)}

    assert judged(solve, solve, inputs, FP32, differentiable=("a", "b")).ok
