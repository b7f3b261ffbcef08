"""Each translated op against torch itself in fp64: its results, and its gradients."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from compare.budget import aten
from compare.budget.aten import table
from compare.budget.aten.loops import find_loops
from compare.budget.bridge import in_fp64_on, to_jax, to_torch

IDS = torch.tensor([2, 0, 3, 2])
INDEX = torch.tensor([[2, 0, 1], [1, 1, 3]])


def volume(x):
    return torch.stack([x, x.flip(0) * 1.1, x.roll(1, 1) * 0.9]).repeat(2, 2, 1, 1, 1).cumsum(0).cumsum(1)


def square(x):
    return x[:, :4] @ x[:, :4].T + 4 * torch.eye(4, dtype=x.dtype)


def integers(x):
    return (9 * x).to(torch.int32)


def unary(names, domain=lambda x: x):
    return {name: lambda x, y, name=name: getattr(torch, name)(domain(x)) for name in names.split()}


def writes_through_views(x, y):
    z = x.clone()
    row, column = z[1], z[:, 2]
    z[::2, 1:4] = y[:2, :3]
    column.mul_(y[3, :4])
    z.T.diagonal().add_(1)
    out = torch.zeros_like(x)
    torch.add(y.detach()[0], y.detach()[1], alpha=2, out=out[3])
    return z, out, row, z.unfold(1, 3, 2), z.expand(2, -1, -1)


def branches_on_values(x, y):
    out = torch.zeros_like(x)
    for row, count in enumerate((y > 0).sum(1).tolist()):
        if x[row, 0] > 0:
            out[row, :count] = x[row, :count] * y.abs().max().item()
    out[x < -1] = 7
    out[y > 0.5] += x[y > 0.5]
    return out, x.masked_select(y > 0), x.masked_scatter(y > 0, y)


def stops_gradients(x, y):
    with torch.no_grad():
        frozen = x * y
    return x * x.detach() + frozen * y + y.data * x + (x.round() - x).detach()


def recurrence(x, y):
    state, kept, buffer, total = torch.zeros(6, dtype=x.dtype), [], torch.zeros(12, 6, dtype=x.dtype), x.new_zeros(3, 6)
    for t in range(12):
        state = state * y[3 - t % 4].sigmoid() + x[t % 4] * (t + 1)
        buffer[11 - t] = state.tanh()
        total[t // 4] += state
        kept.append(state[None])
    return torch.cat(kept), torch.stack(kept, 2), buffer, total, state


def batch_norm(x, y):
    mean, variance = torch.zeros(6, dtype=x.dtype), torch.ones(6, dtype=x.dtype)
    return F.batch_norm(x, mean, variance, y[0], y[1], training=True), mean, variance


FUNCTIONS = {
    **unary("abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor neg relu round sigmoid sign sin sinh tan tanh"),
    **unary("trunc isinf isnan signbit logical_not frexp argmax argmin max min sum prod mean var nonzero"),
    **unary("acos asin atanh erfinv", lambda x: x / 4),
    **unary("acosh digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt", lambda x: x * x + 1.1),
    **{
        name: getattr(torch, name)
        for name in """add sub rsub mul div atan2 copysign logaddexp maximum minimum fmod remainder eq ne lt le gt ge
        logical_and logical_or logical_xor clamp_min clamp_max""".split()
    },
    "without derivatives": lambda x, y: (x.detach().nextafter(y.detach()), x.detach() // y.detach()),
    "powers": lambda x, y: (x**2, x**3.0, x.abs() ** 1.5, 2**x, x.abs() ** y, x**-1),
    "divisions": lambda x, y: [
        torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc") for a, b in ((x, y), (integers(x), 4))
    ],
    "integers with floats": lambda x, y: (
        integers(x) * y,
        (x > 0) * y,
        integers(x) % 4,
        (x > 0).sum(0),
        integers(x) / 4,
    ),
    "bits": lambda x, y: (
        (integers(x) & 6 | integers(y) ^ 3) << 2,
        ~integers(x) >> 1,
        integers(x).bitwise_left_shift(1).bitwise_right_shift(2),
        integers(x).to(torch.int8) & 0x70,
        x.detach().view(torch.int32)[:, 1::2] >> 20,
    ),
    "fp8": lambda x, y: (40 * x.detach()).to(torch.float8_e4m3fn).double(),
    "selections": lambda x, y: (torch.where(x > 0, x, y), x.clamp(-0.5, 0.7), x.masked_fill(y > 0, 2), x.tril(1)),
    "activations": lambda x, y: [
        f(torch.cat([x, 0 * x, 900 * x])) for f in (F.softplus, F.logsigmoid, F.silu, F.gelu, F.mish, F.relu)
    ],
    "along axes": lambda x, y: (
        *(f(x, 1) for f in (torch.amax, torch.amin, torch.max, torch.min, torch.cumsum, torch.cumprod, torch.std)),
        *(f(x, -1) for f in (torch.softmax, torch.log_softmax, torch.logsumexp, torch.logcumsumexp)),
        (x > 0).any(0),
        (x > -1).all(1, keepdim=True),
    ),
    "norms": lambda x, y: (
        [torch.cat([x, 0 * x]).norm(p, 1) for p in (2, 3)] + [x.norm(p, 0) for p in (0, 1, torch.inf)]
    ),
    "rankings": lambda x, y: (x.sort(0), x.sort(descending=True), x.topk(2), x.topk(3, 0, largest=False)),
    "order statistics": lambda x, y: (x.median(), x.median(1), x.kthvalue(2, 0), x.cummax(1), x.cummin(-2)),
    "distances": lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, 1)),
    "moves": lambda x, y: (x.flip(0), x.repeat(2, 1), F.pad(x, (1, -2, 0, 1), value=3), torch.cat([x, y], 1)),
    "indexing": lambda x, y: (
        x[IDS],
        x[IDS[:, None], IDS - 4],
        x.gather(1, INDEX),
        F.embedding(IDS, x, padding_idx=2),
        x.index_add(0, IDS, y),
        x.index_put((IDS[:3],), y[0]),
    ),
    "scatters": lambda x, y: (
        x.scatter(1, INDEX[:1], y[:1, :3]),
        x.scatter(1, INDEX, 2.0),
        x.scatter_add(1, INDEX, y[:2, :3]),
        *(
            x.scatter_reduce(1, INDEX, y[:2, :3], how, include_self=own)
            for how in ("sum", "mean", "amax")
            for own in (False, True)
        ),
    ),
    "products": lambda x, y: (
        x @ y.T,
        x[None] @ y.T[None].clone(),
        x @ y[0],
        x[0] @ y[0],
        torch.addmm(y[0, :4], x, y.T, beta=2, alpha=3),
        torch.baddbmm(y[0, :4], x[None], y.T[None]),
        torch.addmv(y[0, :4], x, y[1]),
        (x[:, None] * y).sum(-1),
        (x[:, :, None] * y[:, None]).sum(0, keepdim=True),
        torch._int_mm(integers(x).to(torch.int8), integers(y).T.to(torch.int8)),
    ),
    "solves": lambda x, y: (
        torch.linalg.solve(square(x), y),
        torch.linalg.solve(square(x), y[:, 0]),
        torch.linalg.inv(square(x)),
        torch.linalg.cholesky(square(x)),
        torch.linalg.solve_triangular(square(x), y, upper=False, unitriangular=True),
    ),
    "complex": lambda x, y: (
        torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2)) * torch.polar(y[:, :3].abs(), y[:, 3:]).conj()),
        torch.fft.irfft(torch.fft.rfft(x, 12) * torch.fft.rfft(y, 12)),
        torch.fft.ifft(torch.fft.fft(torch.complex(x, y), norm="ortho")).imag,
    ),
    "convolutions": lambda x, y: (
        F.conv1d(x[None], y.view(4, 2, 3), y[0, :4], stride=2, padding=2, dilation=2, groups=2),
        F.conv_transpose2d(volume(x)[0, :, :2], y.view(2, 2, 2, 3), None, (2, 3), 1, 1, groups=2),
    ),
    "pools": lambda x, y: (
        F.max_pool2d(volume(x)[0], 3, 2, 1, ceil_mode=True),
        F.max_pool3d(volume(x), 2, 1, dilation=(1, 2, 2)),
        F.avg_pool2d(volume(x)[0], 3, 2, 1, ceil_mode=True),
        F.avg_pool3d(volume(x), 2, padding=1, count_include_pad=False),
        F.adaptive_avg_pool2d(volume(x)[0], (3, 4)),
        F.adaptive_avg_pool3d(volume(x), (2, 3, 4)),
    ),
    "layers": lambda x, y: (
        F.layer_norm(x, (6,), y[0], y[1]),
        F.group_norm(x, 2),
        F.cross_entropy(x, IDS, ignore_index=0, label_smoothing=0.1),
        F.binary_cross_entropy_with_logits(0 * x, y.sigmoid()),
        F.interpolate(x[None, None], scale_factor=2, mode="bilinear"),
    ),
    "attention": lambda x, y: (
        F.scaled_dot_product_attention(
            x.expand(1, 2, 4, 6), y[None, None], x[None, None], is_causal=True, enable_gqa=True
        ),
        F.scaled_dot_product_attention(x, y, y, torch.ones(4, 4, dtype=torch.bool).tril(-1), scale=0.3),
    ),
    **{f.__name__: f for f in (writes_through_views, branches_on_values, stops_gradients, recurrence, batch_norm)},
}


def inputs():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(4, 6, dtype=torch.float64, generator=generator) for name in "xy"}


def flat(function):
    return lambda given: {str(i): x for i, x in enumerate(torch.utils._pytree.tree_leaves(function(*given.values())))}


def assert_translated(function, tensors):
    recording = aten.record(flat(function), tensors, list(tensors))
    leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    expected = flat(function)(leaves)
    weights = {name: torch.rand_like(x) for name, x in expected.items() if x.requires_grad}

    def loss(arrays):
        results = aten.as_jax(recording.steps)(arrays)
        return sum(((results[name] * to_jax(w)).sum() for name, w in weights.items()), jnp.zeros(())), results

    with in_fp64_on("cpu"):
        gradients, results = jax.jit(jax.grad(loss, has_aux=True))({name: to_jax(x) for name, x in tensors.items()})
    for name, x in expected.items():
        torch.testing.assert_close(
            to_torch(results[name]), x.detach(), rtol=1e-11, atol=1e-12, check_dtype=False, equal_nan=True
        )
        assert not recording.disagrees(name, to_torch(results[name]))
    if weights:
        wanted = torch.autograd.grad(
            [expected[name] for name in weights], [*leaves.values()], [*weights.values()], materialize_grads=True
        )
        for name, x in zip(leaves, wanted, strict=True):
            torch.testing.assert_close(to_torch(gradients[name]), x, rtol=1e-9, atol=1e-10)
    return recording


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_torchs(name):
    assert_translated(FUNCTIONS[name], inputs())


def test_those_reach_every_entry_of_the_table():
    recordings = [aten.record(flat(function), inputs(), ["x", "y"]) for function in FUNCTIONS.values()]
    assert set(table.ENTRIES) - {node.op for each in recordings for node in each.steps.nodes} == set()


def test_a_python_loop_is_one_scan():
    nodes = aten.record(flat(recurrence), inputs()).steps.nodes
    assert max(loop.turns for loop in find_loops(nodes)) >= 11


VIEWS = {
    "T": lambda x: x.transpose(0, -1),
    "every second": lambda x: x[..., ::2],
    "tail": lambda x: x[x.shape[0] // 2 :],
    "last": lambda x: x[..., -1:],
    "new axis": lambda x: x[:, None],
    "reshaped": lambda x: x.reshape(-1, x.shape[0]),
    "diagonal": lambda x: x.diagonal(0, 0, -1)[None],
}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(*[st.lists(st.sampled_from(list(VIEWS)), max_size=3)] * 3)
def test_any_view_is_written_and_read_as_in_torch(made, written, read):
    def through(x, names):
        for name in names:
            x = VIEWS[name](x)
        return x

    def function(x, y):
        z = through(x, made) * 2
        seen = through(z, read)
        through(z, written).mul_(y[0, 0])
        return z, seen

    assert_translated(function, inputs())
