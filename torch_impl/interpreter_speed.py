"""Shortcuts for Triton's interpreter. None of them changes a result.

For every operation, the interpreter builds and checks the types of its tiles anew, which takes longer than the
arithmetic. Here Triton does that the first time, and its answer is kept under the names of the types. What it refuses
is never kept, so its errors stay too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from .interpreter_operators import OPERATORS, direct

Replacement = Callable[..., Any]
_OPERANDS = (tl.tensor, int, float)
_NUMBERS_KEPT = 2**14
_CHECKS_FOR_A_SEMANTIC = tl.core.builtin(lambda: None).__code__  # the wrapper around each builtin, which does no more


def replaces(owner: Any, name: str) -> Callable[[Replacement], None]:
    """Put the decorated function in the place of `owner.name`; it gets the original as its first argument."""

    def decorate(new: Replacement) -> None:
        original = getattr(owner, name, None)
        if original is not None:  # If Triton has renamed it, the self-test decides whether that matters.
            setattr(owner, name, lambda *args, **kwargs: new(original, *args, **kwargs))

    return decorate


def _keep_types() -> None:
    """These run millions of times, so they do without the extra call of `replaces`."""
    make_type, make_tensor, make_dtype = tl.block_type.__init__, tl.tensor.__init__, stock._get_np_dtype
    types: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    dtypes: dict[str, Any] = {}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = shape.values if type(shape) is tl.tuple else shape
        if type(sizes) is not list or set(map(type, sizes)) != {int}:  # 16.0 equals 16, but is no size.
            make_type(self, element_ty, shape)
        elif known := types.get(key := (element_ty.name, *sizes)):
            self.__dict__.update(known)
        else:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if known := tensors.get(type.name):
            self.__dict__.update(known)
            self.handle = handle
        else:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}

    def numpy_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = make_dtype(dtype)
        return dtypes[name]

    tl.block_type.__init__, tl.tensor.__init__, stock._get_np_dtype = block_type, tensor, numpy_dtype


def _keep_broadcasts() -> None:
    broadcast = stock.interpreter_semantic.broadcast_impl_value
    results: dict[tuple[str, str], tuple[Any, Any, tuple[int, ...]]] = {}

    def spread(x: Any, to: Any, shape: tuple[int, ...]) -> Any:
        if x.type.name == to.name:
            return x
        data, dtype = x.handle.data, x.handle.dtype.scalar
        # The strides must be Triton's too, since numpy's order of summing follows them.
        data = np.broadcast_to(data, shape) if x.type.is_block() else np.full(shape, data, stock._get_np_dtype(dtype))
        return tl.tensor(stock.TensorHandle(data, dtype), to)

    def to_one_shape(lhs: Any, rhs: Any) -> tuple[Any, Any]:
        if type(lhs) is not tl.tensor or type(rhs) is not tl.tensor:
            return broadcast(lhs, rhs)
        if known := results.get(key := (lhs.type.name, rhs.type.name)):
            return spread(lhs, known[0], known[2]), spread(rhs, known[1], known[2])
        lhs, rhs = broadcast(lhs, rhs)
        results[key] = lhs.type, rhs.type, tuple(map(int, lhs.shape))
        return lhs, rhs

    stock.interpreter_semantic.broadcast_impl_value = to_one_shape


def _keep_new_axes() -> None:
    expand = stock.interpreter_semantic.expand_dims
    results: dict[tuple[str, int], tuple[Any, Any]] = {}

    def with_axis(input: Any, axis: Any) -> Any:  # Triton's names
        if type(axis) is not int or axis < 0 or not input.type.is_block():
            return expand(input, axis)
        if known := results.get(key := (input.type.name, axis)):
            data = input.handle.data[known[1]]
            return tl.tensor(stock.TensorHandle(data, input.handle.dtype.scalar), known[0])
        out = expand(input, axis)
        results[key] = out.type, (*[slice(None)] * axis, None)
        return out

    stock.interpreter_semantic.expand_dims = with_axis


def _keep_promotions() -> None:
    """Which dtypes the two operands of an operation get. With a number, that depends on its value."""
    semantic = stock.interpreter_semantic
    promote = semantic.binary_op_type_checking_impl
    dtypes_for: Callable[..., list[Any]] = functools.lru_cache(_NUMBERS_KEPT)(lambda *key: [])

    def as_dtype(x: Any, dtype: Any) -> Any:
        if type(x) is not tl.tensor:
            return semantic.scalar_constant(x, dtype)
        return x if x.dtype.name == dtype.name else semantic.cast(x, dtype)

    def to_one_type(lhs: Any, rhs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if type(lhs) not in _OPERANDS or type(rhs) not in _OPERANDS:
            return promote(lhs, rhs, *args, **kwargs)
        left = lhs.dtype.name if type(lhs) is tl.tensor else repr(lhs)
        right = rhs.dtype.name if type(rhs) is tl.tensor else repr(rhs)
        if dtypes := dtypes_for(left, right, *args, *kwargs.items()):
            return semantic.broadcast_impl_value(as_dtype(lhs, dtypes[0]), as_dtype(rhs, dtypes[1]))
        lhs, rhs = promote(lhs, rhs, *args, **kwargs)
        dtypes += lhs.dtype, rhs.dtype
        return lhs, rhs

    semantic.binary_op_type_checking_impl = to_one_type


def _patch_language_less() -> None:
    """Every call of a device function patches the whole language again. Once per module and launch is enough."""
    patched: set[int] = set()

    @replaces(stock.GridExecutor, "__call__")
    def launch(original: Any, *args: Any, **kwargs: Any) -> None:
        patched.clear()
        original(*args, **kwargs)

    @replaces(stock, "_patch_lang")
    def patch_language(original: Any, fn: Any) -> Any:
        if id(fn.__globals__) in patched:
            return None
        patched.add(id(fn.__globals__))
        return original(fn)


@functools.cache
def _interpreted(builtin: Any) -> Any:
    inner = builtin.__wrapped__ if builtin.__code__ is _CHECKS_FOR_A_SEMANTIC else builtin

    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return inner(*args, _semantic=stock.interpreter_semantic, **kwargs)

    return direct(builtin.__name__, call) if builtin.__name__ in OPERATORS else call


def _call_builtins_directly() -> None:
    @replaces(stock, "_patch_builtin")
    def patch_builtins(original: Any, owner: Any, builder: Any, scope: Any) -> None:
        for name, member in list(vars(owner).items()):
            if tl.core.is_builtin(member):
                scope.set_attr(owner, name, _interpreted(member))

    unwrap, plain = tl.core._unwrap_if_constexpr, {*_OPERANDS, tl.dtype, tl.pointer_type, bool, str, type(None)}
    tl.core._unwrap_if_constexpr = lambda x: x if type(x) in plain else unwrap(x)


def install() -> None:
    _call_builtins_directly()
    _keep_types()
    _keep_broadcasts()
    _keep_new_axes()
    _keep_promotions()
    _patch_language_less()
    builder = stock.interpreter_builder  # These overflow checks are computed, but only reported in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
