"""The quantising ops: honest kernels in several styles pass their quick cases, and known faults do not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quantized_kernels import HONEST, quantize_fp8, sample, scaled_mm, styled, topk_router

import compare
from compare.budget.chances import Draws
from compare.checks.runner import exam_for, examine
from compare.ops.quantized import QUANTIZED
from compare.ops.quantized.sampler import chances
from jax_ref import quantized as reference

# By op and by quick case, the faults that it must catch. The first case of each op is tried by default.
FAULTS = {
    "quantize_fp8": {
        "regime=ties-fp32": ("ties away from zero", "truncates", "the range of fnuz"),
        "three-groups-bf16": ("no abs", "scale in the input's dtype", "rounds twice", "scales by column"),
        "regime=wide-range-fp32": ("flushes subnormals",),
        "regime=zeros-fp32": ("no floor", "floor on the scale", "a scale of 0 for zeros", "a scale of 1 for zeros"),
        "regime=small-fp32": ("floor of 1e-4", "no floor but for zeros", "adds the floor"),
        "width=1100,group_size=32,regime=zero-groups-fp32": ("pads with ones",),
    },
    "quantize_mxfp4": {
        "regime=on-a-step-fp32": ("largest in bf16", "ceil of log2", "another rule", "wraps at 7"),
        "regime=ties-fp32": ("ties away from zero", "ties towards zero", "truncates", "nibbles swapped"),
        "regime=zero-groups-fp32": ("NaN for zeros",),
        "regime=small-fp32": ("floor of 1e-8",),
    },
    "quantize_nvfp4": {
        "regime=small-groups-fp32": ("subnormal scales flushed", "scale truncated", "unrounded scale"),
        "regime=ties-fp32": ("ties away from zero", "ties towards zero", "nibbles swapped"),
        "regime=saturated-fp32": ("scale overflows", "wraps at 7"),
    },
    "topk_router": {
        "regime=one-winner-fp32": ("no shift", "taken ones become 0", "gradient only to the chosen", "raw logits"),
        "qwen3-bf16": ("softmax in the input's dtype", "first of equals", "sum without a gradient", "sum plus 1e-6"),
        "qwen3-fp32": ("ranks in bf16", "weights through bf16"),
        "1024-experts-bf16": ("only 512 experts", "always renormalizes"),
        "regime=far-below-zero-fp32": ("padded with zeros",),
        "regime=lowest-fp32": ("padded with -1e30",),
    },
    "scaled_mm": {
        "K=300,N=259,scaling=block,bias=true,calls=edited-fp32": (
            *("scales in bf16", "the first block's scale", "blocks of equal length"),
            *("drops the ragged end", "a bias for each split"),
        ),
        "regime=subnormal-fp32": ("flushes subnormals",),
        "from-7168-bf16": ("splits summed in the result's dtype",),
    },
    "gptq_matmul": {
        "regime=signed-scales-fp32": (
            *("unsigned scales", "the top nibble keeps its sign"),
            *("zero points plus 1", "wraps below zero"),
        ),
        "M=1,zero_points=false,calls=edited-fp32": ("7 without zero points",),
        "M=70,N=192,group_size=32,calls=edited-fp32": ("one scale for each tile of 128",),
        "M=64,K=32,N=64,group_size=-1,regime=largest-fp16": ("rounds each group's sum",),
    },
    "awq_matmul": {"usual-fp32": ("zero points in order",)},
    "sample": {
        "few-tokens-fp32": (
            *("too cold", "loses the last token", "one more than k", "one fewer than k", "the first row's k"),
            *("p of the whole", "drops the token that crosses p", "does not renormalize"),
            *("one seed for every call", "one number for all rows"),
        ),
        "regime=ties-fp32": ("drops the ties at k",),
        "regime=large-k-fp32": ("at most 64",),
        "regime=far-from-zero-fp32": ("no shift",),
    },
}


def statuses(exam, kernel):
    """The exam keeps its budgets from one kernel to the next."""
    exam.trial.restart(QUANTIZED[exam.trial.op.name].with_kernel(kernel))
    exam.trial.explains = False
    return {row.status for row in examine(exam)} - {"info"}


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(name, case, marks=[pytest.mark.slow] if index else [])
        for name, cases in FAULTS.items()
        for index, case in enumerate(cases)
    ],
)
def test_a_quick_case_passes_honest_styles_and_catches_known_faults(name, case, device):
    op = QUANTIZED[name]
    exam = exam_for(op, next(each for each in op.cases if each.quick and each.name == case), device, 0)
    for kernel in (op.plain, *(styled(name, style) for style in HONEST[name])):
        assert statuses(exam, kernel) == {"pass"}
    assert [style for style in FAULTS[name][case] if "fail" not in statuses(exam, styled(name, style))] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_the_plain_kernel_passes_the_whole_quick_suite(name):
    compare.assert_matches(name, QUANTIZED[name].plain, seed=1, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_the_case_past_2_to_the_31_is_declared_rightly_as_far_as_small_inputs_show(name, monkeypatch):
    monkeypatch.setattr("compare.ops.quantized.groups._ELEMENTS_AT_ONCE", 2048)
    op = QUANTIZED[name]
    huge = next(case for case in op.cases if case.window)
    small = dataclasses.replace(huge, draw=op.cases[0].draw, gpu_gib=0, quick=True)
    compare.assert_matches(dataclasses.replace(op, cases=[small]), op.plain, strict=True)


def test_each_rule_for_the_scales_of_mxfp4_steps_up_where_it_should():
    x = np.zeros((6, 32))
    x[:, 3] = -np.array([4, 6, 6.03125, 6.96875, 7, 7.96875]) / 16
    rules = (reference.quantize_mxfp4, reference.quantize_mxfp4_even, reference.quantize_mxfp4_rceil)
    with jax.enable_x64(True):
        exponents = [(jax.jit(rule)(jnp.asarray(x))[1][:, 0] - 127 + 4).tolist() for rule in rules]
    assert exponents == [[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1]]


def test_a_quantiser_that_takes_only_whole_groups_passes_in_part():
    def whole_groups(x, group_size):
        return quantize_fp8(x.view(-1, x.shape[-1] // group_size * group_size), group_size, "usual")

    report = compare.verify("quantize_fp8", whole_groups, pattern="rows=1,width=300-fp32")
    assert report.ok and report.partial


def test_other_spellings_are_called_as_they_expect():
    def block_gemm(A, B, As, Bs, block_size, output_dtype=torch.float16):
        assert B.is_contiguous() and Bs.is_contiguous() and block_size == [128, 128]
        return scaled_mm(A, B.T, As, Bs.T, out_dtype=output_dtype)

    def router(gating_output, topk, norm_topk_prob=True):
        return topk_router(gating_output, topk, norm_topk_prob, "usual")

    def from_probs(probs, top_k, top_p, seed=0):
        torch.manual_seed(seed)
        return sample(probs.log(), top_k, top_p, "usual")

    compare.assert_matches("scaled_mm", block_gemm, pattern="scaling=block-fp32", strict=True)
    compare.assert_matches("topk_router", router, pattern="regime=one-winner-fp32", strict=True)
    compare.assert_matches("sample", from_probs, pattern="few-tokens-fp32", strict=True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([1e-6, 0.25, 0.5, 0.9, 1]))
def test_the_bounds_hold_each_way_to_cut_through_ties(seed, k, p):
    logits = torch.randint(0, 4, (12,), generator=torch.Generator().manual_seed(seed)).double()
    least, most = (
        x[0] for x in chances({"logits": logits[None], "top_k": torch.tensor([k]), "top_p": torch.tensor([p])})
    )
    probs, order = logits.softmax(0), logits.argsort(descending=True)
    for of_k in (k, int((logits >= logits[order[k - 1]]).sum())):
        best = probs[order[:of_k]]
        kept = order[: int((best.cumsum(0) - best < p * best.sum()).sum())]
        for ids in (kept, (logits >= logits[kept[-1]]).nonzero()[:, 0]):
            own = torch.zeros_like(probs).index_copy(0, ids, probs[ids] / probs[ids].sum())
            assert ((least <= own + 1e-12) & (own <= most + 1e-12)).all()


def test_draws_pass_by_their_chances_and_fail_a_few_percent_off():
    generator = torch.Generator().manual_seed(0)
    probs = torch.rand(64, 8, generator=generator).double().softmax(-1)

    def departures(by):
        return Draws(torch.multinomial(by, 128, True, generator=generator).T, probs, probs).departures()

    assert [departures(probs) for _ in range(5)] == [[]] * 5
    assert "how often it draws the lower ids" in departures(probs * torch.tensor([1.25] * 4 + [1] * 4))
    assert Draws(torch.tensor([[1, 8]]), probs[:2], probs[:2]).first_impossible() == (1, 8)


def test_chances_of_the_wrong_shape_are_a_wrong_declaration():
    op = QUANTIZED["sample"]
    case = dataclasses.replace(op.case("few-tokens-fp32"), chances=lambda inputs: (inputs["top_p"],) * 2)
    with pytest.raises(ValueError, match="expected `chances` to give two tensors of shape"):
        compare.verify(dataclasses.replace(op, cases=[case]))
