"""Inputs that share memory still share it in the kernel, and are guarded all the same."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compare
from compare import Case, Op
from compare.declare import EXTRA_CHECKS
from compare.declare.aliases import copied, laid_out

pytestmark = pytest.mark.usefixtures("unexplained")


def verify(kernel, reference, draw, checks=(), **fields):
    return compare.verify(Op("op", kernel, reference, [Case("case", draw, checks=checks)], **fields))


def add(k, rest):
    return k[:, :8] * rest["v"]


def with_a_view(view):
    def draw(draw):
        k = draw.normal(6, 8 if view is None else 24)
        return {"k": k, "rest": {"v": k if view is None else view(k)}}

    return draw


@pytest.mark.parametrize(("view", "distance"), [(None, 0), (lambda k: k[:, 3:11], 12)])
def test_overlapping_inputs_overlap_in_every_check(view, distance):
    distances = []

    def kernel(k, rest):
        distances.append(rest["v"].data_ptr() - k.data_ptr())
        return add(k, rest)

    assert verify(kernel, add, with_a_view(view), EXTRA_CHECKS, differentiable=("k", "rest")).ok
    assert len(distances) > 5 and set(distances) == {distance}


def test_a_kernel_that_is_wrong_only_in_place_fails():
    def shifts(x, out):
        for i in range(1, len(x)):
            out[i] = x[i - 1]
        return out[1:]

    def in_place(draw):
        return dict.fromkeys(("x", "out"), draw.normal(6, 32))

    def apart(draw):
        return {"x": draw.normal(6, 32), "out": draw.normal(6, 32)}

    assert verify(shifts, lambda x, out: x[:-1], apart, mutates="out").ok
    assert {row.check for row in verify(shifts, lambda x, out: x[:-1], in_place, mutates="out").failures} == {
        "accuracy"
    }


def neighbours(draw):
    a, _, b = draw.normal(3, 4, 8)
    return {"a": a, "b": b}


@pytest.mark.parametrize(
    ("offset", "name", "reason"),
    [(-1, "a", "before the start"), (32, "a", "past the end"), (64, "b", "changed this input"), (96, "b", "past the")],
)
def test_a_write_through_one_input_is_laid_to_the_place_that_it_hits(offset, name, reason):
    def kernel(a, b):
        y = a + b
        a.as_strided((1,), (1,), a.storage_offset() + offset).fill_(7)
        return y

    (row,) = verify(kernel, lambda a, b: a + b, neighbours, mutates="a").failures
    assert (row.check, row.tensor) == ("memory", name) and reason in row.reason


def test_slices_that_only_interleave_still_get_other_strides():
    def draw(draw):
        a, b = draw.normal(4, 2, 8).unbind(1)
        return {"a": a, "b": b}

    def assumes_its_strides(a, b):
        return a.as_strided((4, 8), (16, 1)) + b

    assert {row.check for row in verify(assumes_its_strides, lambda a, b: a + b, draw, "layout").failures} == {"layout"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_at_an_odd_address_is_judged(dtype):
    weight = torch.frombuffer(bytearray(1 + 64 * dtype.itemsize), dtype=dtype, offset=1).copy_(torch.arange(64))

    def run(kernel):
        case = Case("case", lambda draw: {"x": weight}, dtype)
        return compare.verify(Op("op", kernel, lambda x: 2 * x, [case], differentiable="x"))

    assert run(lambda x: 2 * x).ok
    assert {row.check for row in run(lambda x: x.detach().mul_(1).add_(1) * 2 + 0 * x).failures} >= {"memory"}


_views = st.tuples(st.integers(0, 20), st.integers(1, 4), st.integers(1, 3), st.sampled_from([torch.int32, torch.int8]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(_views, min_size=1, max_size=4), st.sampled_from([copied, lambda x: laid_out(x, torch.clone)]))
def test_a_write_to_a_copy_shows_in_the_other_copies_as_it_would_in_the_originals(views, copy):
    memory = torch.arange(40, dtype=torch.int32)
    tensors = {str(i): memory.view(dtype)[start::step][:length] for i, (start, length, step, dtype) in enumerate(views)}
    copies = copy(tensors)
    copies["0"].fill_(-1)
    assert torch.equal(memory, torch.arange(40, dtype=torch.int32))
    tensors["0"].fill_(-1)
    assert all(torch.equal(copies[name], x) for name, x in tensors.items())
