"""A shortcut for the commonest operators in Triton's interpreter: on offsets, pointers, masks and fp32.

For those, numpy's rules are Triton's, and numpy broadcasts by itself. Each pair of types still goes through Triton
the first time, which gives the result's type or refuses the pair.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

_NUMBERS = (("int", "int"), ("fp32", "fp32"))
# By the method of a tensor: numpy's function, and the kinds of operand that it gets.
OPERATORS: dict[str, tuple[np.ufunc, tuple[tuple[str, str], ...]]] = {
    "__add__": (np.add, (*_NUMBERS, ("pointer", "int"))),
    "__radd__": (np.add, (("int", "int"),)),
    "__sub__": (np.subtract, _NUMBERS),
    "__mul__": (np.multiply, _NUMBERS),
    "__rmul__": (np.multiply, (("int", "int"),)),
    "__lt__": (np.less, _NUMBERS),
    "__le__": (np.less_equal, _NUMBERS),
    "__gt__": (np.greater, _NUMBERS),
    "__ge__": (np.greater_equal, _NUMBERS),
    "__and__": (np.bitwise_and, (("mask", "mask"),)),
}
_KINDS = {("int32", "int32"): "int", ("int64", "int64"): "int", ("fp32", "float32"): "fp32", ("int1", "bool"): "mask"}


def _kind(x: Any) -> str | None:
    if type(x) is int:
        return "int"
    return "pointer" if x.dtype.is_ptr() else _KINDS.get((x.dtype.name, x.handle.data.dtype.name))


def _on_arrays(function: np.ufunc, x: Any, y: Any) -> Callable[[Any, Any], Any]:
    """For the data of all operands that have the types of x and y."""
    if x.dtype.is_ptr():
        width = max(1, x.handle.get_element_ty().primitive_bitwidth // 8)
        return lambda a, b: a + width * np.array(b, ndmin=1).astype(np.uint64)
    # Triton fills a tile with a scalar, which lays the result out by rows. A later sum's order follows that.
    order: Any = "K" if type(y) is not int and x.type.is_block() and y.type.is_block() else "C"
    if type(y) is not int and x.dtype != y.dtype:
        return lambda a, b: function(a.astype(np.int64, copy=False), b.astype(np.int64, copy=False), order=order)
    return lambda a, b: function(a, b, order=order)


def direct(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter's `method` of that name in `OPERATORS`, with the shortcut."""
    function, kinds = OPERATORS[name]
    known: dict[Any, Any] = {}

    def learn(x: Any, y: Any, b: Any, out: Any) -> Any:
        if (_kind(x), _kind(y)) not in kinds:
            return None
        compute = _on_arrays(function, x, y)
        ours, theirs = compute(x.handle.data, b), out.handle.data
        alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        return (compute, out.handle.dtype, out.type) if alike else None

    def operate(x: Any, y: Any, **named: Any) -> Any:
        if type(y) is tl.constexpr and type(y.value) is int:
            y = y.value
        if type(y) is tl.tensor:
            b = y.handle.data
            of_y: Any = y.type.name, b.dtype, b.shape
        elif type(y) is int and -(2**31) <= y < 2**31:
            b, of_y = y, None
        else:
            return method(x, y, **named)
        a = x.handle.data
        if found := known.get(key := (x.type.name, x.handle.dtype.name, a.dtype, a.shape, of_y)):
            return tl.tensor(stock.TensorHandle(found[0](a, b), found[1]), found[2])
        out = method(x, y, **named)
        if key not in known:
            known[key] = learn(x, y, b, out)
        return out

    return operate
