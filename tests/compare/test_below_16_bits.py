"""fp4 tensors, a working dtype of fp8, operands that a kernel rounds to fp8, and what Hopper loses of sums in fp8."""

import functools

import hopper_fp8
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import failed, judged
from hypothesis import given, settings
from hypothesis import strategies as st
from quantized_kernels import SIZES, packed

import compare
from compare.budget import fp4 as in_jax
from compare.declare.drawn import Drawn
from compare.declare.fp4 import FP4, MIDPOINTS, steps_of, to_fp4
from compare.ops.registry import NAMED

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
WRONG_ROUNDINGS = ("ties away from zero", "ties towards zero", "nibbles swapped")


def unpacked(x):
    pairs = x.view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()
    return torch.cat([SIZES, -SIZES]).to(x.device)[nibbles]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.one_of(st.floats(-9, 9, width=32), st.sampled_from(MIDPOINTS)), min_size=8, max_size=8))
def test_both_sides_round_to_fp4_as_jax_does(values):
    x = torch.tensor(values)
    expected = np.asarray(values).clip(-6, 6).astype(jnp.float4_e2m1fn).astype(float)
    assert unpacked(to_fp4(x)).tolist() == expected.tolist()
    with jax.enable_x64(True):
        pairs = jnp.asarray(to_fp4(x).view(torch.uint8).numpy())
        assert in_jax.values_of(pairs).tolist() == expected.tolist()
        assert in_jax.steps_of(pairs).tolist() == steps_of(to_fp4(x)).tolist()
        assert in_jax.steps_of(jnp.asarray(values)).tolist() == steps_of(to_fp4(x)).tolist()


def by_thresholds(x):
    """A quantiser as people write one, with a scale that is a power of two."""
    y = x.float() / torch.exp2(x.float().abs().amax(-1, keepdim=True).log2().floor() - 2)
    size = y.abs()
    steps = sum((size >= cut if step % 2 else size > cut).byte() for step, cut in enumerate(MIDPOINTS))
    nibbles = steps | (y < 0).byte() << 3
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(FP4)


def in_style(style, x):
    y = torch.ldexp(x.float(), 3 - x.float().abs().amax(-1, keepdim=True).frexp().exponent)
    return packed(y, style).view(FP4)


def test_an_fp4_result_of_one_call_is_exact_even_at_its_ties(draw):
    x = draw(BF16).normal(16, 64)
    compare.assert_close(functools.partial(in_style, "usual"), by_thresholds, (x,))  # Its zeros have no sign.
    for style in WRONG_ROUNDINGS:
        report = compare.verify_call(functools.partial(in_style, style), by_thresholds, (x,))
        assert [row.kind for row in report.failures] == ["not_equal"], style


def test_bytes_count_as_fp4_if_they_are_declared_so(draw):
    def verdict(**options):
        def kernel(x):
            return in_style("usual", x).view(torch.uint8)

        return compare.verify_call(kernel, lambda x: by_thresholds(x).view(torch.uint8), (x,), **options).ok

    x = draw(BF16).normal(16, 64)
    assert verdict(output_dtypes={"y": FP4}) and not verdict()


@pytest.mark.parametrize("rounds", [True, False])
def test_a_reference_in_jax_gives_fp4_as_values_and_a_near_tie_falls_either_way(rounds):
    def reference(x, scale):
        return (x / scale).astype(jnp.float4_e2m1fn) if rounds else x / scale

    def inputs(draw):
        quarters = draw.integers(16, 64, low=-30, high=30) / 4
        return {"x": quarters * 41, "scale": torch.full((16, 1), 41.0)}

    def report(kernel):
        return judged(kernel, reference, inputs, FP32, fields={"output_dtypes": {"y": FP4}})

    honest = report(lambda x, scale: to_fp4(x * (1 / scale)))
    assert honest.ok and "near ties" in honest.rows[0].reason
    assert not report(lambda x, scale: to_fp4(x / scale * 1.08)).ok
    (row,) = report(lambda x, scale: (x / scale).to(E4M3)).failures
    assert row.reason == "expected shape [16, 32], got [16, 64]"


def test_a_reference_that_rounds_by_bit_operations_has_near_ties_too(draw):
    def by_bits(y):
        bits = y.clamp(1, 6).view(torch.int32)
        steps = (((bits + 2**21 - 1 + (bits >> 22 & 1)) >> 22) - 252).byte()
        return (steps[:, ::2] | steps[:, 1::2] << 4).view(FP4)

    def passes(kernel, scale):
        args = draw().integers(16, 64, low=4, high=25) / 4 * scale, torch.full((16, 1), scale, device=draw().device)
        return compare.verify_call(kernel, lambda x, scale: by_bits(x / scale), args, checks=()).ok

    assert passes(lambda x, scale: to_fp4(x * (1 / scale)), 41.0)
    assert not passes(lambda x, scale: to_fp4(x / scale * 1.06), 41.0)
    assert not passes(lambda x, scale: to_fp4(x / scale * 1.000001), 4.0)


def test_an_fp4_result_needs_an_even_axis():
    with pytest.raises(ValueError, match="values come in pairs"):
        judged(to_fp4, jnp.sin, lambda draw: {"x": draw.normal(4, 7)}, fields={"output_dtypes": {"y": FP4}})


def in_torch(x: torch.Tensor, w: torch.Tensor):
    assert w.dtype is FP4
    return x.float() @ unpacked(w[:24].clone()).T


@pytest.mark.parametrize("reference", [in_torch, lambda x, w: jnp.matmul(x, w[:24].T)], ids=["torch", "jax"])
def test_an_input_may_be_in_fp4(reference, unexplained):
    def report(kernel):
        def inputs(draw):
            return {"x": draw.normal(8, 64), "w": draw.normal(30, 32, std=3, dtype=FP4)}

        return judged(kernel, reference, inputs, differentiable="x", checks=("layout", "determinism", "stale"))

    def swapped(x, w):
        return x @ unpacked(w[:24]).unflatten(1, (-1, 2)).flip(2).flatten(1).T.to(x.dtype)

    assert report(lambda x, w: in_torch(x, w).to(x.dtype)).ok
    assert failed(report(swapped)) == {"y", "dx"}


def test_a_working_dtype_of_fp8_is_for_inputs_and_results_only(unexplained):
    def report(inner):
        def kernel(a, b):
            return (a.float().tanh().to(inner).float() @ b.float()).to(E4M3)

        def inputs(draw):
            return {"a": draw.normal(32, 64), "b": draw.normal(64, 32)}

        return judged(kernel, lambda a, b: jnp.tanh(a) @ b, inputs, E4M3, checks=("layout", "determinism", "stale"))

    assert report(FP32).ok and report(BF16).ok
    assert failed(report(E4M3)) == {"y"}


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / 8) @ v


def fp8_attention(q, k, v, scaled=True, lost_keys=0, gain=1):
    def rounded(x):
        scale = x.abs().amax().float() / 448 if scaled else 1
        return (x.float() / scale).to(E4M3).float() * scale

    scores = (rounded(q) @ rounded(k).mT / 8)[..., lost_keys:]
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    return (gain * rounded(p) @ rounded(v)[:, lost_keys:] / p.sum(-1, keepdim=True)).to(q.dtype)


def heads(draw):
    return {name: draw.normal(2, 96, 64) for name in "qkv"}


def test_operands_may_be_rounded_to_fp8_only_if_that_is_declared(unexplained):
    def report(precision="fp8", **style):
        return judged(functools.partial(fp8_attention, **style), attention, heads, precision=precision)

    for scaled in (True, False):
        honest = report(scaled=scaled)
        assert honest.ok and honest.rows[0].precision == "fp8" and honest.rows[0].budget_used > 0.3
    assert [report(**style).ok for style in ({"precision": None}, {"lost_keys": 2}, {"gain": 1.04})] == [False] * 3


@pytest.mark.slow
def test_undeclared_operands_in_fp8_are_named_and_other_maths_of_their_size_is_not():
    def wrong_scale(q, k, v):
        return ((q.float() @ k.float().mT / 7.6).softmax(-1) @ v.float()).to(q.dtype)

    assert 'declare precision="fp8"' in judged(fp8_attention, attention, heads).failures[0].explanation
    assert judged(wrong_scale, attention, heads).failures[0].explanation.endswith("the maths differs")


def test_the_emulation_is_exact_until_a_term_falls_below_13_bits():
    def total(*terms):
        a = torch.tensor([terms]).to(E4M3)
        return hopper_fp8.wgmma(a, torch.ones(len(terms), 1).to(E4M3)).item()

    assert total(256, 2**-5, -3) == 253 + 2**-5
    assert total(256, 2**-6, -(2**-7)) == 256
    assert total(256, 256, 2**-5) == 512


def scaled_product(a, b, scale_a, scale_b):
    return (a * scale_a) @ (b * scale_b)


def on_hopper(mean, dtype=FP32, precision=None, fault=lambda y: y, **style):
    def inputs(draw):
        a, b = (draw.normal(*shape, mean=mean, std=50, dtype=E4M3) for shape in ((8, 4096), (4096, 8)))
        scale_a, scale_b = (draw.uniform(*shape, low=0.01, high=0.02, dtype=FP32) for shape in ((8, 1), (1, 8)))
        return {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}

    def kernel(*operands):
        return fault(hopper_fp8.scaled_mm(*operands, FP32, **style)).to(dtype)

    return judged(kernel, scaled_product, inputs, dtype, precision=precision)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Drawn, "on_tensor_cores", True)


@pytest.mark.parametrize("mean", [0, 100])
def test_promoted_sums_of_fp8_pass_on_a_gpu_and_fast_ones_if_they_are_declared(mean, as_on_a_gpu):
    for honest in (on_hopper(mean), on_hopper(mean, precision="fast_accum", promotes_after=4096)):
        assert honest.ok and honest.rows[0].budget_used > 0.1
    assert 'declare precision="fast_accum"' in on_hopper(mean, promotes_after=4096).failures[0].explanation


def test_no_fault_hides_in_what_hopper_loses(as_on_a_gpu, unexplained):
    assert not on_hopper(0, kept=11).ok
    assert not on_hopper(0, fault=lambda y: y * 1.001).ok
    assert not on_hopper(0, precision="fast_accum", fault=lambda y: y * 1.01).ok


@pytest.mark.slow
def test_other_faults_are_not_taken_for_fast_accumulation(as_on_a_gpu):
    assert "0.998 times the truth" in on_hopper(0, fault=lambda y: y * 0.998).failures[0].explanation
    assert "fast_accum" not in on_hopper(0, fault=lambda y: y.bfloat16().float()).failures[0].explanation


@pytest.mark.slow
def test_fast_accumulation_of_a_few_values_is_not_called_other_maths(as_on_a_gpu):
    """Its error is then unlike the model's, whose operands are other ones."""
    op = NAMED["scaled_mm"].with_kernel(functools.partial(hopper_fp8.scaled_mm, promotes_after=4096))
    (row,) = compare.verify(op, suite="full", pattern="K=1040,regime=largest-fp32").failures
    assert row.explanation.startswith("its cause cannot be told")


@pytest.mark.interpreter
def test_off_a_gpu_sums_of_fp8_lose_nothing():
    assert "if it had run on a GPU" in on_hopper(0).failures[0].explanation
