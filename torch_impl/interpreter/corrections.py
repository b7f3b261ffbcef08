"""What Triton's interpreter (3.6 to 3.9) computes unlike a GPU, each with its correction and its self-test."""

import ctypes
import warnings
from collections.abc import Callable, Set
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import ArrayLike
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from .patches import Original, Patches, keep_if_it_holds


def _correct_launches(patches: Patches) -> None:
    """Under numpy 2.4, triton 3.6 cannot loop to a run-time bound. And numpy warns of overflows, as no GPU does."""

    def patch_tensor(original: Original, tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def launch(original: Original, /, *args: object, **kwargs: object) -> None:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN slice")
            original(*args, **kwargs)

    patches.wrap(stock, "_patch_lang_tensor", patch_tensor)
    patches.wrap(stock.GridExecutor, "__call__", launch)


def _loop_probe(x: tl.tensor, steps: tl.tensor):
    for _ in range(steps):
        tl.store(x, tl.load(x) + 1)


def _loops_are_right() -> bool:
    x = torch.zeros(1, dtype=torch.float32, device="cpu")
    InterpretedFunction(_loop_probe)[(1,)](x, 3)
    return x.item() == 3


def _correct_masks(patches: Patches) -> None:
    """A comparison's result is labelled with its operands' dtype, so a scalar one turns into numbers beside a tile."""

    def binary_op(original: Original, *args: object) -> TensorHandle:
        result = original(*args)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    patches.wrap(InterpreterBuilder, "binary_op", binary_op)


def _mask_probe(x: tl.tensor, count: tl.tensor):
    i, first = tl.arange(0, 4), tl.load(x)
    kept = tl.load(x + i, mask=(i < 3) & (count > 0), other=5)
    tl.store(x + i, kept + 1, mask=(first < 0) | (i > 1))


def _masks_are_right() -> bool:
    x = torch.ones(4, dtype=torch.float32, device="cpu")
    InterpretedFunction(_mask_probe)[(1,)](x, 2)
    return x.tolist() == [1, 1, 2, 6]


def _is_bf16(x: TensorHandle) -> bool:
    return bool(x.dtype.scalar == tl.bfloat16)


def _from_bf16(x: TensorHandle) -> TensorHandle:
    """Widen bf16 to fp32, and leave any other dtype as it is."""
    if not _is_bf16(x):
        return x
    return TensorHandle((x.data.astype(np.uint32) << np.uint32(16)).view(np.float32), tl.float32)


def _to_bf16(values: ArrayLike) -> TensorHandle:
    """Round to nearest, with ties to even."""
    single = np.asarray(values).astype(np.float32)
    bits = single.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return TensorHandle(np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _reduced_to_bf16(x: tl.tensor) -> tl.tensor:
    if x.dtype != tl.float32:  # the index of an argmax
        return x
    kind = tl.block_type(tl.bfloat16, list(x.type.shape)) if x.type.is_block() else tl.bfloat16
    return tl.tensor(_to_bf16(x.handle.data), kind)


def _correct_bf16(patches: Patches) -> None:
    """The interpreter holds bf16 as uint16, truncates when it narrows, and does arithmetic on the bit patterns."""

    def cast(original: Original, builder: InterpreterBuilder, x: TensorHandle, to: tl.dtype) -> TensorHandle:
        if to.scalar == tl.bfloat16:
            return _to_bf16(_from_bf16(x).data)
        return original(builder, _from_bf16(x), to)

    def in_fp32(original: Original, builder: InterpreterBuilder, *args: Any) -> TensorHandle:
        if not _is_bf16(args[0]):
            return original(builder, *args)
        result = original(builder, *(_from_bf16(x) if isinstance(x, TensorHandle) else x for x in args))
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else _to_bf16(result.data)

    def dot(original: Original, builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, *rest: object):
        return original(builder, _from_bf16(a), _from_bf16(b), *rest)

    def reduce(original: Original, reduction: Any, x: tl.tensor, *args: object, **kwargs: object):
        if x.dtype != tl.bfloat16:
            return original(reduction, x, *args, **kwargs)
        result = original(reduction, reduction.to_tensor(_from_bf16(x.handle).data, tl.float32), *args, **kwargs)
        if isinstance(result, list | tuple):
            return type(result)(map(_reduced_to_bf16, result))
        return _reduced_to_bf16(result)

    def atomic(original: Original, builder: InterpreterBuilder, op: object, *args: Any) -> TensorHandle:
        """Addresses may repeat, so each term is added and rounded in its turn."""
        pointers, terms, mask = args[:3]
        if not (_is_bf16(terms) and op == stock._ir.ATOMIC_OP.FADD):
            return original(builder, op, *args)
        before, wide = np.zeros_like(terms.data), _from_bf16(terms).data
        for i in np.flatnonzero(np.broadcast_to(mask.data, before.shape)):
            cell = ctypes.c_uint16.from_address(int(pointers.data.flat[i]))
            before.flat[i] = cell.value
            held = _from_bf16(TensorHandle(np.array([cell.value], np.uint16), tl.bfloat16)).data
            cell.value = int(_to_bf16(held + wide.flat[i]).data[0])
        return TensorHandle(before, tl.bfloat16)

    patches.wrap(InterpreterBuilder, "create_atomic_rmw", atomic)
    patches.add(InterpreterBuilder, "get_bf16", lambda builder, value: _to_bf16([value]))
    patches.wrap(InterpreterBuilder, "cast_impl", cast)
    patches.wrap(InterpreterBuilder, "create_dot", dot)
    for name in ("unary_op", "binary_op", "create_fma"):
        patches.wrap(InterpreterBuilder, name, in_fp32)
    for owner, name in ((stock.ReduceOps, "sum"), (stock.ReduceOps, "min_max"), (stock.ScanOps, "cumsum")):
        patches.wrap(owner, name, reduce)


def _bf16_probe(x: tl.tensor, out: tl.tensor):
    i = tl.arange(0, 16)
    tile = i[:, None] * 16 + i[None, :]
    half = tl.load(x + tile).to(tl.bfloat16)
    tl.store(out + tile, half.to(tl.float32))
    tl.store(out + 256 + tile, (half * half + half).to(tl.float32))
    tl.store(out + 512 + tile, tl.dot(half, half))
    tl.store(out + 768 + tile, tl.sum(half, 1)[:, None].to(tl.float32) + tl.max(-half, 0).to(tl.float32))


def _bf16_is_right() -> bool:
    x = torch.linspace(1, 2, 256, dtype=torch.float32, device="cpu").reshape(16, 16)
    out, half = x.new_zeros(4, 16, 16), x.bfloat16()
    InterpretedFunction(_bf16_probe)[(1,)](x, out)
    return (
        torch.equal(out[0], half.float())
        and torch.equal(out[1], (half * half + half).float())
        and torch.allclose(out[2].double(), half.double() @ half.double(), rtol=1e-5)
        and torch.allclose(out[3], half.float().sum(1, keepdim=True) - half.float().amin(0), rtol=1e-2)
    )


def _correct_casts_to_integers(patches: Patches) -> None:
    """numpy wraps a float that an integer cannot hold. A GPU saturates, in at least 16 bits, and makes NaN zero."""

    def cast(original: Original, builder: InterpreterBuilder, x: TensorHandle, to: tl.dtype) -> TensorHandle:
        if not (x.dtype.scalar.is_standard_floating() and to.scalar.is_int() and to.scalar != tl.int1):
            return original(builder, x, to)
        kind, size = "i" if to.scalar.is_int_signed() else "u", to.scalar.primitive_bitwidth // 8
        held, values = np.iinfo(f"{kind}{max(size, 2)}"), np.nan_to_num(_from_bf16(x).data.astype(np.float64))
        integers = np.where(values >= held.max, held.dtype.type(held.max), values.clip(held.min).astype(held.dtype))
        return TensorHandle(integers.astype(f"{kind}{size}"), to.scalar)

    patches.wrap(InterpreterBuilder, "cast_impl", cast)


def _cast_probe(x: tl.tensor, out: tl.tensor):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i).to(tl.uint8))
    tl.store(out + 4 + i, tl.load(x + i).to(tl.int32))


def _casts_to_integers_are_right() -> bool:
    x = torch.tensor([-3.5, 258.5, torch.nan, 1e20], dtype=torch.float32, device="cpu")
    InterpretedFunction(_cast_probe)[(1,)](x, out := x.new_ones(8, dtype=torch.int32))
    return out.tolist() == [0, 2, 0, 255, -3, 258, 0, 2**31 - 1]


def _correct_tf32(patches: Patches) -> None:
    """The interpreter multiplies in fp32 whatever the precision. Tensor cores drop the low 13 bits unrounded."""

    def truncated(x: TensorHandle) -> TensorHandle:
        return TensorHandle((x.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)

    def dot(original: Original, builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, *rest: object):
        _, precision, *_ = rest
        if a.dtype.scalar == tl.float32 and precision == stock._ir.INPUT_PRECISION.TF32:
            a, b = truncated(a), truncated(b)
        return original(builder, a, b, *rest)

    patches.wrap(InterpreterBuilder, "create_dot", dot)


def _tf32_probe(x: tl.tensor):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(x + tile, tl.dot(tl.load(x + tile), tl.load(x + tile), input_precision="tf32"))


def _tf32_is_right() -> bool:
    x = torch.full((16, 16), 1 + 2.0**-11, dtype=torch.float32, device="cpu")
    InterpretedFunction(_tf32_probe)[(1,)](x)
    return bool((x == 16).all())


# By what each corrects: the patches, and their self-test.
CORRECTIONS: dict[str, tuple[Callable[[Patches], None], Callable[[], bool]]] = {
    "loops": (_correct_launches, _loops_are_right),
    "masks": (_correct_masks, _masks_are_right),
    "bf16": (_correct_bf16, _bf16_is_right),
    "casts to integers": (_correct_casts_to_integers, _casts_to_integers_are_right),
    "tf32": (_correct_tf32, _tf32_is_right),
}


def install() -> Set[str]:
    """Apply each correction that holds. Returns the names of what is still wrong.

    A correction that does not fit is no loss if this Triton passes the self-test by itself.
    """
    return {
        name
        for name, (correct, is_right) in CORRECTIONS.items()
        if not keep_if_it_holds(correct, is_right) and not keep_if_it_holds(lambda patches: None, is_right)
    }
