"""`capture` under torch.compile. Its checks are custom ops, so the graph stays whole and they run with it.

Each op returns copies of the tensors that it checks, and the graph goes on with those. That keeps it from being dropped
or reordered. `entering` also gives a ticket, by which its backward finds the call that `leaving`'s backward has left.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.types import Number
from torch.utils._pytree import tree_flatten, tree_unflatten

from .calls import Call, autocast_dtypes, outputs_of
from .tree import map_tensors, tensors_in


class Checker(Protocol):
    def parameters(self) -> dict[str, Tensor]: ...
    def run(self, args: Any, kwargs: Any, parameters: dict[str, Tensor]) -> Any: ...
    def check_outputs(self, call: Call) -> None: ...
    def check_gradients(self, call: Call) -> None: ...


_CHECKERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_SITES: list[tuple[int, Any, dict[str, torch.dtype]]] = []  # for each traced call: checker, layout and autocast
_IN_BACKWARD: dict[int, tuple[Checker, Call]] = {}  # by ticket
_NUMBERS = itertools.count()
_TENSOR, _TRAINED, _NUMBER = "<tensor>", "<trained>", "<number>"


def register(checker: Checker) -> int:
    _CHECKERS[key := next(_NUMBERS)] = checker
    return key


@torch.compiler.assume_constant_result
def _site(key: int, layout: Any) -> int:
    """Runs while the graph is traced. `layout` is the arguments and the outputs, with a word for each tensor."""
    _SITES.append((key, layout, autocast_dtypes()))
    return len(_SITES) - 1


def _call(site: int, kept: Sequence[Tensor], numbers: Sequence[Number]) -> tuple[Checker, Call]:
    key, layout, autocast = _SITES[site]
    (leaves, structure), tensors, scalars = tree_flatten(layout), iter(kept), iter(numbers)
    fill: dict[str, Callable[[], Any]] = {
        _TENSOR: lambda: next(tensors).detach().clone(),
        _TRAINED: lambda: next(tensors).detach().clone().requires_grad_(),
        _NUMBER: lambda: next(scalars),
    }
    args, kwargs, outputs = tree_unflatten([fill[x]() if x in fill else x for x in leaves], structure)
    return _CHECKERS[key], Call(tuple(args), dict(kwargs), None, autocast, outputs=list(outputs))


@torch.library.custom_op("kerntwin::capture_entering", mutates_args=())
def entering(trained: list[Tensor], like: Tensor) -> list[Tensor]:
    return [*(x.clone() for x in trained), torch.tensor(next(_NUMBERS))]


@torch.library.custom_op("kerntwin::capture_leaving", mutates_args=())
def leaving(
    outputs: list[Tensor], before: list[Tensor], numbers: Sequence[Number], site: int, ticket: Tensor
) -> list[Tensor]:
    checker, call = _call(site, [*before, *outputs], numbers)
    checker.check_outputs(call)
    return [x.clone() for x in outputs]


@torch.library.custom_op("kerntwin::capture_cotangents", mutates_args=())
def _cotangents(
    cotangents: list[Tensor], kept: list[Tensor], numbers: Sequence[Number], site: int, ticket: Tensor
) -> list[Tensor]:
    checker, call = _call(site, kept, numbers)
    places = [i for i, x in enumerate(call.outputs) if x is not None and x.is_floating_point()]
    call.cotangents = {i: x.clone() for i, x in zip(places, cotangents, strict=True)}
    _IN_BACKWARD[int(ticket)] = checker, call
    return [x.clone() for x in cotangents]


@torch.library.custom_op("kerntwin::capture_gradients", mutates_args=())
def _gradients(gradients: list[Tensor], ticket: Tensor) -> list[Tensor]:
    if found := _IN_BACKWARD.pop(int(ticket), None):
        checker, call = found
        places = [i for i, x in enumerate(tensors_in((call.args, call.kwargs))) if x.requires_grad]
        call.gradients = dict(zip(places, gradients, strict=False))
        call.parameter_gradients = dict(zip(checker.parameters(), gradients[len(places) :], strict=True))
        checker.check_gradients(call)
    return [x.clone() for x in gradients]


def _like_the_first(tensors: list[Tensor], *others: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in tensors]


for _op in (leaving, _cotangents, _gradients):
    _op.register_fake(_like_the_first)
entering.register_fake(lambda trained, like: [*_like_the_first(trained), torch.empty((), dtype=torch.int64)])


def _keep_for_leaving(ctx: Any, inputs: Any, output: Any) -> None:
    outputs, before, ctx.numbers, ctx.site, ticket = inputs
    ctx.save_for_backward(ticket, *before, *outputs)
    ctx.floats, ctx.before = [x.is_floating_point() for x in outputs], len(before)


def _leaving_backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    ticket, *kept = ctx.saved_tensors
    passed = iter(_cotangents(list(itertools.compress(cotangents, ctx.floats)), kept, ctx.numbers, ctx.site, ticket))
    numbers: list[None] | None = None if ctx.numbers else []  # torch takes an empty list for one of tensors.
    return [next(passed) if is_float else None for is_float in ctx.floats], [None] * ctx.before, numbers, None, None


leaving.register_autograd(_leaving_backward, setup_context=_keep_for_leaving)
entering.register_autograd(
    lambda ctx, gradients: (_gradients(gradients[:-1], *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[-1]),
)


def _word(x: Any) -> Any:
    if isinstance(x, Tensor):
        return _TRAINED if x.requires_grad else _TENSOR
    if isinstance(x, int | float) and not isinstance(x, bool):
        return _NUMBER  # It may differ from one run of the graph to the next.
    return x if isinstance(x, bool | str | torch.dtype) else None


def checked_call(checker: Checker, key: int, args: Any, kwargs: Any) -> Any:
    """This is traced."""
    leaves, structure = tree_flatten((args, kwargs))
    words, parameters = [_word(x) for x in leaves], checker.parameters()
    before = [x.detach().clone() for x in leaves if isinstance(x, Tensor)]
    numbers = [x for x, word in zip(leaves, words, strict=True) if word == _NUMBER]
    trained = [x for x, word in zip(leaves, words, strict=True) if word == _TRAINED]
    *copies, ticket = entering([*trained, *parameters.values()], before[0] if before else torch.empty(0))
    rest = iter(copies)
    passed = [next(rest) if word == _TRAINED else x for x, word in zip(leaves, words, strict=True)]
    args, kwargs = tree_unflatten(passed, structure)
    result = checker.run(args, kwargs, {name: next(rest) for name in parameters})

    outputs = [None if x is None else _TENSOR for x in outputs_of(result)]
    site = _site(key, (*tree_unflatten(words, structure), outputs))
    checked = iter(leaving(tensors_in(result), before, numbers, site, ticket))
    return map_tensors(lambda x: next(checked), result)
