"""The checks of scalars and of aliases that every op shares."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from torch_impl.arguments import finite_number, first_overlap, refuse_overlap, refuse_self_overlap

MEMORY = torch.zeros(1024, dtype=torch.uint8)
AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3)
VIEWS = st.tuples(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]), AXES, st.integers(0, 12))


def view_and_bytes(dtype, axes, offset):
    layout = (*zip(*axes, strict=True), offset)
    elements = torch.arange(256).as_strided(*layout).flatten().tolist()
    return MEMORY.view(dtype).as_strided(*layout), [
        i * dtype.itemsize + b for i in elements for b in range(dtype.itemsize)
    ]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(VIEWS, VIEWS)
def test_two_views_overlap_exactly_if_they_share_a_byte(first, second):
    (x, x_bytes), (y, y_bytes) = view_and_bytes(*first), view_and_bytes(*second)
    assert first_overlap(x, [None, torch.zeros(9), y]) == (2 if set(x_bytes) & set(y_bytes) else None)
    if len(set(x_bytes)) < len(x_bytes):
        with pytest.raises(ValueError, match="x: it is written in place"):
            refuse_self_overlap("x", x)


def test_the_parts_of_a_fused_projection_may_be_written():
    q, k, out = torch.zeros(2, 500, 3, 8, 64).unbind(2)
    refuse_overlap("out", out, {"q": q, "k": k})
    refuse_self_overlap("out", out.transpose(1, 2)[:, ::2])
    with pytest.raises(ValueError, match=r"out: .* must not share memory with k"):
        refuse_overlap("out", torch.from_dlpack(k[1:]), {"q": q, "k": k})


@pytest.mark.parametrize("x", [0.5, np.float32(0.5), torch.tensor(0.5), torch.tensor([0.5], dtype=torch.bfloat16)])
def test_a_scalar_may_be_of_any_type(x):
    assert finite_number("scale", x) == 0.5


@pytest.mark.parametrize("x", [float("nan"), 1e39, 10**400, "0.5", None, 1j, torch.ones(2)])
def test_anything_else_is_refused_by_name(x):
    with pytest.raises(ValueError, match="scale: expected a finite number"):
        finite_number("scale", x)


def test_no_derivative_of_a_scalar_is_dropped():
    x = torch.nn.Parameter(torch.tensor(0.5))
    with pytest.raises(NotImplementedError, match="scale: it gets no gradient"):
        finite_number("scale", x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="scale has no forward-mode derivative"):
        finite_number("scale", forward_ad.make_dual(x.detach(), x.detach()))
    with torch.no_grad():
        assert finite_number("scale", x) == 0.5
