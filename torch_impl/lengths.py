"""Integers that differ between the calls that one plan serves, such as the number of tokens.

A planner computes with a `Length` as with an int. Arithmetic gives a new `Length`, which knows the Python expression
that yields it. A comparison gives a plain bool, and records a condition: the plan serves only those later calls for
which the comparison comes out the same. Whatever needs a real int, such as `range`, records that the value is the same.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

# Python expressions, in the order in which they were recorded. A later one may rely on an earlier one.
Conditions = dict[str, None]


def _divisor(x: "Length | int") -> int:
    return x.divisor if isinstance(x, Length) else abs(x)


def _exact_quotient(a: "Length | int", b: "Length | int") -> int:
    if isinstance(b, int) and is_multiple(a, b):
        return _divisor(a) // abs(b)
    return 1


def _common_divisor(a: "Length | int", b: "Length | int") -> int:
    return math.gcd(_divisor(a), _divisor(b))


# Each operator's function, and what its result is always a multiple of.
_ARITHMETIC: dict[str, tuple[Callable[[int, int], int], Callable[[Any, Any], int]]] = {
    "+": (operator.add, _common_divisor),
    "-": (operator.sub, _common_divisor),
    "*": (operator.mul, lambda a, b: _divisor(a) * _divisor(b)),
    "//": (operator.floordiv, _exact_quotient),
    "%": (operator.mod, _common_divisor),
}


def _arithmetic(symbol: str, reflected: bool = False) -> Callable[["Length", Any], Any]:
    function, divisor_of = _ARITHMETIC[symbol]

    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, Length | int):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        value, divisor = function(value_of(a), value_of(b)), divisor_of(a, b)
        if divisor == 0 or (symbol == "%" and isinstance(b, int) and is_multiple(a, b)):
            return 0
        return Length(value, f"({text_of(a)} {symbol} {text_of(b)})", divisor, self.conditions)

    return method


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Callable[["Length", Any], Any]:
    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, Length | int | float):
            return NotImplemented
        holds, text = function(self.value, value_of(other)), f"{self.text} {symbol} {text_of(other)}"
        self.conditions[text if holds else f"not {text}"] = None
        return holds

    return method


class Length:
    """An integer of a plan that is worked out anew for each call.

    Attributes:
        value: What it is in the call for which the plan is being made.
        text: The Python expression that yields it.
        divisor: A number that it is a multiple of in every call.
        conditions: Where its comparisons are recorded.
    """

    __slots__ = ("conditions", "divisor", "text", "value")

    def __init__(self, value: int, text: str, divisor: int, conditions: Conditions) -> None:
        self.value, self.text, self.divisor, self.conditions = value, text, divisor, conditions

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.conditions[f"{self.text} == {self.value}"] = None
        return self.value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return str(self.value)

    def bit_length(self) -> int:
        self.conditions[f"{self.text}.bit_length() == {self.value.bit_length()}"] = None
        return self.value.bit_length()


def value_of(x: Any) -> Any:
    """Return a number as it is in the present call. This records no condition, so no plan may depend on it."""
    return x.value if isinstance(x, Length) else x


def text_of(x: Length | float) -> str:
    """Return the Python expression for a number."""
    return x.text if isinstance(x, Length) else repr(x)


def is_multiple(x: Length | int, of: int) -> bool:
    """Return whether x is a multiple of that number in every call, which is all that a kernel may be compiled for."""
    return _divisor(x) % of == 0
