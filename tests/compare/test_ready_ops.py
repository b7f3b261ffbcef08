"""The ready ops: their references agree with torch's, and their quick cases catch the usual faults."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from helpers import to_numpy

import compare
from compare.cli import main
from compare.declare.calling import by_output, invoke
from compare.declare.drawn import Drawn
from compare.declare.tree import tensors_in
from compare.ops import OPS
from compare.ops.ready import READY


def test_they_are_listed_but_not_in_the_default_run():
    listed = {line.split()[0] for line in CliRunner().invoke(main, ["list"]).output.splitlines()}
    assert {*READY, "attention", "causal_conv1d", "adamw", "lion", "muon", "adafactor"} <= listed - set(OPS)


# test_serving_ops.py holds the other ops' references to torch.
DENSE = {name: op for name, op in READY.items() if op.reference.__module__ == "jax_ref.ready"}


@pytest.mark.parametrize("op", DENSE.values(), ids=DENSE)
def test_each_reference_agrees_with_torch_on_every_small_case(op):
    for case in (case for case in op.cases if case.dtype is torch.float32 and not (case.gpu_gib or case.choice)):
        inputs = Drawn(op, case, "cpu", 0).inputs
        arrays = to_numpy(inputs) | {name: tuple(inputs[name].tolist()) for name in op.static if name in inputs}
        with jax.enable_x64(True):
            arrays = {name: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}
            truths = by_output(op.outputs, invoke(op.reference, op.reference, arrays))
        for name, got in tensors_in(by_output(op.outputs, invoke(op.kernel, op.reference, inputs))).items():
            truth = np.asarray(truths[name])
            assert np.linalg.norm(to_numpy(got) - truth) < 1e-4 * np.linalg.norm(truth), (case.name, name)


def leaky_window(q, k, v, is_causal=False, window_size=None):
    wider = {"window_size": (window_size[0] + 1, window_size[1])} if window_size else {}
    return READY["attention"].kernel(q, k, v, is_causal=is_causal, **wider)


def heads_tiled(q, k, v, enable_gqa=False, **options):
    return F.scaled_dot_product_attention(q, *(x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v)), **options)


def one_pass_variance(x, weight, bias, eps):
    y = x.float()
    mean = y.mean(-1, True)
    return ((y - mean) * ((y * y).mean(-1, True) - mean * mean + eps).rsqrt() * weight + bias).to(x.dtype)


def smoothed_over_the_others(logits, target, label_smoothing=0.0):
    return F.cross_entropy(logits, target, label_smoothing=label_smoothing * logits.shape[1] / (logits.shape[1] - 1))


FAULTS = [
    ("attention", "window-bf16", leaky_window),
    ("attention", "grouped-bf16", heads_tiled),
    ("rms_norm", "small-fp32", lambda x, w, eps: x / (x.square().mean(-1, True).sqrt() + eps) * w),
    ("rms_norm", "large-fp16", lambda x, w, eps: x * (x.square().mean(-1, True) + eps).rsqrt() * w),
    ("layer_norm", "offset-fp32", one_pass_variance),
    ("swiglu", "saturated-fp16", lambda a, b: (a * a.float().exp() / (1 + a.float().exp()) * b).to(a.dtype)),
    ("cross_entropy", "mean-bf16", lambda x, t: F.cross_entropy(x, t, reduction="sum") / len(t)),
    ("cross_entropy", "smoothed-fp32", smoothed_over_the_others),
    ("rope", "own-positions-fp16", lambda q, k, cos, sin: READY["rope"].kernel(q, k, cos[:1], sin[:1])),
    ("matmul", "long-sum-bf16", lambda a, b: sum(x @ y for x, y in zip(a.split(256, 1), b.split(256), strict=True))),
    ("gated_delta_rule", "no-state-fp16", lambda *x, scale: READY["gated_delta_rule"].kernel(*x)),
]


@pytest.mark.parametrize(("name", "case", "faulty"), FAULTS, ids=[f"{name}-{case}" for name, case, _ in FAULTS])
def test_a_quick_case_passes_honest_code_and_catches_a_usual_fault(name, case, faulty):
    op = dataclasses.replace(READY[name], cases=[x for x in READY[name].cases if x.name == case and x.quick])
    compare.assert_matches(op, op.plain, strict=True)
    assert {row.kind for row in compare.verify(op, faulty, forward_only=True).failures} & {"over_budget", "not_finite"}


@pytest.mark.slow
def test_a_chunked_delta_rule_may_round_as_chunks_do_and_the_report_says_when_it_needed_to():
    """Under a saturated decay, the differences of running sums cost the gate's gradient most of its digits."""
    op, options = READY["gated_delta_rule"], {"suite": "full", "pattern": "regime=saturated-decay-fp32"}
    (alarm,) = compare.verify(dataclasses.replace(op, chunked=None), **options).failures
    report = compare.verify(op, **options)
    levels = {row.tensor: row.precision for row in report.rows if row.check in ("accuracy", "gradients")}
    assert (alarm.tensor, report.failures, levels.pop("dg"), set(levels.values())) == ("dg", [], "chunked", {"fused"})


def test_the_delta_rule_in_chunks_is_the_recurrence():
    op = READY["gated_delta_rule"]
    inputs = Drawn(op, op.case("packed-fp32"), "cpu", 0).inputs
    arrays = to_numpy(inputs) | {"cu_seqlens": tuple(inputs["cu_seqlens"].tolist())}
    with jax.enable_x64(True):
        for got, truth in zip(op.chunked(**arrays), op.reference(**arrays), strict=True):
            np.testing.assert_allclose(got, truth, atol=1e-12)


def test_a_kernel_that_lacks_an_option_has_refused_the_case_and_torchs_own_signatures_work():
    (row,) = compare.verify("attention", lambda q, k, v, is_causal: q, pattern="grouped-bf16").rows
    assert (row.status, row.reason) == ("unsupported", "the kernel has no argument `enable_gqa`")
    assert compare.verify("rms_norm", "torch.nn.functional:rms_norm", pattern="power-of-two").ok


@pytest.mark.interpreter
def test_a_released_in_place_triton_kernel_needs_no_adapter():
    pytest.importorskip("liger_kernel")
    assert compare.verify("swiglu", "liger_kernel.transformers.functional:liger_swiglu", pattern="bf16", strict=True).ok


def test_a_backward_may_compute_the_scores_again_but_not_from_a_logsumexp_that_has_lost_digits(device):
    def with_a_narrow_logsumexp(query, key, value, attn_mask, scale):
        scores = (query @ key.mT * scale).masked_fill(~attn_mask, -torch.inf)
        kept = scores.logsumexp(-1, keepdim=True)
        rebuilt = (scores - kept * (1 + 2.0**-17)).exp().detach() @ value
        return scores.softmax(-1) @ value.detach() + (rebuilt - rebuilt.detach())

    options = {"pattern": "T=64,scale=0.3,window=true,regime=sharp-fp32", "device": device}
    assert compare.verify("attention", **options).ok
    assert [row.tensor for row in compare.verify("attention", with_a_narrow_logsumexp, **options).failures] == [
        "dvalue"
    ]
