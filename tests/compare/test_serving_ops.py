"""The ready ops that are paged, packed or fused: honest kernels pass, and a quick case catches each known fault."""

import dataclasses
import functools
import random

import fused_kernels
import jax
import numpy as np
import pytest
import serving_kernels
import torch
from helpers import to_numpy

import compare
from compare.declare.calling import invoke
from compare.declare.drawn import Drawn
from compare.declare.tree import tensors_in
from compare.ops.ready import READY

pytestmark = pytest.mark.usefixtures("unexplained")

KERNELS = {
    "linear_cross_entropy": (fused_kernels.HONEST_LOSSES, fused_kernels.WRONG_LOSSES),
    "causal_conv1d": (fused_kernels.HONEST_CONVS, fused_kernels.WRONG_CONVS),
    "paged_attention": (serving_kernels.HONEST_PAGED, serving_kernels.WRONG_PAGED),
    "packed_attention": (serving_kernels.HONEST_PACKED, serving_kernels.WRONG_PACKED),
    "cache_write": (serving_kernels.HONEST_WRITES, serving_kernels.WRONG_WRITES),
    "fused_add_rms_norm": (serving_kernels.HONEST_NORMS, serving_kernels.WRONG_NORMS),
}
OF_THE_MATHS = {"over_budget", "not_finite", "not_equal"}


def with_quick_case(name, case):
    (found,) = (x for x in READY[name].cases if x.name == case and x.quick)
    return dataclasses.replace(READY[name], cases=[found])


def faults():
    """CI has time for the faults that share the first two cases of each op."""
    for name, (_, wrong) in KERNELS.items():
        cheap = list(dict.fromkeys(case for case, _ in wrong.values()))[:2]
        for fault, (case, kernel) in wrong.items():
            marks = () if case in cheap else pytest.mark.slow
            yield pytest.param(name, case, kernel, id=f"{name}-{fault}", marks=marks)


@pytest.mark.parametrize(("name", "case", "kernel"), faults())
def test_a_quick_case_catches_the_fault_and_passes_the_same_code_without_it(name, case, kernel):
    op = with_quick_case(name, case)
    assert {row.kind for row in compare.verify(op, kernel).failures} & OF_THE_MATHS
    without_further_checks = dataclasses.replace(op, cases=[dataclasses.replace(op.cases[0], checks=())])
    compare.assert_matches(without_further_checks, next(iter(KERNELS[name][0].values())))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_honest_kernels_in_each_style_pass_the_quick_suite(name):
    for kernel in (None, READY[name].plain, *KERNELS[name][0].values()):
        report = compare.assert_matches(name, kernel)
        assert not [row for row in report.rows if row.status == "inconclusive"]


@pytest.mark.parametrize(
    ("name", "style", "case"),
    [
        ("paged_attention", "flash-attention", "queries=several,return_lse=true,regime=empty-fp32"),
        ("paged_attention", "flashinfer", "window=true-fp32"),
        ("packed_attention", "one-masked-call", "T=15,group=2-fp32"),
        ("linear_cross_entropy", "eager", "usual-fp32"),
        ("fused_add_rms_norm", "eager", "usual-fp32"),
    ],
)
def test_another_librarys_signature_needs_no_glue(name, style, case):
    compare.assert_matches(name, KERNELS[name][0][style], pattern=case, strict=True)


@pytest.mark.parametrize("style", ["in-place", "returning-its-inputs"])
def test_a_norm_that_is_written_in_place_has_both_results_judged_and_no_backward(style):
    report = compare.verify("fused_add_rms_norm", serving_kernels.HONEST_NORMS[style], pattern="usual-fp32")
    rows = {(row.check, row.tensor): row.status for row in report.rows if row.check in ("accuracy", "gradients")}
    assert rows == {("accuracy", "y"): "pass", ("accuracy", "sum"): "pass", ("gradients", ""): "unsupported"}


@pytest.mark.parametrize(
    ("name", "kernel", "case", "reason"),
    [
        ("paged_attention", lambda q, k, v, table, lengths: q, "gpt-oss-bf16", "has no argument `window_size`"),
        ("paged_attention", lambda q, k, v, table, lengths: q, "deepseek-mla-bf16", "as wide as the keys"),
        ("paged_attention", serving_kernels.as_flashinfer, "deepseek-mla-bf16", "has no argument `head_dim_v`"),
        ("packed_attention", serving_kernels.as_one_masked_call, "bottom-right-bf16", "has no argument `cu_seqlens_q`"),
    ],
)
def test_a_kernel_that_cannot_be_told_of_an_option_has_refused_it(name, kernel, case, reason):
    report = compare.verify(name, kernel, pattern=case)
    assert report.exit_status == 3 and all(row.kind == "refused" and reason in row.reason for row in report.rows)


def test_a_parameter_that_nothing_stands_for_is_named():
    with pytest.raises(ValueError, match="the kernel needs `workspace`"):
        compare.verify("paged_attention", lambda q, k_cache, v_cache, block_table, seq_lens, workspace: q)

    def with_a_default(x, residual, weight, eps, offset=0.0):
        return READY["fused_add_rms_norm"].plain(x, residual, weight + offset, eps)

    report = compare.verify("fused_add_rms_norm", with_a_default, pattern="usual-fp32")
    assert [row.unset for row in report.rows if row.unset] == [["offset"]]


def test_known_names_may_come_in_any_order_and_the_others_take_what_is_left():
    seen = {}

    def kernel(slots, a, value_cache, b, c, *, k_scale: float, kv_cache_dtype="fp8", page_size=0, block_size=128):
        seen.update(locals())

    key, value, keys, values, slots = (
        torch.ones(1, 1, 4),
        torch.ones(1, 1, 4),
        *torch.ones(2, 3, 5, 1, 4),
        torch.ones(1),
    )
    READY["cache_write"].with_kernel(kernel).kernel(key, value, keys, values, slots)
    tensors = {"a": key, "b": value, "c": keys, "value_cache": values, "slots": slots}
    assert all(seen[name] is x for name, x in tensors.items())
    assert [seen[name] for name in ("k_scale", "kv_cache_dtype", "page_size", "block_size")] == [1.0, "auto", 5, 128]
    assert type(seen["k_scale"]) is float


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("linear_cross_entropy", "bias=true,label_smoothing=0.1,softcap=4.0-fp32"),
        ("packed_attention", "T=15,D=8,keys=more-or-fewer,group=2,window=true,softcap=2.0-fp32"),
        ("fused_add_rms_norm", "usual-fp32"),
    ],
)
def test_the_form_that_has_a_kernels_roundings_has_the_references_maths_and_gradients(name, case):
    op = READY[name]
    inputs = to_numpy(Drawn(op, op.case(case), "cpu", 0).inputs)
    floats = {key: inputs[key] for key in op.differentiable}

    def results(form, floats):
        def total(floats):
            return sum(jax.numpy.sin(y).sum() for y in jax.tree.leaves(invoke(form, op.reference, arrays | floats)))

        arrays = {key: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for key, x in inputs.items()}
        return jax.tree.leaves(jax.jit(jax.value_and_grad(total))(floats))

    with jax.enable_x64(True):
        for got, truth in zip(results(op.kernel_form, floats), results(op.reference, floats), strict=True):
            np.testing.assert_allclose(got, truth, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "smaller", "wraps"),
    [
        ("paged_attention", {"pages": 128}, "block_table"),
        pytest.param("cache_write", {"pages": 128}, "slot_mapping", marks=pytest.mark.slow),
        pytest.param("packed_attention", {"sequences": 2}, None, marks=pytest.mark.slow),
    ],
)
def test_the_case_past_32_bits_judges_the_far_end_of_a_smaller_copy(name, smaller, wraps):
    (case,) = (case for case in READY[name].cases if case.window)
    case = dataclasses.replace(case, draw=functools.partial(case.draw, **smaller), quick=True, gpu_gib=0)
    op = dataclasses.replace(READY[name], cases=[case])
    compare.assert_matches(op, strict=True)
    if wraps:

        def with_offsets_that_wrap(*args):
            index = list(Drawn(op, case, "cpu", 0).inputs).index(wraps)
            return op.plain(*args[:index], args[index] % 64, *args[index + 1 :])

        assert compare.verify(op, with_offsets_that_wrap).failures


@pytest.mark.parametrize("name", KERNELS)
def test_any_choice_of_the_space_draws_inputs_on_which_two_honest_kernels_agree(name):
    op, generator = READY[name], random.Random(0)
    other = op.with_kernel(next(iter(KERNELS[name][0].values())))
    for choice in (op.space.drawn(generator) | {"dtype": torch.float32} for _ in range(25)):
        first, second = (
            tensors_in([invoke(kernel, op.reference, Drawn(op, op.space.case(choice), "cpu", 0).inputs)])
            for kernel in (op.kernel, other.kernel)
        )
        for got, truth in zip(first.values(), second.values(), strict=True):
            got, truth = (x.double().nan_to_num(7, 8, 9) for x in (got, truth))
            assert (got - truth).norm() <= 2e-3 * truth.norm(), choice
