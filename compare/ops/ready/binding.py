"""Calling a kernel by the names of its parameters, for the ops whose libraries agree on no order of arguments."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import NamedTuple

from torch import Tensor

from ...declare import Inputs, Kernel
from ...declare.calling import parameters_of, required
from ...errors import BadInput
from ...harness.failure import KernelFailure
from ...row import Kind
from .signatures import SPELLINGS

_TAKES_ANYTHING = (Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD))


class Spelling(NamedTuple):
    """A parameter that a kernel may have.

    Attributes:
        names: What it may be called. If a kernel has several of these, the first counts.
        value: A function from all the op's arguments to what it gets.
        gives: The op's arguments that the kernel learns from it.
        only_if: A function that says whether it can give those in this call.
        overrides: Whether it gets its value in every call, unless its default is None. Otherwise a default stands
            until a case has one of the arguments that it gives.
    """

    names: tuple[str, ...]
    value: Callable[[Inputs], object]
    gives: tuple[str, ...] = ()
    only_if: Callable[[Inputs], bool] = lambda arguments: True
    overrides: bool = False


def argument(name: str, *others: str, overrides: bool = False) -> Spelling:
    """One of the op's own arguments, which a kernel may also have under these other names."""
    names = (name, *others, *SPELLINGS.get(name, ()))
    return Spelling(names, lambda arguments: arguments[name], (name,), overrides=overrides)


def derived(*names: str, value: Callable[[Inputs], object]) -> Spelling:
    """A parameter that the op lacks, since its value follows from the op's arguments."""
    return Spelling(names, value, overrides=True)


def refusal(reason: str) -> KernelFailure:
    return KernelFailure(Kind.REFUSED, reason)


def _as_it_is_declared(parameter: Parameter, x: object) -> object:
    """Some libraries take a tensor's scale as a tensor, and others as a number."""
    wants_a_number = parameter.annotation in (float, float | None, "float") or isinstance(parameter.default, float)
    return x.item() if wants_a_number and isinstance(x, Tensor) and not x.ndim else x


class Binding:
    """Which of a kernel's parameters gets what. One with an unknown name gets the next argument that has no place.

    Args:
        kernel: Someone's function.
        reference: It has the op's signature.
        spellings: The parameters that a kernel may have.
        hints: The op's arguments that a kernel need not learn, since they change no result.
    """

    def __init__(
        self, kernel: Kernel, reference: Kernel, spellings: Sequence[Spelling], hints: Collection[str] = ()
    ) -> None:
        self._kernel, self._hints = kernel, hints
        self._ours, self._required = inspect.signature(reference).parameters, required(reference)
        parameters = parameters_of(kernel)
        if parameters is None:
            parameters = list(_TAKES_ANYTHING)
        kinds = {parameter.kind for parameter in parameters}
        self._takes_any_keyword = Parameter.VAR_KEYWORD in kinds
        self._theirs = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._bound: dict[str, Spelling] = {}
        for spelling in spellings:
            if name := next((name for name in spelling.names if name in self._theirs.keys() - self._bound), None):
                self._bound[name] = spelling
        left_over = self._bind_by_position()
        self._variadic = left_over if Parameter.VAR_POSITIONAL in kinds else []
        for name, parameter in self._theirs.items():
            if name not in self._bound and parameter.default is parameter.empty:
                raise BadInput(
                    f"the kernel needs `{name}`, which is none of the op's arguments ({', '.join(self._ours)}) in a "
                    "spelling that kerntwin knows. Give it a default, or pass it in a wrapper."
                )

    def _bind_by_position(self) -> list[str]:
        """Give the required arguments that no name has claimed to the unknown parameters. Returns those still left."""
        left = [name for name in self._required if not self.learns(name)]
        for parameter in list(self._theirs.values())[: len(self._required)]:
            if left and parameter.name not in self._bound and parameter.kind is not parameter.KEYWORD_ONLY:
                if parameter.default is parameter.empty or left[0] not in self._hints:
                    self._bound[parameter.name] = argument(left.pop(0))
        return left

    def has(self, *names: str) -> bool:
        """Whether the kernel has a parameter with one of these names."""
        return any(name in self._theirs for name in names)

    def learns(self, name: str) -> bool:
        """Whether some parameter of the kernel's stands for this argument of the op."""
        return any(name in spelling.gives for spelling in self._bound.values())

    def demands(self, name: str) -> bool:
        """Whether some parameter that has no default stands for it."""
        return any(name in x.gives and self._theirs[own].default is Parameter.empty for own, x in self._bound.items())

    def _gets_a_value(self, parameter: Parameter, given: Inputs) -> bool:
        if (spelling := self._bound.get(parameter.name)) is None:
            return False
        if parameter.default is parameter.empty or any(name in given for name in spelling.gives):
            return True
        return spelling.overrides and parameter.default is not None

    def _without_a_parameter(self, given: Inputs, arguments: Inputs) -> Inputs:
        """The given arguments for the kernel's `**options`. If it has none, it has refused them."""
        learnt = {name for x in self._bound.values() if x.only_if(arguments) for name in x.gives}
        others = {name: x for name, x in given.items() if name not in (*learnt, *self._variadic) and x is not None}
        if self._takes_any_keyword:
            return others
        if lacking := [name for name in others if name not in self._hints]:
            raise refusal(f"the kernel has no argument `{lacking[0]}`")
        return {}

    def call(self, given: Inputs) -> object:
        """Call the kernel on the op's arguments, which are given by name."""
        arguments = {name: parameter.default for name, parameter in self._ours.items()} | given
        by_position: list[object] = []
        by_name = self._without_a_parameter(given, arguments)
        for index, (name, parameter) in enumerate(self._theirs.items()):
            if self._gets_a_value(parameter, given):
                x = _as_it_is_declared(parameter, self._bound[name].value(arguments))
                is_leading = index == len(by_position) and parameter.kind is not parameter.KEYWORD_ONLY
                if is_leading and (index < len(self._required) or parameter.kind is parameter.POSITIONAL_ONLY):
                    by_position.append(x)
                else:
                    by_name[name] = x
        return self._kernel(*by_position, *(given[name] for name in self._variadic), **by_name)

    def as_kernel(self, run: Callable[[Inputs], object]) -> Kernel:
        """Give `run`, which takes the arguments as one dict, the op's signature.

        That also shows the kernel's parameters which get nothing, so that a report can name them.
        """

        @functools.wraps(self._kernel, updated=())
        def kernel(*args: object, **options: object) -> object:
            return run(dict(zip(self._required, args, strict=False)) | options)

        fixed = self._kernel.keywords if isinstance(self._kernel, functools.partial) else {}
        options = [p for name, p in self._ours.items() if name not in self._required and self.learns(name)]
        unset = [p for name, p in self._theirs.items() if name not in {*self._bound, *self._ours, *fixed}]
        shown = [self._ours[name] for name in self._required]
        shown += [p.replace(kind=p.KEYWORD_ONLY) for p in (*options, *unset)]
        kernel.__signature__ = inspect.Signature([*shown, _TAKES_ANYTHING[1]])  # type: ignore[attr-defined]
        return kernel
