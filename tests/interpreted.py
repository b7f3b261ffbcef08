"""Print what Triton's interpreter makes of many kinds of operand. With `--plain`, it takes none of our shortcuts."""

import hashlib
import operator
import random
import sys

import torch
import triton
import triton.language as tl

from compare.declare.drawn import Drawn
from compare.errors import describe
from compare.ops.selection import find_op
from torch_impl import interpreter
from torch_impl.interpreter import shortcuts

DTYPES = (tl.int1, tl.uint8, tl.int32, tl.uint32, tl.int64, tl.float16, tl.bfloat16, tl.float32, tl.float64)
SHAPES = ((), (1,), (4,), (8,), (4, 1), (1, 8), (4, 8), (2, 4, 8), (3,), (4.0,))
NUMBERS = (0, -0.0, 1, 1.0, True, -1, 300, -(2**31), 2**31, 2**40, 0.1, 1e300, float("nan"), tl.constexpr(5))
OPERATIONS = [getattr(operator, name) for name in "add sub mul truediv floordiv mod lt le gt ge eq and_ lshift".split()]
OPERATIONS += [lambda a, b: tl.broadcast(a, b)[0], lambda a, b: (a + b)[None], lambda a, b: (a * b)[:, None]]


def digest(*arrays):
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:16]


def tile(pick, x):
    dtype, shape = pick.choice(DTYPES), list(pick.choice(SHAPES))
    at = tl.full(shape, pick.randrange(32), tl.int32)
    at = at + tl.arange(0, shape[-1]) if shape else at
    return x + at if pick.random() < 0.1 else tl.load(x + at).to(dtype)


def usual_tile(pick, x):
    """Of the types that have a shortcut of their own, with values that overflow, in every layout."""
    rows, columns = pick.choice([(4, 4), (4, 1), (1, 4)])
    at = (pick.randrange(32) + tl.arange(0, rows)[:, None] * 5 + tl.arange(0, columns)[None, :]).to(tl.int32)
    at = pick.choice([at, tl.trans(at), tl.broadcast_to(at, (4, 4)), tl.arange(0, 4), tl.sum(at) % 64])
    at = at.to(tl.int64) if pick.random() < 0.3 else at
    if (kind := pick.choice(["pointer", "mask", tl.int32, tl.int64, tl.float32])) == "pointer":
        return x + at
    y = at % 3 < 1 if kind == "mask" else (tl.load(x + at) * pick.choice([1.0, 1e7])).to(kind)
    return tl.trans(y) if len(y.shape) == 2 and pick.random() < 0.3 else y


def outcome(seed, x):
    pick = random.Random(seed)
    make = usual_tile if seed % 2 else tile
    try:
        operands = [make(pick, x), pick.choice(NUMBERS) if pick.random() < 0.4 else make(pick, x)]
        y = pick.choice(OPERATIONS)(*pick.sample(operands, 2))
    except Exception as error:
        return f"refused: {describe(error)}"
    y = y.value if isinstance(y, tl.constexpr) else y  # One on the left wraps the result.
    data = y.handle.data - x.handle.data if y.dtype.is_ptr() else y.handle.data
    # A sum's order follows the strides of numbers. What is loaded lies by rows, however the pointers lay.
    strides = [step for step, size in zip(data.strides, data.shape, strict=True) if size > 1 and not y.dtype.is_ptr()]
    return y.type, y.shape, y.numel, y.handle.dtype, data.dtype, strides, digest(data)


@triton.jit
def operations(x, COUNT: tl.constexpr):
    for seed in range(2 * COUNT):  # The second time, every answer has been kept.
        print(outcome(seed % COUNT, x))


def kernels(name, case):
    op = find_op(name)
    inputs = Drawn(op, op.case(case), "cpu", 0).inputs
    wanted = [inputs[n].requires_grad_() for n in op.differentiable if inputs.get(n) is not None]
    out = op.kernel(**inputs)
    out = out[0] if isinstance(out, tuple) else out
    results = (out.detach(), *torch.autograd.grad(out, wanted, out.detach()))
    print(name, digest(*(x.float().numpy() for x in results)))


if __name__ == "__main__":
    if "--plain" in sys.argv:
        shortcuts.SHORTCUTS = ()
    interpreter.require(torch.bfloat16)
    operations[(1,)](40 * torch.randn(64, generator=torch.Generator().manual_seed(0)), 4000)
    kernels("kda_chunk", "usual-bf16")
    kernels("moe_lora", "usual-bf16")
