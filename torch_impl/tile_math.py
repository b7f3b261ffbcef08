"""Device functions that more than one op uses."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_turn(STARTS_EARLY: tl.constexpr):
    """Let the next kernel start, and wait for the one before to end. This must precede all loads and stores.

    A kernel with this argument is launched early where the card allows it: see `Plan.launch`.
    """
    if STARTS_EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr):
    """acc + a @ b in fp32; acc may be None. PRECISION matters for fp32 operands only."""
    if a.dtype == tl.float32 and PRECISION == "tf32":
        # Tensor cores truncate to tf32, which shrinks a value by 3.5e-4 on average. Unlike rounding errors, these add
        # up along a chain of products. Adding half an ulp to the bits instead could turn a NaN into zero.
        a = a * 1.00035
        b = b * 1.00035
    if a.dtype == tl.float32 and PRECISION == "tf32x3" and a.shape[0] == 16:
        total = dot_in_parts(a, b)
        if acc is not None:
            total += acc
    else:
        total = tl.dot(a, b, acc, input_precision=PRECISION)
    return total


@triton.jit
def dot_in_parts(a: tl.tensor, b: tl.tensor):
    """Return a @ b with the accuracy of fp32, from three products in tf32.

    Triton's own three add to one total, so in a tile of 16 rows each waits for the one before. These are summed by
    `fma`, which it does not fold into a product. An infinite operand makes the two small ones NaN, which is dropped.
    """
    high_a, high_b = rounded(a, tl.float32, "tf32"), rounded(b, tl.float32, "tf32")
    small = tl.dot(a - high_a, high_b, input_precision="tf32")
    small = tl.fma(small, 1.0, tl.dot(high_a, b - high_b, input_precision="tf32"))
    return tl.fma(tl.where(small == small, small, 0.0), 1.0, tl.dot(high_a, high_b, input_precision="tf32"))


@triton.jit
def truncated(x: tl.tensor, BITS: tl.constexpr):
    """fp32 x without its last BITS bits."""
    return (x.to(tl.int32, bitcast=True) & -(1 << BITS)).to(tl.float32, bitcast=True)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """An fp32 value near x that `dot` takes as it is, in the dtype DTYPE."""
    if DTYPE == tl.bfloat16:  # As in `dot`. A cast there and back runs at an eighth of this rate.
        x = truncated(x * 1.00282, 16)
    elif DTYPE == tl.float16:
        x = x.to(DTYPE).to(tl.float32)
    elif PRECISION == "tf32":
        x = truncated(x * 1.00035, 13)
    return x


@triton.jit
def power_of_two(exponent: tl.tensor):
    """Return the fp32 number that has this biased exponent and no fraction, and its inverse."""
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exp(x: tl.tensor):
    """Compute tl.exp without the three instructions that keep subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor):
    return 1.0 / (1.0 + exp(-x))
