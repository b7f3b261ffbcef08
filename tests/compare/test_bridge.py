import jax
import numpy as np
import pytest
import torch

from compare.budget.bridge import to_jax, to_torch

VIEWS = {
    "dense": lambda x: x,
    "columns": lambda x: x[:, 1:4],
    "steps": lambda x: x[::2],
    "transposed": lambda x: x.T,
    "expanded": lambda x: x[:1].expand(3, -1),
    "negated": lambda x: x._neg_view(),
    "leaf": lambda x: x.requires_grad_(),
    "scalar": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_view_crosses_whole_and_stays_on_its_device(view, dtype, draw, device):
    x = view(draw(dtype).normal(6, 5))
    array = to_jax(x)
    assert array.dtype == np.float64
    assert {d.platform for d in array.devices()} == {"gpu" if device == "cuda" else "cpu"}
    assert torch.equal(to_torch(array), x.detach().double())
    assert torch.equal(to_torch(to_jax(x, widen=False)), x.detach())


def test_subnormals_and_large_integers_survive_and_x64_stays_off(device):
    assert np.asarray(to_jax(torch.tensor([2.0**-140], device=device))).tolist() == [2.0**-140]
    assert np.asarray(to_jax(torch.tensor([2**40], device=device))).tolist() == [2**40]
    assert not jax.config.jax_enable_x64


def test_a_later_write_in_torch_does_not_reach_jax(device):
    x = torch.ones(64, dtype=torch.float64, device=device)
    array = to_jax(x)
    x.zero_()
    assert np.asarray(array).all()


@pytest.mark.gpu
def test_nothing_goes_through_the_host():
    x = torch.ones(2**20, device="cuda")
    with torch.profiler.profile() as profile:
        to_torch(to_jax(x))
    names = [event.name for event in profile.events()]
    assert any("DtoD" in name for name in names)
    assert not any("DtoH" in name or "HtoD" in name for name in names)
