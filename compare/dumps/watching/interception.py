"""Standing around the call of every module, without putting anything on a module.

A hook would be part of its module: it would travel into copies and pickles, and get no word of a Ctrl-C. So for as long
as there is an interceptor, `nn.Module.__call__` is replaced.

torch.compile compiles each Python function that it meets outside a graph, such as around a graph break. An interceptor
must therefore be marked `@never_compiled`, and do its work in functions that are marked `@torch.compiler.disable`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import torch
from torch import nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code

from ..calls import Args, Kwargs
from ..transforms import is_transforming

Function = TypeVar("Function", bound=Callable[..., object])
Proceed = Callable[[nn.Module, Args, Kwargs], object]


class Interceptor(Protocol):
    def intercept(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Stand in for a module's call. `proceed(module, args, kwargs)` makes it."""

    def needs_graph_break(self, module: nn.Module) -> bool:
        """Tell whether a compiled function must leave its graph to call this module, so that `intercept` runs."""


def never_compiled(function: Function) -> Function:
    """Keep torch.compile from compiling this function. The functions that it calls may still be compiled."""
    skip_code(function.__code__)
    return function


@never_compiled
def _call_plainly(module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    return _torch_call(module, *args, **kwargs)


_torch_call = nn.Module.__call__
_interceptors: tuple[Interceptor, ...] = ()
_chain: Proceed = _call_plainly  # every interceptor, and then torch's own call
_lock = threading.Lock()


@never_compiled
def _call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    if torch.compiler.is_dynamo_compiling():
        comptime(_break_graph_if_needed)
        return _torch_call(module, *args, **kwargs)
    return _chain(module, args, kwargs)


def _break_graph_if_needed(context: ComptimeContext) -> None:
    """torch.compile runs this while it traces. Traced code would tie each graph to one module's identity."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if tracer.one_graph or tracer.error_on_graph_break or is_transforming():
        return
    module = getattr(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker(), "value", None)
    if isinstance(module, nn.Module) and any(each.needs_graph_break(module) for each in _interceptors):
        context.graph_break("kerntwin watches this module's calls")


def _install(interceptors: tuple[Interceptor, ...]) -> None:
    global _torch_call, _interceptors, _chain
    if nn.Module.__call__ is not _call_module and not _interceptors:
        _torch_call = nn.Module.__call__
    chain: Proceed = _call_plainly
    for interceptor in interceptors:
        chain = functools.partial(interceptor.intercept, chain)
    _interceptors, _chain = interceptors, chain
    nn.Module.__call__ = _call_module if interceptors else _torch_call  # type: ignore[method-assign]


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Send every module's calls, in every thread, through the interceptor. These blocks may end in any order."""
    try:
        with _lock:
            _install((*_interceptors, interceptor))
        yield
    finally:
        with _lock:
            _install(tuple(each for each in _interceptors if each is not interceptor))
