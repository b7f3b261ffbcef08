"""A torch optimizer as the reference of another: telling one from a JAX reference, and reading its options."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer

from ..errors import BadInput
from .case import Kernel
from .constructor import named_arguments, probe_constructor
from .optimizer import Options

# These choose among implementations of the same maths. Each side keeps its own.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_REAL_NUMBERS = ("lr", "decay", "momentum", "dampening", "eps")  # Such an option's default is often written as 0 or 1.
_USUAL_LR = 1e-3


def _unbound(reference: object) -> object:
    return reference.func if isinstance(reference, functools.partial) else reference


def is_torch_optimizer(reference: object) -> bool:
    """Whether it is an optimizer's class, a `partial` of one, or a function whose first argument is `params`."""
    if isinstance(kind := _unbound(reference), type) and issubclass(kind, Optimizer):
        return True
    if not callable(reference):
        return False
    first = next(iter(inspect.signature(reference).parameters.values()), None)
    return first is not None and first.name == "params" and first.default is first.empty


def _arguments(reference: Kernel) -> Iterator[inspect.Parameter]:
    """Its named arguments, and then those of each base class that it hands its `**kwargs` on to."""
    kind = _unbound(reference)
    bases = [base for base in kind.__mro__[1:] if issubclass(base, Optimizer)] if isinstance(kind, type) else []
    constructors: list[Kernel] = [reference, *bases]
    for constructor in constructors:
        if constructor is not Optimizer:
            yield from named_arguments(constructor).values()
        if not any(x.kind is x.VAR_KEYWORD for x in inspect.signature(constructor).parameters.values()):
            return


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | torch.dtype | None)


def torch_defaults(op_name: str, reference: Kernel) -> Options:
    """The reference's options, with their defaults. An argument whose default is not plain data is left alone."""
    defaults: Options = {}
    for argument in _arguments(reference):
        name, default = argument.name, argument.default
        if name in defaults or name in _IMPLEMENTATION:
            continue
        if default is argument.empty and name != "lr":
            raise BadInput(
                f"op {op_name}: expected the reference to have a default for {name}. Give it one by `partial`"
            )
        if default is argument.empty:
            default = _USUAL_LR
        if type(default) is int and ("float" in str(argument.annotation) or name.rpartition("_")[2] in _REAL_NUMBERS):
            default = float(default)
        if _is_plain(default):
            defaults[name] = default
    return defaults


def accepted_by(reference: Kernel, defaults: Options, keys: Options) -> Callable[[Options], bool]:
    """A function that says whether the reference can be built with some options. Its groups get `keys`."""
    answers: dict[str, bool] = {}

    def builds(options: Options) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                probe_constructor(reference, [torch.zeros(2, 2)], options, defaults, [keys])
        except Exception:
            return False
        return True

    def accepts(options: Options) -> bool:
        if (key := repr(options)) not in answers:
            answers[key] = builds(options)
        return answers[key]

    return accepts
