"""The ready ops' quick cases catch each kind of fault that needs a certain size, regime, option or dtype."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

import compare
from compare.commands.search import fresh_choices
from compare.declare.drawn import DrawnCall
from compare.ops.ready import READY

pytestmark = pytest.mark.usefixtures("unexplained")


def attention(masked_score=-torch.inf, first_maximum=-torch.inf):
    def kernel(q, k, v, is_causal=False, scale=None):
        scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), masked_score)
        weights = (scores - scores.amax(-1, True).clamp(min=first_maximum)).exp()
        return (weights / weights.sum(-1, True) @ v.float()).to(q.dtype)

    return kernel


def low_scores_under_a_mask_in_whole_tiles(q, k, v, attn_mask=None, **options):
    o = F.scaled_dot_product_attention(q, k, v, attn_mask, **options)
    is_low = (q[:, :1] @ k[:, :1].mT).max() < -500
    return o * torch.nan if attn_mask is not None and q.shape[2] % 64 == 0 and is_low and q.itemsize == 2 else o


def in_blocks(logits, target, block=32768):
    """A block that is all masked takes -inf from -inf."""
    blocks = logits.float().split(block, 1)
    sums = torch.stack([x.amax(1) + (x - x.amax(1, True)).exp().sum(1).log() for x in blocks])
    return (sums.logsumexp(0) - logits.float().gather(1, target[:, None])[:, 0]).mean()


def first_columns_only(x, weight, eps):
    y = x.float()
    return (y * (y[:, :8192].square().sum(-1, True) / x.shape[1] + eps).rsqrt() * weight).to(x.dtype)


def no_smoothing_in_fp16(logits, target, label_smoothing=0.0, **options):
    smoothing = 0.0 if logits.dtype is torch.float16 else label_smoothing
    return F.cross_entropy(logits.float(), target, label_smoothing=smoothing, **options)


def half_tiles_lose_their_last_token(*tensors, cu_seqlens, **options):
    o, state = READY["gated_delta_rule"].kernel(*tensors, cu_seqlens=cu_seqlens, **options)
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        if (end - start) % 64 == 32 and start % 16:
            o[:, end - 1] = 0
    return o, state


def width_from_the_stride(x, weight, eps):
    y = x.float()
    return (y * (y.square().sum(-1, True) / x.stride(0) + eps).rsqrt() * weight).to(x.dtype)


FAULTS = [
    ("attention", "T=64,window=true,group=3,regime=all-scores-low-fp16", low_scores_under_a_mask_in_whole_tiles),
    ("attention", "T=64,is_causal=true,scale=0.3,regime=lowest-bf16", attention(masked_score=-1e30)),
    ("attention", "T=64,is_causal=true,scale=0.3,regime=lowest-bf16", attention(first_maximum=-1e30)),
    ("cross_entropy", "few-classes-left-fp32", in_blocks),
    ("cross_entropy", "regime=lowest-fp32", lambda x, target: F.cross_entropy(x.clamp(min=-1e30), target)),
    ("cross_entropy", "rows=64,classes=64,reduction=none,label_smoothing=0.1-fp16", no_smoothing_in_fp16),
    ("rms_norm", "width-12288-fp16", first_columns_only),
    ("rms_norm", "regime=spare-room-fp32", width_from_the_stride),
    ("swiglu", "regime=largest-fp32", lambda gate, up: F.silu(gate.clamp(max=1e30)) * up),
    ("gated_delta_rule", "regime=half-tiles-fp32", half_tiles_lose_their_last_token),
]


@pytest.mark.parametrize(("name", "case", "faulty"), FAULTS, ids=[f"{name}-{case}" for name, case, _ in FAULTS])
def test_a_quick_case_passes_honest_code_and_catches_the_fault(name, case, faulty):
    op = dataclasses.replace(READY[name], cases=[x for x in READY[name].cases if x.name == case and x.quick])
    compare.assert_matches(op, op.plain, strict=True, forward_only=True)
    assert {row.kind for row in compare.verify(op, faulty, forward_only=True).failures} & {"over_budget", "not_finite"}


@pytest.mark.parametrize("op", READY.values(), ids=READY)
def test_the_quick_suite_has_each_option_in_each_dtype_and_each_regime_with_each_option(op):
    space, quick = op.space, [case.choice for case in op.cases if case.quick and case.choice]
    for name, values in space.options.items():
        assert {(x[name], x["dtype"]) for x in quick} == set(itertools.product(values, space.dtypes))
        for value, regime in itertools.product(values, space.regimes["regime"]):
            is_there = any((x[name], x["regime"]) == (value, regime) for x in quick)
            assert is_there or not space.completed({name: value, "regime": regime}), (name, value, regime)


class Shapes(compare.Draw):
    """It draws tensors that have no memory."""

    def _empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")


@pytest.mark.parametrize("op", READY.values(), ids=READY)
def test_each_op_has_a_case_whose_judged_end_lies_past_32_bit_offsets(op):
    cases = [case for case in op.cases if case.window and not case.name.startswith("logits")]  # They are no input.
    assert cases
    for case in cases:
        drawn = DrawnCall(op, case, "meta", 0)
        drawn.inputs = case.draw(Shapes(0, "", case.dtype, "meta"))
        path, largest = max(drawn.call.tensors.items(), key=lambda item: item[1].numel())
        assert largest.numel() - drawn.windowed(drawn.call.inputs[path], largest).numel() >= 2**31


# These have tables of places, which cannot be drawn at random. test_serving_ops.py has smaller copies of their cases.
WITHOUT_TABLES = {
    name: op for name, op in READY.items() if name not in ("paged_attention", "packed_attention", "cache_write")
}


@pytest.mark.parametrize("op", WITHOUT_TABLES.values(), ids=WITHOUT_TABLES)
def test_the_window_of_each_such_case_is_right_on_a_short_axis(op):
    def shortened(case):
        def draw_inputs(draw):
            real = DrawnCall(op, case, "meta", 0)
            real.inputs = case.draw(Shapes(0, "", case.dtype, "meta"))
            ((axis, _),), tensors = case.window.items(), {}
            for path, slot in real.call.inputs.items():
                shape = [
                    3 if name == axis else min(n, 16) for name, n in itertools.zip_longest(slot.axes or (), slot.shape)
                ]
                is_float = slot.dtype.is_floating_point
                tensors[path] = (
                    -draw.uniform(*shape, dtype=slot.dtype) / 4 if is_float else draw.integers(*shape, high=4)
                )
            return real.call.with_tensors(tensors)

        return dataclasses.replace(
            case, draw=draw_inputs, quick=True, gpu_gib=0, window=dict.fromkeys(case.window, slice(-1, None))
        )

    compare.assert_matches(dataclasses.replace(op, cases=[shortened(next(x for x in op.cases if x.window))]), op.plain)


def test_a_short_search_has_each_regime_in_whole_tiles():
    space = READY["attention"].space
    choices, regimes = fresh_choices(space, 40, seed=0), set(space.regimes["regime"])
    assert {x["regime"] for x in choices if x["T"] % 64 == 0} == regimes
    assert all(map(space.allows, choices)) and len(choices) == 40
