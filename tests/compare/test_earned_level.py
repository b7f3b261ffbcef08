"""The eager level is declared, or earned by what the kernel is seen to do."""

import jax
import jax.numpy as jnp
import pytest
import torch
import triton
import triton.language as tl
from helpers import failed, fused, judged

import compare
from compare.harness.widening import Widening

BF16, FP32 = torch.bfloat16, torch.float32


def queries_and_keys(draw):
    return {"q": draw.normal(32, 64, std=2), "k": draw.normal(300, 64, std=2), "v": draw.normal(300, 64)}


def reference(q, k, v):
    return jax.nn.softmax(q @ k.T / 8) @ v


def attention(q, k, v, cap=None):
    scores = q @ k.T / 8
    return (cap * (scores / cap).tanh() if cap else scores).softmax(-1) @ v


def capped(q, k, v):
    """The cap of 120 costs about as much as eager code's rounding of the scores does."""
    return attention(q, k, v, cap=120)


def levels(report):
    return {row.precision for row in report.rows if row.is_about_a_result}


def test_eager_code_earns_it_in_both_passes():
    report = judged(attention, reference, queries_and_keys, differentiable=("q", "k", "v"))
    assert report.ok and "eager" in levels(report)


@pytest.mark.usefixtures("unexplained")
@pytest.mark.parametrize(
    "kernel",
    [
        fused(capped),
        lambda *qkv: fused(capped)(*qkv) * 1.0,
        lambda *qkv: fused(capped)(*qkv) * 3 / 3,
        lambda q, k, v: fused(capped)(q + 0 * (q * q), k, v),
        lambda *qkv: fused(capped)(*qkv) + 0 * attention(*qkv),
        capped,
    ],
    ids=["in fp32", "times one", "rounded last", "rounded first", "beside eager code", "all eager"],
)
def test_no_16_bit_step_excuses_wrong_maths(kernel):
    declared = judged(kernel, reference, queries_and_keys, precision="eager")
    assert failed(declared, "accuracy") == set()  # So the eager budget alone would let it through.
    assert failed(judged(kernel, reference, queries_and_keys), "accuracy") == {"y"}


@pytest.mark.usefixtures("unexplained")
def test_it_is_earned_result_by_result():
    def kernel(q, k, v):
        return attention(q, k, v), (q.float() @ k[:-1].float().T / 80).logsumexp(-1)

    def both(q, k, v):
        return reference(q, k, v), jax.nn.logsumexp(q @ k.T / 80, -1)

    fields = {"outputs": ("o", "lse"), "output_dtypes": {"lse": FP32}}
    assert failed(judged(kernel, both, queries_and_keys, fields=fields)) == {"lse"}


@triton.jit
def _sine_of_a_rounded_product(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    product = (tl.load(x + at).to(tl.float32) * 9.7).to(tl.bfloat16)
    tl.store(y + at, tl.sin(product.to(tl.float32)))


def test_a_triton_kernel_that_rounds_on_the_way_must_declare_it_and_is_told_so():
    def kernel(x):
        y = x * 9.7  # What the launch overwrites has earned nothing.
        _sine_of_a_rounded_product[(1,)](x, y, x.numel())
        return y

    case = compare.Case("case", lambda draw: {"x": draw.normal(16, 256)}, BF16, checks=())
    op = compare.Op("op", kernel, lambda x: jnp.sin(x * 9.7), [case])
    (row,) = compare.verify(op).failures
    assert "as eager code does" in row.explanation and 'declare precision="eager"' in row.explanation
    assert compare.verify(op, precision="eager").ok


@pytest.mark.usefixtures("unexplained")
def test_a_jax_kernel_earns_it_by_its_jaxpr():
    def in_fp32(q, k, v):
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        return (jax.nn.softmax(120 * jnp.tanh(q @ k.T / 960)) @ v).astype(jnp.bfloat16)

    eager = judged(compare.from_jax(reference), reference, queries_and_keys, differentiable="q")
    assert eager.ok and "eager" in levels(eager)
    assert not judged(compare.from_jax(in_fp32), reference, queries_and_keys).ok


def test_twins_follow_views_and_writes_in_place(draw):
    def steps(x, w):
        y = torch.zeros_like(x)
        for row in range(0, 8, 2):
            y[row : row + 2].add_(x[row : row + 2] * w).mul_(x[:2].t().contiguous().T)
        y[:, ::2] = torch.addmm(y[:, 1::2], y, x.repeat(2, 1)[:, :8], out=torch.empty_like(y[:, :8]))
        return y.flip(0).view(4, 32)

    x, w = draw(BF16).normal(8, 16), draw(BF16).normal(16)
    with Widening(keeps_values=True) as widening:
        results = {"y": steps(x, w), "moved": x.flip(0), "cast": (x.float() * 3.3).bfloat16()}
    seen = widening.observation(results)
    assert torch.equal(results["y"], steps(x, w)) and seen.narrow_maths == {"y"}
    assert torch.equal(seen.widened["y"], steps(x.float(), w.float()).bfloat16())
    assert not torch.equal(seen.widened["y"], results["y"])
