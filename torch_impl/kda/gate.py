"""The activations that the kernels apply to their raw inputs: the gate, beta and the L2 norm."""

import triton
import triton.language as tl

from ..tile_math import exp, sigmoid

FLOOR = tl.constexpr(-170.0)  # of a log decay: exp is zero there in fp32, and the gate still fits fp16
_HUGE = tl.constexpr(1e38)


@triton.jit
def finite(x: tl.tensor):
    """x with a huge number for an infinite one, so that a saturated gate's zeros stay zero in products."""
    return tl.clamp(x, -_HUGE, _HUGE, tl.PropagateNan.ALL)


@triton.jit
def softplus(x: tl.tensor):
    # log(1 + y) would lose a small y, and small is what a slow gate gives. This minimax fit of log(1 + y) / y does not,
    # and errs by 3e-08 on [0, 1].
    y = exp(-tl.abs(x))
    tail = -0.137537871 + y * (0.0792043506 + y * (-0.0300656755 + y * 0.00536479444))
    fit = 1.0 + y * (-0.49999648 + y * (0.333213224 + y * (-0.24857162 + y * (0.19153648 + y * tail))))
    return tl.maximum(x, 0.0) + y * fit


@triton.jit
def gate_parameters(A_log: tl.tensor, dt_bias: tl.tensor, i_head: tl.tensor, d: tl.tensor, K: tl.constexpr):
    """One head's exp(A_log), and its dt_bias for channels d."""
    rate = 1.0
    if A_log is not None:
        rate = finite(tl.exp(tl.load(A_log + i_head).to(tl.float32)))
    bias = 0.0
    if dt_bias is not None:
        bias = tl.load(dt_bias + i_head * K + d, mask=d < K, other=0.0).to(tl.float32)
    return rate, bias


@triton.jit
def log_decay(raw: tl.tensor, parameters: tl.tuple, lower_bound: tl.tensor, GATE: tl.constexpr):
    rate, bias = parameters
    g = raw.to(tl.float32)
    if GATE == "softplus":
        g = -rate * softplus(g + bias)
    elif GATE == "bounded":
        g = lower_bound * sigmoid(rate * (g + bias))
    return g


@triton.jit
def log_decay_backward(dg: tl.tensor, raw: tl.tensor, parameters: tl.tuple, lower_bound: tl.tensor, GATE: tl.constexpr):
    """The raw gate's gradient, and each entry's share of A_log's. The gate is not "given"."""
    rate, bias = parameters
    x = finite(raw.to(tl.float32) + bias)
    if GATE == "softplus":
        g = -rate * softplus(x)
        # Where nothing survives the decay, dg is only what rounding left of terms that cancel, and the slope is huge.
        d_raw = tl.where(g < FLOOR, 0.0, dg * (-rate * sigmoid(x)))
        dA_log = tl.where(g < FLOOR, 0.0, dg * g)
    else:
        y = exp(-tl.abs(rate * x))  # sigmoid * (1 - sigmoid) would cancel where the gate saturates.
        d_raw = dg * lower_bound * (rate * (y / ((1.0 + y) * (1.0 + y))))
        dA_log = d_raw * x
    return d_raw, dA_log


@triton.jit
def write_strength(raw: tl.tensor, BETA_MAX: tl.constexpr):
    """beta and its derivative. BETA_MAX is the top of the sigmoid's range, or 0 if beta is given as it is."""
    if BETA_MAX == 0:
        beta = raw
        slope = 1.0
    else:
        beta = BETA_MAX * sigmoid(raw)
        slope = beta * sigmoid(-raw)
    return beta, slope


@triton.jit
def inverse_norm(x: tl.tensor, AXIS: tl.constexpr):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + 1e-6)
