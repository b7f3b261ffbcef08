"""`capture` under torch.compile. Its checks are custom ops, so the graph stays whole and they run with it.

One op stands at the entry to the call, and one at its exit. Each returns copies of the tensors that it checks, and the
graph goes on with those, which keeps the op from being dropped or reordered. The entry also gives a ticket, by which
its backward finds the call that the exit's backward has recorded.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.types import Number

from ..declare import Kernel
from .calls import Args, Call, Kwargs, autocast_dtypes
from .storing import record_classes, restored, storable
from .tensors import map_tensors, tensors_in


class Checker(Protocol):
    """What the ops need of one captured kernel."""

    kernel: Kernel
    module: nn.Module | None

    def parameters(self) -> dict[str, Tensor]: ...
    def check_outputs(self, call: Call) -> None: ...
    def check_gradients(self, call: Call) -> None: ...


class _Site(NamedTuple):
    """One traced call of a captured kernel."""

    checker_key: str
    layout: object  # its args, kwargs and result as stored, with a placeholder for each tensor and number
    autocast: dict[str, torch.dtype]


# A custom op takes only tensors and numbers, so it finds these objects by number.
_CHECKERS: weakref.WeakValueDictionary[str, Checker] = weakref.WeakValueDictionary()
_SITES: list[_Site] = []
_CALLS_IN_BACKWARD: dict[int, tuple[Checker, Call]] = {}  # by ticket
_COUNTER = itertools.count()
_TENSOR, _DIFFERENTIABLE, _NUMBER = "<tensor>", "<differentiable>", "<number>"


def register(checker: Checker) -> str:
    """Give the key that `checked_call` needs. It is text, since torch.compile makes a changing number a variable."""
    key = str(next(_COUNTER))
    _CHECKERS[key] = checker
    return key


def checked_call(checker: Checker, key: str, args: Args, kwargs: Kwargs) -> object:
    """Call the kernel between the two ops. torch.compile traces this function."""
    tensors, parameters = tensors_in((args, kwargs)), checker.parameters()
    numbers: list[Number] = []
    layout = storable((args, kwargs), lambda leaf: _placeholder(leaf, numbers))
    inputs = [x.detach().clone() for x in tensors]
    differentiable = [x for x in tensors if x.requires_grad]
    *copies, ticket = _entry([*differentiable, *parameters.values()], inputs[0] if inputs else torch.empty(0))

    remaining = iter(copies)
    args, kwargs = map_tensors(lambda x: next(remaining) if x.requires_grad else x, (args, kwargs))
    with _with_parameters(checker.module, {name: next(remaining) for name in parameters}):
        result = checker.kernel(*args, **kwargs)

    site = _new_site(key, (*layout, storable(result, lambda leaf: _TENSOR if isinstance(leaf, Tensor) else None)))
    checked = iter(_exit(tensors_in(result), inputs, numbers, site, ticket))
    return map_tensors(lambda x: next(checked), result)


def _placeholder(leaf: object, numbers: list[Number]) -> object:
    """Give what stands for a leaf in a layout. A number may differ from run to run, so it is added to `numbers`."""
    if isinstance(leaf, Tensor):
        return _DIFFERENTIABLE if leaf.requires_grad else _TENSOR
    if isinstance(leaf, int | float) and not isinstance(leaf, bool):
        numbers.append(leaf)
        return _NUMBER
    return leaf if isinstance(leaf, bool | str | torch.dtype) else None


@contextlib.contextmanager
def _with_parameters(module: nn.Module | None, parameters: dict[str, Tensor]) -> Iterator[None]:
    """Have the module read these in place of its parameters of the same names."""
    own = {} if module is None else dict(module.named_parameters())
    tables = [] if module is None else [(each._parameters, dict(each._parameters)) for each in module.modules()]
    for table, before in tables:
        table.update({key: parameters[name] for key, x in before.items() for name in parameters if own[name] is x})  # type: ignore[misc]
    try:
        yield
    finally:
        for table, before in tables:
            table.update(before)


@torch.compiler.assume_constant_result
def _new_site(checker_key: str, layout: object) -> int:
    """torch.compile runs this while it traces."""
    _SITES.append(_Site(checker_key, layout, autocast_dtypes()))
    return len(_SITES) - 1


def _rebuild_call(site: int, tensors: Sequence[Tensor], numbers: Sequence[Number]) -> tuple[Checker, Call]:
    """Fill a site's layout with the values of one run of the graph."""
    checker_key, layout, autocast = _SITES[site]
    remaining_tensors, remaining_numbers = iter(tensors), iter(numbers)

    def filled(path: str, leaf: object) -> object:
        if leaf in (_TENSOR, _DIFFERENTIABLE):
            return next(remaining_tensors).detach().clone().requires_grad_(leaf == _DIFFERENTIABLE)
        return next(remaining_numbers) if leaf == _NUMBER else leaf

    checker = _CHECKERS[checker_key]
    args, kwargs, result = restored(layout, record_classes([checker.kernel]), filled)
    return checker, Call(args, kwargs, None, autocast, result=result)


@torch.library.custom_op("kerntwin::capture_entering", mutates_args=())
def _entry(differentiable: list[Tensor], like: Tensor) -> list[Tensor]:
    return [*(x.clone() for x in differentiable), torch.tensor(next(_COUNTER))]


@torch.library.custom_op("kerntwin::capture_leaving", mutates_args=())
def _exit(
    outputs: list[Tensor], inputs: list[Tensor], numbers: Sequence[Number], site: int, ticket: Tensor
) -> list[Tensor]:
    checker, call = _rebuild_call(site, [*inputs, *outputs], numbers)
    checker.check_outputs(call)
    return [x.clone() for x in outputs]


@torch.library.custom_op("kerntwin::capture_cotangents", mutates_args=())
def _keep_cotangents(
    cotangents: list[Tensor], tensors: list[Tensor], numbers: Sequence[Number], site: int, ticket: Tensor
) -> list[Tensor]:
    checker, call = _rebuild_call(site, tensors, numbers)
    positions = [i for i, x in enumerate(call.outputs) if x is not None and x.is_floating_point()]
    call.cotangents = {i: x.clone() for i, x in zip(positions, cotangents, strict=True)}
    _CALLS_IN_BACKWARD[int(ticket)] = checker, call
    return [x.clone() for x in cotangents]


@torch.library.custom_op("kerntwin::capture_gradients", mutates_args=())
def _check_gradients(gradients: list[Tensor], ticket: Tensor) -> list[Tensor]:
    if found := _CALLS_IN_BACKWARD.pop(int(ticket), None):
        checker, call = found
        positions = [i for i, x in enumerate(tensors_in((call.args, call.kwargs))) if x.requires_grad]
        call.gradients = dict(zip(positions, gradients, strict=False))
        call.parameter_gradients = dict(zip(checker.parameters(), gradients[len(positions) :], strict=True))
        checker.check_gradients(call)
    return [x.clone() for x in gradients]


def _empty_copies(tensors: list[Tensor], *other_arguments: object) -> list[Tensor]:
    return [torch.empty_like(x) for x in tensors]


def _save_for_exit(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    call_outputs, call_inputs, ctx.numbers, ctx.site, ticket = inputs
    ctx.save_for_backward(ticket, *call_inputs, *call_outputs)
    ctx.is_float, ctx.input_count = [x.is_floating_point() for x in call_outputs], len(call_inputs)


def _exit_backward(ctx: Any, cotangents: list[Tensor]) -> tuple[object, ...]:
    ticket, *tensors = ctx.saved_tensors
    of_floats = list(itertools.compress(cotangents, ctx.is_float))
    kept = iter(_keep_cotangents(of_floats, tensors, ctx.numbers, ctx.site, ticket))
    for_numbers: list[None] | None = None if ctx.numbers else []  # torch takes an empty list for one of tensors.
    for_outputs = [next(kept) if is_float else None for is_float in ctx.is_float]
    return for_outputs, [None] * ctx.input_count, for_numbers, None, None


for _op in (_exit, _keep_cotangents, _check_gradients):
    _op.register_fake(_empty_copies)
_entry.register_fake(lambda differentiable, like: [*_empty_copies(differentiable), torch.empty((), dtype=torch.int64)])
_exit.register_autograd(_exit_backward, setup_context=_save_for_exit)
_entry.register_autograd(
    lambda ctx, gradients: (_check_gradients(gradients[:-1], *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[-1]),
)
