"""An error of the maths fails even if it is smaller than one rounding, and is never laid to rounding."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from helpers import failed, fused, judged
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ref
from compare import Draw, verify_call
from compare.budget.moved import FOR_8_BITS, _moved
from compare.report.terminal import as_text

BF16, FP32 = torch.bfloat16, torch.float32


def rounded(x):
    """As a fused kernel rounds a value on its way. A cast earns no level."""
    return x.bfloat16().float()


def rows(draw):
    return {"x": draw.normal(64, 300), "w": draw.normal(300, mean=1)}


def qkv(draw):
    return {"q": draw.normal(64, 80, std=1.5), "k": draw.normal(300, 80, std=1.5), "v": draw.normal(300, 80)}


def logits(draw):
    return {"x": draw.normal(256, 1000, std=3)}


def rms_norm(x, w):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


def norm_kernel(width=300, on_the_way=lambda x: x):
    return lambda x, w: on_the_way(x * (x.square().sum(-1, True) / width + 1e-6).rsqrt()) * w


def attention(q, k, v, scale=0.3):
    return jax.nn.softmax(q @ k.T * scale) @ v


def attention_kernel(scale=0.3, on_the_way=lambda x: x):
    return lambda q, k, v: on_the_way((q @ k.T * scale).softmax(-1)) @ v


def loss(x):
    total = jax.nn.logsumexp(x, -1)
    return total - x[:, 0] + 2e-4 * total * total


def loss_kernel(z):
    return lambda x: (total := x.logsumexp(-1)) - x[:, 0] + z * total * total


def gated(x, w):
    return jax.nn.silu(6 * x) * w


def table(width):
    return torch.arange(width).double().cos().float()


RIGHT = {
    "a norm": (fused(norm_kernel()), rms_norm, rows),
    "a norm that rounds on the way": (fused(norm_kernel(on_the_way=rounded)), rms_norm, rows),
    "attention that rounds its weights": (fused(attention_kernel(on_the_way=rounded)), attention, qkv),
    "attention whose scale is held in bf16": (
        fused(attention_kernel(float(rounded(torch.tensor(0.3))))),
        lambda q, k, v: attention(q, k, v),
        lambda draw: {name: x / 1.5 for name, x in qkv(draw).items()},
    ),
    "a saturated gate that rounds on the way": (fused(lambda x, w: rounded(F.silu(6 * x)) * w), gated, rows),
    "a table that is held in bf16": (
        fused(lambda x, w: x * rounded(table(300).to(x.device))),
        lambda x, w: x * jnp.cos(jnp.arange(300.0)),
        rows,
    ),
    "a loss": (fused(loss_kernel(2e-4)), loss, logits),
    "an eager norm": (norm_kernel(), rms_norm, rows),
    "eager code whose roundings stay": (
        lambda x, w: 1 - (x + 5).sigmoid(),
        lambda x, w: 1 - jax.nn.sigmoid(x + 5),
        rows,
    ),
}
WRONG = {
    "a norm that divides by 301": (fused(norm_kernel(301)), rms_norm, rows),
    "the same, rounding on the way": (fused(norm_kernel(301, rounded)), rms_norm, rows),
    "the same in eager code": (norm_kernel(301), rms_norm, rows),
    "a norm that is 0.08% high": (fused(lambda x, w: norm_kernel()(x, w) * 1.0008), rms_norm, rows),
    "attention whose scale is 0.2% low": (fused(attention_kernel(0.3 * 0.998, rounded)), attention, qkv),
    "the same in eager attention": (attention_kernel(0.3 * 0.998), attention, qkv),
    "attention whose result is 0.2% low": (fused(lambda *x: attention_kernel()(*x) * 0.998), attention, qkv),
    "a loss without its z term": (fused(loss_kernel(0)), loss, logits),
    "a table that is wrong by as much as bf16 would make it": (
        fused(lambda x, w: x * (2 * (cos := table(300).to(x.device)) - rounded(cos))),
        lambda x, w: x * jnp.cos(jnp.arange(300.0)),
        rows,
    ),
}


@pytest.mark.parametrize(("kernel", "reference", "draw"), RIGHT.values(), ids=RIGHT)
def test_honest_rounding_passes(kernel, reference, draw):
    report = judged(kernel, reference, draw)
    assert report.ok, as_text(report)
    assert [row.status for row in report.rows if row.check == "persistence"] == ["pass"]


@pytest.mark.parametrize(("kernel", "reference", "draw"), WRONG.values(), ids=WRONG)
def test_wrong_maths_fails_although_it_is_within_the_budget(kernel, reference, draw):
    report = judged(kernel, reference, draw)
    assert [(row.check, row.explanation) for row in report.failures] == [("persistence", "the maths differs")]


def test_a_gradient_and_a_marked_reference_are_judged_so_too():
    def marked(x, w, marks=jax_ref.EXACT):
        return marks.single(rms_norm(x, w))

    def wrong_dw(x, w):
        return norm_kernel()(x, w + 0.002 * (w - w.detach()))

    for reference in (rms_norm, marked):
        assert judged(fused(norm_kernel()), reference, rows, differentiable=("x", "w")).ok
        assert failed(judged(fused(wrong_dw), reference, rows, differentiable=("x", "w"))) == {"dw"}


@pytest.mark.usefixtures("unexplained")
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_sensitivity_that_a_pass_reports_is_true(dtype):
    def run(factor):
        return judged(fused(lambda x, w: norm_kernel()(x, w).double() * factor, dtype), rms_norm, rows, dtype)

    report = run(1)
    sensitivity = min(row.sensitivity for row in report.rows if row.sensitivity)
    assert sensitivity < (1e-3 if dtype is BF16 else 2e-6)
    assert "The smallest fault that would have been caught" in as_text(report)
    assert [run(1 + times * sensitivity).ok for times in (1.1, -1.1, 0.5)] == [False, False, True]


def test_a_kernel_may_rely_on_what_the_moves_break():
    def draw(draw):
        return {"x": F.normalize(draw.normal(64, 300, dtype=FP32), dim=-1).to(BF16)}

    def asserts(x):
        assert (x.float().norm(dim=-1) - 1).abs().max() < 0.01
        return (x.float() * 1.75).to(BF16)

    def reference(x):
        return 1.75 * x * (x * x).sum(-1, keepdims=True) ** 0.01

    for kernel in (asserts, fused(lambda x: x * 1.75)):
        report = judged(kernel, reference, draw)
        assert report.ok and [row.status for row in report.rows if row.check == "persistence"] == ["info"]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 31))
def test_moves_keep_zeros_ties_signs_and_infinities(index):
    x = Draw(index, "", BF16, "cpu").normal(500)
    x[:3] = torch.tensor([0, torch.inf, -torch.inf])
    moved = _moved(torch.stack([x, -x]), index, FOR_8_BITS)
    assert torch.equal(moved[0], -moved[1]) and torch.equal(moved[0, :3], x[:3])
    ratio = moved[0, 3:].float() / x[3:].float()
    assert 0.75 < ratio.min() and ratio.max() <= 1 and ratio.std() > 0.01


def causal(lag):
    def kernel(q, k, v):
        hidden = torch.ones(64, 300, dtype=torch.bool, device=q.device).triu(237 + lag)
        return (q @ k.T / 30).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return kernel


def causal_reference(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(64, 300, 236, dtype=bool), q @ k.T / 30, -jnp.inf)) @ v


def layer(draw):
    return {"x": draw.normal(32, 64), "w": draw.normal(64, 64, std=0.125)}


@pytest.mark.parametrize(
    ("kernel", "reference", "draw", "dtype"),
    [
        (fused(attention_kernel(0.3 * 1.01)), attention, qkv, BF16),
        (attention_kernel(0.3 * 1.01), attention, qkv, BF16),
        (fused(causal(1)), causal_reference, qkv, BF16),
        (lambda x, w: F.gelu(x @ w, approximate="tanh"), lambda x, w: jax.nn.gelu(x @ w, False), layer, FP32),
        (fused(attention_kernel(0.3 * 1.01)), lambda q, k, v, marks=None: attention(q, k, v), qkv, BF16),
    ],
    ids=["a scale", "a scale in eager code", "a mask", "the tanh GELU", "beside marks"],
)
def test_a_fault_of_logic_is_never_laid_to_rounding(kernel, reference, draw, dtype):
    (row,) = judged(kernel, reference, draw, dtype).failures
    assert row.check == "accuracy" and "the maths differs" in row.explanation


@pytest.mark.parametrize(
    ("factor", "scatter", "said"),
    [(0.9994, 2e-4, "its cause cannot be told"), (0.9994, 0, "the maths differs"), (1.0006, 2e-4, "the maths differs")],
)
def test_a_product_that_shrinks_as_in_tf32_is_laid_to_neither(factor, scatter, said):
    """The large argument of the sine gives fp32 a budget that hides the scatter."""

    def inputs(draw):
        return {"a": draw.normal(64, 64), "b": draw.normal(64, 64), "angle": draw.normal(64, 64, mean=4000)}

    def kernel(a, b, angle):
        exact = (a.double() @ b.double()) * (2 + (1.1 * angle.double()).sin())
        return (exact * (factor + scatter * (1e3 * a.double()).sin().sign())).float()

    (row,) = judged(kernel, lambda a, b, angle: (a @ b) * (2 + jnp.sin(1.1 * angle)), inputs, FP32).failures
    assert row.explanation.startswith(said) and f"{factor} times the truth" in row.explanation


@pytest.mark.parametrize(("factor", "wrong"), [(1, set()), (1.003, {"dlogits"})])
def test_a_loss_may_store_its_gradient_in_the_forward_and_is_still_held_to_it(factor, wrong, draw):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            with torch.enable_grad():
                wide = logits.detach().float().requires_grad_()
                loss = torch.nn.functional.cross_entropy(wide, target)
                ctx.gradient = (factor * torch.autograd.grad(loss, wide)[0]).to(logits.dtype)
            return loss.detach()

        @staticmethod
        def backward(ctx, dloss):
            return (ctx.gradient.float() * dloss).to(ctx.gradient.dtype), None

    def reference(logits, target):
        return torch.nn.functional.cross_entropy(logits.float(), target)

    for rows in (27, 31, 47):
        made = draw(torch.bfloat16)
        args = made.normal(rows, 2000).requires_grad_(), made.integers(rows, high=2000)
        assert {row.tensor for row in verify_call(Loss.apply, reference, args, checks=()).failures} == wrong
