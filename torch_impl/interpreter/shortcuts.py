"""Shortcuts for Triton's interpreter. None of them changes a result.

For every operation, the interpreter builds and checks the types of its tiles anew, which takes longer than the
arithmetic. Here Triton does that the first time, and its answer is cached under the names of the types. What Triton
refuses is never cached, so its errors stay too. These functions run millions of times, so most of them do without the
extra call of `Patches.wrap`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

from .patches import Original, Patches, keep_if_it_holds

Operand = Any  # one of _OPERAND_TYPES
_OPERAND_TYPES = (tl.tensor, int, float)
_MOST_PROMOTIONS = 2**14  # There is one for each number that a kernel computes with.


def _call_builtins_directly(patches: Patches) -> None:
    """Triton puts two wrappers around each builtin, which only see to it that the builtin gets a `_semantic`."""
    wrapper_code = tl.core.builtin(lambda: None).__code__

    @functools.cache
    def interpreted(builtin: Any) -> Callable[..., Any]:
        inner = builtin.__wrapped__ if getattr(builtin, "__code__", None) is wrapper_code else builtin

        def call(*args: object, _semantic: object = None, **kwargs: object):
            return inner(*args, _semantic=stock.interpreter_semantic, **kwargs)

        return call

    def patch_builtins(owner: object, builder: object, scope: Any) -> None:
        for name, member in list(vars(owner).items()):
            if tl.core.is_builtin(member):
                scope.set_attr(owner, name, interpreted(member))

    patches.replace(stock, "_patch_builtin", patch_builtins)


def _unwrap_less(patches: Patches) -> None:
    unwrap = tl.core._unwrap_if_constexpr
    plain = {*_OPERAND_TYPES, tl.dtype, tl.pointer_type, bool, str, type(None)}
    patches.replace(tl.core, "_unwrap_if_constexpr", lambda x: x if type(x) in plain else unwrap(x))


def _cache_types(patches: Patches) -> None:
    make_type, make_tensor, find_dtype = tl.block_type.__init__, tl.tensor.__init__, stock._get_np_dtype
    fields_of_types: dict[tuple[str | int, ...], dict[str, object]] = {}
    fields_of_tensors: dict[str, dict[str, object]] = {}
    dtypes: dict[str, np.dtype] = {}

    def block_type(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
        sizes = shape.values if type(shape) is tl.tuple else shape
        if type(sizes) is not list or set(map(type, sizes)) != {int}:  # 16.0 equals 16, but is no size.
            make_type(self, element_ty, shape)
        elif fields := fields_of_types.get(key := (element_ty.name, *sizes)):
            self.__dict__.update(fields)
        else:
            make_type(self, element_ty, shape)
            fields_of_types[key] = dict(vars(self))

    def tensor(self: tl.tensor, handle: stock.TensorHandle, type: tl.dtype) -> None:
        if fields := fields_of_tensors.get(type.name):
            self.__dict__.update(fields)
            self.handle = handle
        else:
            make_tensor(self, handle, type)
            fields_of_tensors[type.name] = vars(self) | {"handle": None}

    def numpy_dtype(dtype: tl.dtype) -> np.dtype:
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = find_dtype(dtype)
        return dtypes[name]

    patches.replace(tl.block_type, "__init__", block_type)
    patches.replace(tl.tensor, "__init__", tensor)
    patches.replace(stock, "_get_np_dtype", numpy_dtype)


def _cache_broadcasts(patches: Patches) -> None:
    broadcast = stock.interpreter_semantic.broadcast_impl_value
    results: dict[tuple[str, str], tuple[tl.dtype, tl.dtype, tuple[int, ...]]] = {}

    def spread(x: tl.tensor, to: tl.dtype, shape: tuple[int, ...]) -> tl.tensor:
        if x.type.name == to.name:
            return x
        data, dtype = x.handle.data, x.handle.dtype.scalar
        # The strides must be Triton's too, since numpy's order of summing follows them.
        data = np.broadcast_to(data, shape) if x.type.is_block() else np.full(shape, data, stock._get_np_dtype(dtype))
        return tl.tensor(stock.TensorHandle(data, dtype), to)

    def to_one_shape(lhs: tl.tensor, rhs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        if type(lhs) is not tl.tensor or type(rhs) is not tl.tensor:
            return broadcast(lhs, rhs)
        if cached := results.get(key := (lhs.type.name, rhs.type.name)):
            left_type, right_type, shape = cached
            return spread(lhs, left_type, shape), spread(rhs, right_type, shape)
        lhs, rhs = broadcast(lhs, rhs)
        results[key] = lhs.type, rhs.type, tuple(map(int, lhs.shape))
        return lhs, rhs

    patches.replace(stock.interpreter_semantic, "broadcast_impl_value", to_one_shape)


def _cache_new_axes(patches: Patches) -> None:
    expand = stock.interpreter_semantic.expand_dims
    results: dict[tuple[str, int], tuple[tl.dtype, tuple[slice | None, ...]]] = {}

    def with_axis(input: tl.tensor, axis: int) -> tl.tensor:  # The arguments have Triton's names.
        if type(axis) is not int or axis < 0 or not input.type.is_block():
            return expand(input, axis)
        if cached := results.get(key := (input.type.name, axis)):
            result_type, index = cached
            return tl.tensor(stock.TensorHandle(input.handle.data[index], input.handle.dtype.scalar), result_type)
        result = expand(input, axis)
        results[key] = result.type, (*[slice(None)] * axis, None)
        return result

    patches.replace(stock.interpreter_semantic, "expand_dims", with_axis)


def _cache_promotions(patches: Patches) -> None:
    """A promotion gives the dtypes of an operation's two operands. With a number, it depends on the number's value."""
    semantic = stock.interpreter_semantic
    promote = semantic.binary_op_type_checking_impl
    dtypes_for: Callable[..., list[tl.dtype]] = functools.lru_cache(_MOST_PROMOTIONS)(lambda *key: [])

    def as_dtype(x: Operand, dtype: tl.dtype) -> tl.tensor:
        if type(x) is not tl.tensor:
            return semantic.scalar_constant(x, dtype)
        return x if x.dtype.name == dtype.name else semantic.cast(x, dtype)

    def to_one_type(lhs: Operand, rhs: Operand, *args: bool, **kwargs: bool) -> tuple[tl.tensor, tl.tensor]:
        if type(lhs) not in _OPERAND_TYPES or type(rhs) not in _OPERAND_TYPES:
            return promote(lhs, rhs, *args, **kwargs)
        left = lhs.dtype.name if type(lhs) is tl.tensor else repr(lhs)
        right = rhs.dtype.name if type(rhs) is tl.tensor else repr(rhs)
        if dtypes := dtypes_for(left, right, *args, *kwargs.items()):
            return semantic.broadcast_impl_value(as_dtype(lhs, dtypes[0]), as_dtype(rhs, dtypes[1]))
        promoted = promote(lhs, rhs, *args, **kwargs)
        dtypes.extend(x.dtype for x in promoted)
        return promoted

    patches.replace(semantic, "binary_op_type_checking_impl", to_one_type)


def _patch_language_less(patches: Patches) -> None:
    """Every call of a device function patches the whole language again. Once for each module and launch is enough."""
    patched_modules: set[int] = set()

    def launch(original: Original, /, *args: object, **kwargs: object) -> None:
        patched_modules.clear()
        original(*args, **kwargs)

    def patch_language(original: Original, function: Callable[..., object]) -> object:
        if id(function.__globals__) in patched_modules:
            return None
        patched_modules.add(id(function.__globals__))
        return original(function)

    patches.wrap(stock.GridExecutor, "__call__", launch)
    patches.wrap(stock, "_patch_lang", patch_language)


def _skip_overflow_checks(patches: Patches) -> None:
    """The interpreter computes these checks, but reports them only in debug mode."""
    builder = stock.interpreter_builder
    patches.replace(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


SHORTCUTS = (
    _call_builtins_directly,
    _unwrap_less,
    _cache_types,
    _cache_broadcasts,
    _cache_new_axes,
    _cache_promotions,
    _patch_language_less,
    _skip_overflow_checks,
)


def _probe(x: tl.tensor, scale: tl.tensor):
    for turn in range(2):  # The second turn gets the cached answers.
        i = tl.arange(0, 4)
        at = x + turn * 16 + i[:, None] * 4 + i[None, :]
        tile = tl.load(at, mask=i[None, :] < 3, other=0.5)
        tl.store(at, tile.to(tl.float16) * scale + tl.sum(tile, 1)[:, None] / 3 - i.to(tl.int64))


def _probe_result() -> list[float]:
    x = torch.linspace(1, 2, 32, dtype=torch.float32, device="cpu")
    stock.InterpretedFunction(_probe)[(1,)](x, 3)
    return x.tolist()


def install() -> list[str]:
    """Apply each shortcut under which a small kernel gives what it gave before. Returns the names of those applied."""
    applied = []
    with contextlib.suppress(Exception):  # If the kernel does not run at all, no shortcut can be proven.
        expected = _probe_result()
        for shortcut in SHORTCUTS:
            if keep_if_it_holds(shortcut, lambda: _probe_result() == expected):
                applied.append(shortcut.__name__)
    return applied
