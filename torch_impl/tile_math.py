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
def sigmoid(x: tl.tensor):
    return 1.0 / (1.0 + tl.exp(-x))
