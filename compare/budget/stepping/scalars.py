"""The errors of the numbers that a torch optimizer computes in Python, such as `1 - beta2**step` or a norm's `.item()`.

A recording has them as exact constants, but a kernel may compute them in fp32, where `1 - 0.999` is off by 1e-5. So the
reference gets floats that know their error, and each constant of the recording is then looked up by its value.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ..noise import SINGLE

_SUM_ERROR = 16 * SINGLE  # A number that is taken from a tensor is most often a long sum.


class Scalar(float):
    """A float with the absolute error that fp32 would give it.

    Attributes:
        error: All of that error.
        fresh: The part of it that arose in `step`. Only that part is handed on to later steps. The tensors carry the
            same errors, which often cancel, so adding them up here would widen the budget without end.
    """

    errors: "ScalarErrors"
    error: float
    fresh: float
    step: int

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)

    def __neg__(self) -> float:
        return self.errors.computed(operator.mul, self, -1)

    def __abs__(self) -> float:
        return -self if self < 0 else self


def _give_arithmetic(name: str) -> None:
    function = getattr(operator, name)
    setattr(Scalar, f"__{name}__", lambda self, other: self.errors.computed(function, self, other))
    setattr(Scalar, f"__r{name}__", lambda self, other: self.errors.computed(function, other, self))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _give_arithmetic(_name)


class ScalarErrors(TorchFunctionMode):
    """It makes the `Scalar`s of one training. Within its context, `.item()` gives one too."""

    def __init__(self) -> None:
        super().__init__()
        self._step = 0
        self._known: dict[float, tuple[float, float]] = {}  # this step's errors and their fresh parts, by magnitude

    def next_step(self) -> None:
        self._step += 1
        self._known = {}

    def _note(self, value: float, error: float, fresh: float) -> None:
        self._known[abs(value)] = max((error, fresh), self._known.get(abs(value), (0.0, 0.0)))

    def _made(self, value: float, error: float, fresh: float) -> float:
        if not (value and math.isfinite(value) and math.isfinite(error)):
            return value
        made = Scalar(value)
        made.errors, made.error, made.fresh, made.step = self, error, fresh, self._step
        self._note(value, error, fresh)
        root = math.sqrt(abs(value))  # `math.sqrt` gives a plain float, so its result is noted beforehand.
        for derived in (root, 1 / root):
            self._note(derived, derived * error / abs(value) / 2, derived * fresh / abs(value) / 2)
        return made

    def of_options(self, options: Mapping[str, object]) -> dict[str, object]:
        """The same options, with each float as a kernel gets it."""

        def given(x: object) -> object:
            return self._made(x, SINGLE * abs(x), SINGLE * abs(x)) if type(x) is float else x

        return tree_map(given, dict(options))

    def _errors_of(self, x: float) -> tuple[float, float]:
        if isinstance(x, Scalar):
            return (x.error, x.fresh) if x.step == self._step else (x.fresh, 0.0)
        if isinstance(x, int) or x.is_integer():  # such as a count of steps
            return 0.0, 0.0
        return self._known.get(abs(x), (0.0, 0.0))

    def computed(self, function: Callable[[float, float], float], left: object, right: object) -> float:
        """The result of one operation. Its error is its own rounding, and what its operands' errors move it by."""
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        a, b = float(left), float(right)
        value = function(a, b)
        if not isinstance(value, float):
            return value
        errors = []
        for of_a, of_b in zip(self._errors_of(left), self._errors_of(right), strict=True):
            try:
                moved = abs(function(a + of_a, b) - value), abs(function(a, b + of_b) - value)
            except ArithmeticError:
                return value
            errors.append(math.hypot(*moved, SINGLE * value))
        return self._made(value, *errors)

    def relative(self, number: float) -> float:
        """The relative error of a constant in this step's recording."""
        error, _ = self._known.get(abs(number), (0.0, 0.0))
        return max(SINGLE, error / abs(number)) if error else SINGLE

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.item, Tensor.__float__) and isinstance(result, float) and not result.is_integer():
            dtype = args[0].dtype
            error = abs(result) * max(_SUM_ERROR, torch.finfo(dtype).eps)
            made = self._made(result, error, error)
            return made if func is Tensor.item else result  # `float()` must give a plain float.
        for x in (*args, *(kwargs or {}).values()):
            if isinstance(x, Scalar):  # It may be one that an earlier step has left.
                self._note(x, *self._errors_of(x))
        return result
