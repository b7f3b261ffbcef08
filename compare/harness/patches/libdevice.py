"""NVIDIA's libdevice and the fp8 casts, for Triton's interpreter, which lacks the one and rounds the other wrongly."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

from torch_impl.interpreter.patches import Original

_IN_NUMPY = """
    abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan
    ldexp log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc
"""
_IN_SCIPY = "erf erfc erfcinv erfcx erfinv exp10 j0 j1 y0 y1"
# Each is computed in fp64 and rounded once. The fast_ and the _rn forms get the same.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{name: getattr(scipy.special, name) for name in _IN_SCIPY.split()},
    **dict.fromkeys(("div", "divide"), np.divide),
    **dict.fromkeys(("nearbyint", "llrint", "float2int"), np.rint),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(0.5, x))),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "rcp": np.reciprocal,
    "scalbn": np.ldexp,
    "lgamma": scipy.special.gammaln,
    "tgamma": scipy.special.gamma,
    "normcdf": scipy.special.ndtr,
    "normcdfinv": scipy.special.ndtri,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
    "saturatef": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "sinpi": lambda x: np.sin(math.pi * x),
    "cospi": lambda x: np.cos(math.pi * x),
}
_INTEGER_RESULTS = {"llrint": tl.int64, "llround": tl.int64, "float2int": tl.int32}
_FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def stand_in(name: str) -> Callable[..., tl.tensor] | None:
    """A function that computes the libdevice function of that name in the interpreter, if there is one."""
    name = name.removeprefix("fast_").removesuffix("f") if name.startswith("fast_") else name.removesuffix("_rn")
    if name not in _FUNCTIONS:
        return None

    def computed(*args: object) -> tl.tensor:
        tensors = [stock.interpreter_semantic.to_tensor(x) for x in args]
        if narrow := [x.dtype for x in tensors if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32]:
            raise TypeError(f"libdevice.{name} takes fp32 or fp64, not {narrow[0]}, on a GPU too")
        data = _FUNCTIONS[name](*(x.handle.data.astype(float if x.dtype.is_floating() else int) for x in tensors))
        dtype = tl.int1 if data.dtype == bool else _INTEGER_RESULTS.get(name, tensors[0].dtype)
        block = tl.block_type(dtype, list(data.shape)) if any(x.type.is_block() for x in tensors) else dtype
        return tl.tensor(stock.TensorHandle(data.astype(stock._get_np_dtype(dtype)), dtype), block)

    return computed


def cast_fp8(
    original: Original, builder: stock.InterpreterBuilder, x: stock.TensorHandle, to: tl.dtype, rounding: object = None
) -> stock.TensorHandle:
    """Cast to or from fp8 as a GPU does: to nearest, ties to even, and to the largest finite value from beyond it."""
    if x.dtype.scalar in _FP8:
        single = torch.from_numpy(x.data.view(np.uint8).copy()).view(_FP8[x.dtype.scalar]).float().numpy()
        x = stock.TensorHandle(single, tl.float32)
        if to.scalar not in _FP8:
            return builder.cast_impl(x, to)
    if to.scalar not in _FP8 or rounding == stock._ir.ROUNDING_MODE.RTZ:
        return original(builder, x, to, rounding)
    largest, values = torch.finfo(_FP8[to.scalar]).max, torch.from_numpy(builder.cast_impl(x, tl.float32).data.copy())
    return stock.TensorHandle(values.clamp(-largest, largest).to(_FP8[to.scalar]).view(torch.uint8).numpy(), to.scalar)


def dot_fp8(
    original: Original, builder: stock.InterpreterBuilder, a: stock.TensorHandle, b: stock.TensorHandle, *rest: object
) -> stock.TensorHandle:
    """Multiply fp8 tiles as fp16, which holds each of their values."""
    a, b = (builder.create_fp_to_fp(x, tl.float16, None) if x.dtype.scalar in _FP8 else x for x in (a, b))
    return original(builder, a, b, *rest)
