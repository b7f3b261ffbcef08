"""The activations that the kernels apply to their raw inputs: the gate, beta and the L2 norm."""

import triton
import triton.language as tl

from ..tile_math import sigmoid


@triton.jit
def softplus(x: tl.tensor):
    # log(1 + y) would lose a small y, and small is what a slow gate gives. 2 atanh(y / (2 + y)) does not;
    # its argument is at most 1/3, so seven terms reach fp32.
    y = tl.exp(-tl.abs(x))
    z = y / (2.0 + y)
    w = z * z
    series = 2.0 + w * (2 / 3 + w * (2 / 5 + w * (2 / 7 + w * (2 / 9 + w * (2 / 11 + w * (2 / 13))))))
    return tl.where(x > 0, x, 0.0) + z * series


@triton.jit
def log_decay(
    raw: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    i_head: tl.tensor,
    d: tl.tensor,
    K: tl.constexpr,
    GATE: tl.constexpr,
):
    """The log decay for channels d of one head, and its derivatives by the raw gate and by A_log."""
    x = raw.to(tl.float32)
    if dt_bias is not None:
        x += tl.load(dt_bias + i_head * K + d, mask=d < K, other=0.0).to(tl.float32)
    rate = 1.0
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + i_head).to(tl.float32))
    if GATE == "softplus":
        g = -rate * softplus(x)
        by_raw = -rate * sigmoid(x)
        by_A_log = g
    elif GATE == "bounded":
        g = lower_bound * sigmoid(rate * x)
        by_raw = g * sigmoid(-rate * x) * rate  # 1 - sigmoid would cancel where the gate saturates.
        by_A_log = by_raw * x
    else:
        g = x
        by_raw = 1.0
        by_A_log = 0.0
    return g, by_raw, by_A_log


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
