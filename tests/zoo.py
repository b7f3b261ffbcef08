"""Plain references that between them use every kind of primitive, each beside honest torch code for the same maths."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax

from compare import Case, Draw, Op

ZOO = {}


def add(name, reference, kernel, draw, eager=True, **fields):
    """`eager` is false where torch cannot run it in 16 bits on a CPU, or would keep a sum in them."""
    ZOO[name] = (reference, kernel, draw, eager, fields)


def op(name, dtype, fused, **case):
    """A fused kernel computes in fp32 and rounds its results. The other runs torch's code in the working dtype."""
    reference, kernel, draw, _, fields = ZOO[name]

    def widened(*args):
        out = kernel(*(x.float() if x.is_floating_point() else x for x in args))
        narrow = [x.to(dtype) if x.is_floating_point() else x for x in (out if isinstance(out, tuple) else [out])]
        return tuple(narrow)

    floats = tuple(n for n, x in draw(Draw(0, "", dtype, "cpu")).items() if x.is_floating_point())
    cases = [Case(name, draw, dtype, checks=(), **case)]
    return Op(name, widened if fused else kernel, reference, cases, **{"differentiable": floats} | fields)


def normal(**shapes):
    return lambda d: {name: d.normal(*shape) for name, shape in shapes.items()}


X, XW = normal(x=(48, 96)), normal(x=(48, 96), w=(96,))

add("logsumexp", lambda x: jax.nn.logsumexp(x, -1), lambda x: x.logsumexp(-1), X)
add(
    "logsumexp, offset",
    lambda x: jax.nn.logsumexp(x, -1),
    lambda x: x.logsumexp(-1),
    lambda d: {"x": d.normal(48, 96, mean=20)},
)
add("log softmax", jax.nn.log_softmax, lambda x: x.log_softmax(-1), normal(x=(16, 3000)))
add("softmax", lambda x: jax.nn.softmax(8 * x), lambda x: (8 * x).softmax(-1), X)
add("gelu", lambda x: jax.nn.gelu(x, approximate=False), F.gelu, X)
add("softplus", jax.nn.softplus, F.softplus, X)
add(
    "rms norm",
    lambda x, w: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
    lambda x, w: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    XW,
)
add(
    "casts",
    lambda x, w: jax.nn.softmax(x.astype(jnp.float32)).astype(jnp.bfloat16).astype(x.dtype) * w,
    lambda x, w: x.float().softmax(-1).bfloat16().to(x.dtype) * w,
    XW,
)
add(
    "layer norm, offset",
    lambda x, w: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * w,
    lambda x, w: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt() * w,
    lambda d: {"x": d.normal(48, 96, mean=5), "w": d.normal(96)},
)
add(
    "relu mlp, remat",
    lambda x, a, b, bias: jax.checkpoint(lambda x: jax.nn.relu(x @ a / 8 + bias))(x) @ b,
    lambda x, a, b, bias: F.relu(x @ a / 8 + bias) @ b,
    normal(x=(48, 64), a=(64, 128), b=(128, 32), bias=(128,)),
)
add(
    "kinks on exact values",
    lambda x, y: jnp.clip(x, -1, 1) + jnp.abs(x - y) + jnp.maximum(x, 0) + x.max(-1, keepdims=True),
    lambda x, y: x.clamp(-1, 1) + (x - y).abs() + x.relu() + x.max(-1, keepdim=True).values,
    lambda d: {"x": (d.normal(48, 16) * 8).round() / 8, "y": (d.normal(48, 16) * 8).round() / 8},
)
add(
    "convolution",
    lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
    lambda x, w: F.conv2d(x, w, padding=1),
    normal(x=(2, 8, 12, 12), w=(6, 8, 3, 3)),
    eager=False,
)
add(
    "pooling",
    lambda x: sum(
        lax.reduce_window(x, *how, (1, 2, 2), (1, 2, 2), "VALID") for how in ((-jnp.inf, lax.max), (0.0, lax.add))
    ),
    lambda x: F.max_pool2d(x, 2) + 4 * F.avg_pool2d(x, 2),
    normal(x=(4, 16, 16)),
)
add(
    "scatter and gather",
    lambda x, ids: jax.ops.segment_sum(x.astype(jnp.float32), ids, 4)[ids],
    lambda x, ids: x.new_zeros(4, 8).index_add(0, ids, x)[ids],
    lambda d: {"x": d.uniform(3000, 8), "ids": d.integers(3000, high=4)},
    eager=False,
)
add(
    "running sums",
    lambda x: jnp.cumsum(x, 1) / 9 + jnp.cumprod(1 + x / 64, 1) + lax.cumlogsumexp(x, 1) + lax.cummax(x, 1),
    lambda x: x.cumsum(1) / 9 + (1 + x / 64).cumprod(1) + x.logcumsumexp(1) + x.cummax(1).values,
    normal(x=(16, 40)),
    differentiable=(),
)
add(
    "triangular solve",
    lambda A, b: jax.scipy.linalg.solve_triangular(jnp.eye(24) + A / 8, b, lower=True),
    lambda A, b: torch.linalg.solve_triangular(torch.eye(24, device=A.device) + A / 8, b, upper=False),
    normal(A=(24, 24), b=(24, 8)),
    eager=False,
)
add(
    "solve",
    lambda A, b: jnp.linalg.solve(8 * jnp.eye(24) + A, b) + jnp.linalg.cholesky(A @ A.T + 9 * jnp.eye(24))[:, :8],
    lambda A, b: (
        torch.linalg.solve(8 * (I := torch.eye(24, device=A.device)) + A, b)
        + torch.linalg.cholesky(A @ A.T + 9 * I)[:, :8]
    ),
    normal(A=(24, 24), b=(24, 8)),
    eager=False,
)
add("fft", lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2), lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2), X, False)


def linear_attention(q, k, v):
    def step(S, token):
        S = 0.9 * S + token[1][:, None] * token[2]
        return S, (token[0][:, None] * S).sum(0)

    return lax.scan(step, jnp.zeros((16, 16)), (q, k, v))[1]


def in_one_chunk(q, k, v):
    t = torch.arange(len(q), device=q.device)
    return (q @ k.T * (0.9 ** (t[:, None] - t)).tril().to(q.dtype)) @ v


add("scan", linear_attention, in_one_chunk, normal(q=(40, 16), k=(40, 16), v=(40, 16)))


def halved_until_small(x):
    while x.abs().max() > 0.3:
        x = x.tanh() * 0.6
    return x


add(
    "while",
    lambda x: lax.while_loop(lambda x: jnp.abs(x).max() > 0.3, lambda x: jnp.tanh(x) * 0.6, x),
    halved_until_small,
    X,
    differentiable=(),
)
add(
    "cond in a loop",
    lambda x: lax.map(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.exp, row), x),
    lambda x: torch.where(x[:, :1] > 0, x.sin(), x.exp()),
    X,
)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, dy: (dy * jnp.exp(-x * x),))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy * (-ctx.saved_tensors[0].square()).exp()


add("custom derivative", lambda x: straight_through(x * 1.7), lambda x: StraightThrough.apply(x * 1.7), X)


def router(x, w):
    p, ids = lax.top_k(jax.nn.softmax(x @ w / 8), 4)
    return p / p.sum(-1, keepdims=True), ids


def torch_router(x, w):
    p, ids = (x @ w / 8).softmax(-1).topk(4)
    return p / p.sum(-1, keepdim=True), ids


add("router", router, torch_router, normal(x=(256, 64), w=(64, 32)), outputs=("p", "ids"))
add(
    "sort, argmax and sign",
    lambda x, w: (jnp.sort(x * w), jnp.argsort(x * w), (x * w).argmax(-1), x + w > 0.5, jnp.sign(x * w - 0.3)),
    lambda x, w: (*(x * w).sort(), (x * w).argmax(-1), x + w > 0.5, (x * w - 0.3).sign()),
    XW,
    outputs=("sorted", "order", "best", "above", "sign"),
)
add(
    "rope from positions",
    lambda x: x * jnp.cos(jnp.einsum("t,f->tf", jnp.arange(48.0) * 50, 1e4 ** -jnp.linspace(0, 1, 96))),
    lambda x: x * (torch.arange(48.0)[:, None] * 50 * 1e4 ** -torch.linspace(0, 1, 96)).cos().to(x),
    X,
)
