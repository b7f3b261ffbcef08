"""Corrections that make Triton's interpreter compute what a GPU would.

The stock interpreter (3.6 to 3.9) holds bf16 as uint16, truncates when it narrows and does arithmetic on the bit
patterns. It also ignores tf32, and 3.6 cannot loop to a run-time bound under numpy 2.4. The corrections replace private
methods, so `install` proves them on a small kernel and bf16 is refused if they no longer take.
"""

import functools
import warnings
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from . import interpreter_speed
from .interpreter_speed import replaces

Handle = Any  # stock.TensorHandle: a numpy array and its Triton dtype


def _is_bf16(x: Handle) -> bool:
    return bool(x.dtype.scalar == tl.bfloat16)


def _widen(x: Handle) -> Handle:
    if not _is_bf16(x):
        return x
    return stock.TensorHandle((x.data.astype(np.uint32) << np.uint32(16)).view(np.float32), tl.float32)


def _narrow(values: Any) -> Handle:
    """Round to bf16: to nearest, ties to even."""
    single = np.asarray(values).astype(np.float32)
    bits = single.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return stock.TensorHandle(np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _correct_arithmetic() -> None:
    builder = stock.InterpreterBuilder
    builder.get_bf16 = lambda self, value: _narrow([value])

    @replaces(builder, "cast_impl")
    def cast(original: Any, self: Any, x: Handle, to: Any) -> Handle:
        return _narrow(_widen(x).data) if to.scalar == tl.bfloat16 else original(self, _widen(x), to)

    def in_fp32(original: Any, self: Any, *args: Any) -> Handle:
        if not _is_bf16(args[0]):
            return original(self, *args)
        out = original(self, *(_widen(x) if isinstance(x, stock.TensorHandle) else x for x in args)).data
        return stock.TensorHandle(out, tl.int1) if out.dtype == bool else _narrow(out)

    for name in ("unary_op", "binary_op", "create_fma"):
        replaces(builder, name)(in_fp32)

    @replaces(builder, "create_dot")
    def dot(original: Any, self: Any, a: Handle, b: Handle, acc: Handle, precision: Any, *rest: Any) -> Handle:
        if a.dtype.scalar == tl.float32 and precision == stock._ir.INPUT_PRECISION.TF32:
            kept = np.uint32(0xFFFFE000)  # Tensor cores drop the low 13 bits; they do not round.
            a, b = (stock.TensorHandle((x.data.view(np.uint32) & kept).view(np.float32), tl.float32) for x in (a, b))
        return original(self, _widen(a), _widen(b), acc, precision, *rest)

    def fold(original: Any, self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        def back(y: Any) -> Any:
            if y.dtype != tl.float32:  # the index of an argmax
                return y
            kind = tl.block_type(tl.bfloat16, list(y.type.shape)) if y.type.is_block() else tl.bfloat16
            return tl.tensor(_narrow(y.handle.data), kind)

        if x.dtype != tl.bfloat16:
            return original(self, x, *args, **kwargs)
        out = original(self, self.to_tensor(_widen(x.handle).data, tl.float32), *args, **kwargs)
        return type(out)(map(back, out)) if isinstance(out, list | tuple) else back(out)

    for owner, name in ((stock.ReduceOps, "sum"), (stock.ReduceOps, "min_max"), (stock.ScanOps, "cumsum")):
        replaces(owner, name)(fold)


def _correct_launches() -> None:
    @replaces(stock, "_patch_lang_tensor")
    def patch_tensor(original: Any, tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @replaces(stock.GridExecutor, "__call__")
    def launch(original: Any, *args: Any, **kwargs: Any) -> None:
        # A GPU overflows in silence, also in lanes that a mask then discards.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN slice")
            original(*args, **kwargs)


@triton.jit
def _probe(x: tl.tensor, out: tl.tensor):
    i = tl.arange(0, 16)
    tile = i[:, None] * 16 + i[None, :]
    half = tl.load(x + tile).to(tl.bfloat16)
    tl.store(out + tile, half.to(tl.float32))
    tl.store(out + 256 + tile, (half * half + half).to(tl.float32))
    tl.store(out + 512 + tile, tl.dot(half, half))
    tl.store(out + 768 + tile, tl.sum(half, 1)[:, None].to(tl.float32) + tl.max(-half, 0).to(tl.float32))


@triton.jit
def _tf32_probe(x: tl.tensor, steps: tl.tensor):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for _ in range(steps):
        tl.store(x + tile, tl.dot(tl.load(x + tile), tl.load(x + tile), input_precision="tf32"))


def bf16_is_right() -> bool:
    """Whether the interpreter, as it stands, rounds, multiplies, adds and reduces bf16 as torch does."""
    x = torch.linspace(1, 2, 256, dtype=torch.float32, device="cpu").reshape(16, 16)
    out = x.new_zeros(4, 16, 16)
    _probe[(1,)](x, out)
    half = x.bfloat16()
    elementwise = torch.equal(out[0], half.float()) and torch.equal(out[1], (half * half + half).float())
    reduced = torch.allclose(out[3], half.float().sum(1, keepdim=True) - half.float().amin(0), rtol=1e-2)
    return elementwise and reduced and torch.allclose(out[2].double(), half.double() @ half.double(), rtol=1e-5)


@functools.cache
def tf32_is_right() -> bool:
    """Whether the corrected interpreter drops the bits that tf32 lacks, in a loop to a run-time bound."""
    install()
    x = torch.full((16, 16), 1 + 2.0**-11, dtype=torch.float32, device="cpu")
    _tf32_probe[(1,)](x, 1)
    return bool((x == 16).all())


def is_active() -> bool:
    """Whether kernels were defined for the interpreter. Triton decides that when it is imported."""
    return isinstance(_probe, stock.InterpretedFunction) and isinstance(tl.sum, stock.InterpretedFunction)


@functools.cache
def install() -> bool:
    """Apply the corrections, once, and return whether bf16 can be trusted."""
    _correct_arithmetic()
    _correct_launches()
    interpreter_speed.install()
    return bf16_is_right()


def require(dtype: torch.dtype) -> None:
    """Make the interpreter ready for `dtype`, or say why it cannot be."""
    if not is_active():
        raise RuntimeError(
            "Triton kernels need CUDA tensors. Move the tensors to a GPU or, to run them slowly on the CPU, "
            "set TRITON_INTERPRET=1 before triton is first imported."
        )
    if not install() and dtype == torch.bfloat16:
        raise RuntimeError(
            f"The interpreter of triton {triton.__version__} computes bf16 wrongly and kerntwin's correction does not "
            "take on it. Install triton 3.6 or 3.7, use another dtype, or use a GPU."
        )
