"""One plan serves every length, and never one that it is wrong for."""

import dataclasses
import operator
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from compare.ops.moe_lora import MoeInputs
from torch_impl import moe_lora, plan
from torch_impl.binding import for_any_length
from torch_impl.lengths import Length, text_of, value_of
from torch_impl.moe_lora import runs

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
OPERATIONS = [*ARITHMETIC, lambda a, b: b - a, lambda a, b: -a, lambda a, b: int(a), lambda a, b: a.bit_length()]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    steps=st.lists(st.tuples(st.sampled_from(OPERATIONS), st.sampled_from([1, 2, 3, 16, 48, -4, "n"])), max_size=5),
    first=st.integers(1, 100),
)
def test_a_length_is_right_for_every_value_that_meets_its_conditions(steps, first):
    def compute(n):
        x = n
        for operation, operand in steps:
            x = operation(x, n if operand == "n" else operand)
        return x

    conditions = {}
    result = compute(Length(first, "n", 1, conditions))
    assert value_of(result) == compute(first)
    served = [n for n in range(1, 101) if all(eval(text, {"n": n}) for text in conditions)]
    assert first in served
    for n in served:
        assert eval(text_of(result), {"n": n}) == compute(n)
        assert not isinstance(result, Length) or compute(n) % result.divisor == 0


def test_a_kernel_is_compiled_only_for_what_a_length_always_is():
    kernel = mock.Mock(params=[mock.Mock(is_constexpr=name == "BLOCK") for name in ("view", "n", "BLOCK")])
    for parameter, name in zip(kernel.params, ("view", "n", "BLOCK"), strict=True):
        parameter.name = name
    for value in (1, 32):
        conditions = {}
        n = Length(value, "n", 1, conditions)
        found = for_any_length(kernel, {"view": (None, 32 * n, 2**31 * n), "n": n})
        assert found["n"] != 1 and found["n"] % 16 and found["view"][1] % 16 == 0 and found["view"][2] >= 2**31
        assert [all(eval(text, {"n": other}) for text in conditions) for other in (7, 2**26)] == [True, False]
        assert for_any_length(kernel, {"BLOCK": n}) == {"BLOCK": value} and f"n == {value}" in conditions


@triton.jit
def _copy_kernel(x, out, batch_stride, T):
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0) // T * batch_stride + tl.program_id(0) % T))


def _copy(buffers, options):
    (x,), (B, T) = buffers, buffers[0].shape
    if T > 20:
        raise ValueError("too long")
    x.plan.launch(_copy_kernel, B * T, x, out := x.new_empty((B, T)), x.stride(0), T)
    return [out]


def test_a_plan_fits_other_lengths_and_their_strides_and_nothing_else(device):
    def rows(B, T):
        return torch.arange(B * T, device=device, dtype=torch.float32).view(B, T)

    planned = plan.plan_for(_copy, [rows(2, 16)], None, {0: (1,)})
    for x in (rows(2, 1), rows(2, 5), rows(2, 40)[:, :7]):
        assert planned.fits([x]) and torch.equal(planned.run([x])[0], x)
    for x in (rows(3, 16), rows(2, 0), rows(2, 21), rows(16, 2).T):
        assert not planned.fits([x])


@pytest.mark.parametrize("index", [1, -1, (None, 0), (slice(None), slice(1, 3)), (0, slice(2, None), None)], ids=str)
def test_a_view_of_a_buffer_is_that_of_its_tensor(device, index):
    seen = []

    def planner(buffers, options):
        buffers[0].plan.call(seen.append, buffers[0][index])
        return []

    first, later = (torch.randn(3, T, 2, device=device) for T in (4, 9))
    planned = plan.plan_for(planner, [first], None, {0: (1,)})
    assert planned.fits([later]) and planned.run([later]) == []
    assert torch.equal(seen[0], later[index])


def test_moe_lora_plans_each_pass_once_for_all_lengths(draw):
    sizes, kept = MoeInputs(T=0, E=3, H=24, I=40, k=2, r=3), {}

    def first_plan(planner, tensors, *args, **kwargs):
        if planner not in kept:
            kept[planner] = plan.plan_for(planner, tensors, *args, **kwargs)
        assert kept[planner].fits(tensors)
        return kept[planner]

    def both_passes(x):
        leaves = [x[name].requires_grad_() for name in ("input_data", "weights", "up_proj", "down_lora_b")]
        return [y := moe_lora(**x), *torch.autograd.grad(y, leaves, y.detach())]

    for T in (16, 5, 37):
        x = dataclasses.replace(sizes, T=T)(draw())
        with mock.patch.object(runs, "plan_for", first_plan):
            reused = both_passes(x)
        assert all(map(torch.equal, reused, both_passes(x)))
