"""Device functions that more than one op uses."""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr):
    """acc + a @ b in fp32; acc may be None. PRECISION matters for fp32 operands only."""
    if a.dtype == tl.float32 and PRECISION == "tf32":
        # Tensor cores truncate to tf32, which shrinks a value by 3.5e-4 on average. Unlike rounding errors, these add
        # up along a chain of products. Adding half an ulp to the bits instead could turn a NaN into zero.
        a = a * 1.00035
        b = b * 1.00035
    return tl.dot(a, b, acc, input_precision=PRECISION)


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
def exp(x: tl.tensor):
    """Compute tl.exp without the three instructions that keep subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor):
    return 1.0 / (1.0 + exp(-x))
