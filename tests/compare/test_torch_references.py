"""References that are written in torch, in an `Op`: what they may do, their errors, and their budgets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import failed, judged
from torch import Tensor

import compare
from compare.budget import aten
from compare.budget.aten import table
from compare.errors import CannotJudge

BF16, FP32 = torch.bfloat16, torch.float32
pytestmark = pytest.mark.usefixtures("unexplained")


def rows(draw):
    return {"x": draw.normal(32, 64)}


def softmax(x):
    return F.softmax(x, -1, dtype=FP32).to(x.dtype)


def by_counts(x):
    counts = (x[:, :8] > 0).sum(1)
    return torch.stack([x[i, : counts[i].item() + 9].float().sum() for i in range(len(x))]).to(x.dtype)


def by_masks(x):
    y = torch.zeros_like(x)
    for sign in (-1, 1):
        if (mask := x[:, 0] * sign > 0).any():
            y[mask] = x[mask].tanh() * sign
    return y


def by_the_largest(x):
    return x / x.abs().max().item()


def variance(x: Tensor):
    return x.var(-1)


@pytest.mark.parametrize("function", [softmax, by_counts, by_masks, by_the_largest, variance])
def test_it_passes_itself_and_fails_what_is_2_percent_off(function):
    assert judged(function, function, rows, differentiable="x").counts().keys() == {"pass"}
    assert "y" in failed(judged(lambda x: 1.02 * function(x), function, rows))


def test_a_path_that_depends_on_values_is_traced_again_on_the_moved_inputs():
    def fused(factor):
        return lambda x: (by_the_largest(x.float()) * factor).to(x.dtype)

    assert "persistence" in [row.check for row in judged(fused(1), by_the_largest, rows).rows if row.status == "pass"]
    assert [row.check for row in judged(fused(1.002), by_the_largest, rows).failures] == ["persistence"]


def test_a_comparison_with_a_number_that_bf16_lacks_falls_as_in_torch():
    def flags(x):
        return torch.stack([x.masked_fill(x > 1, 0.7).eq(0.7) & (x > 1), x >= 0.7, x == 0.3])

    assert judged(flags, flags, lambda draw: {"x": draw.normal(64, 256)}).ok


def test_a_result_whose_shape_depends_on_values_is_judged():
    assert judged(lambda x: x[x > 0.5].tanh(), lambda x: torch.tanh(x[x > 0.5]), rows).ok


def test_one_that_runs_only_in_fp64_does_so():
    def mixed(draw):
        return rows(draw) | {"w": draw.normal(64, 8, dtype=FP32)}

    assert judged(lambda x, w: (x.float() @ w).to(BF16), lambda x, w: torch.mm(x, w), mixed).ok


def test_an_op_with_no_translation_is_named_with_its_line():
    def reference(x):
        return torch.special.bessel_j0(x.float()).to(x.dtype)

    line = reference.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=f"bessel_j0.* has no translation, at {__file__}:{line}"):
        judged(reference, reference, rows)


def test_its_own_exception_is_shown_and_chained():
    def reference(x: Tensor):
        raise KeyError("my own")

    with pytest.raises(ValueError, match="KeyError: 'my own'") as raised:
        judged(torch.tanh, reference, rows)
    assert isinstance(raised.value.__cause__, KeyError)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        (lambda x: Doubled.apply(x), "DoubledBackward, the backward of an autograd.Function"),
        (lambda x: torch.from_numpy(np.tanh(x.detach().float().numpy())), "takes floats out of torch with numpy"),
    ],
)
def test_what_would_give_a_wrong_truth_is_refused(reference, said):
    with pytest.raises(ValueError, match=said):
        judged(torch.tanh, reference, rows, differentiable="x")


def test_a_wrong_translation_gives_no_verdict(monkeypatch):
    entry = table.ENTRIES["sinh"]
    monkeypatch.setitem(table.ENTRIES, "sinh", entry._replace(in_jax=lambda x: jnp.sinh(x) * (1 + 1e-7)))
    with pytest.raises(CannotJudge, match="y is not the same in torch and in its translation"):
        judged(torch.sinh, lambda x: torch.sinh(x), rows, FP32)


def test_a_tensor_that_it_captures_and_writes_is_put_back():
    calls = torch.zeros(3)
    aten.record(lambda given: {"y": given["x"] * calls.add_(1)[0]}, {"x": torch.ones(2)})
    assert calls.tolist() == [0, 0, 0]


def decayed(draw, T=24):
    return {"k": draw.normal(T, 32), "v": draw.normal(T, 32), "g": -draw.uniform(T, 32) / 8}


def in_a_loop(k: Tensor, v: Tensor, g: Tensor):
    state = torch.zeros(32, 32, device=k.device)
    for t in range(len(k)):
        state = state * g[t].float().exp()[:, None] + k[t].float()[:, None] * v[t].float()
    return state


def decayed_keys(k, g):
    return k.float() * (g.float().sum(0) - g.float().cumsum(0)).exp()


def by_einsum(k: Tensor, v: Tensor, g: Tensor):
    return torch.einsum("tk,tv->kv", decayed_keys(k, g), v.float())


def by_a_sum(k: Tensor, v: Tensor, g: Tensor):
    return (decayed_keys(k, g)[:, :, None] * v.float()[:, None]).sum(0)


def by_a_scan(k, v, g):
    def step(state, x):
        return state * jnp.exp(x[2])[:, None] + x[0][:, None] * x[1], None

    return jax.lax.scan(step, jnp.zeros((32, 32)), (k, v, g))[0]


def test_how_a_reference_is_spelt_does_not_decide_the_verdict():
    def chunked(k, v, g):
        return decayed_keys(k, g).to(BF16).float().T @ v.float()

    def drops_a_token(k, v, g):
        return chunked(k[1:], v[1:], g[1:])

    spreads = []
    for reference in (in_a_loop, by_einsum, by_a_sum, by_a_scan):
        report = judged(chunked, reference, decayed, output_dtypes={"y": FP32})
        assert report.ok
        assert failed(judged(drops_a_token, reference, decayed, output_dtypes={"y": FP32})) == {"y"}
        assert failed(judged(lambda *x: 1.01 * chunked(*x), reference, decayed, output_dtypes={"y": FP32})) == {"y"}
        spreads.append(report.rows[0].relative_spread)
    assert max(spreads) < 2 * min(spreads)


def test_a_cast_of_the_result_widens_no_budget_and_one_on_the_way_allows_only_its_own_rounding():
    def spread(reference):
        return judged(lambda x: x.float().exp().to(BF16), reference, rows).rows[0].relative_spread

    assert spread(lambda x: torch.exp(x.float()).to(BF16)) == pytest.approx(spread(lambda x: jnp.exp(x)), rel=0.01)

    def rounds(x):
        return torch.exp((3 * x.float()).to(BF16).float())

    fields = {"output_dtypes": {"y": FP32}}
    assert judged(rounds, rounds, rows, **fields).ok
    assert failed(judged(lambda x: torch.exp(3.05 * x.float()), rounds, rows, **fields)) == {"y"}


def test_a_gradient_that_is_zero_in_exact_maths_is_judged():
    def attention(q, k, bias, leak=0.0):
        return (q @ (k + bias).T).softmax(-1) + leak * (bias - bias.detach()).sum()

    args = [torch.randn(*shape, generator=torch.Generator().manual_seed(1)) / 2 for shape in ((8, 16), (9, 16), (16,))]
    args = [x.requires_grad_() for x in args]
    assert compare.verify_call(attention, attention, args).counts().keys() == {"pass"}
    assert failed(compare.verify_call(lambda *x: attention(*x, leak=1e-4), attention, args)) == {"dbias"}
