"""Finding the modules under a model's wrappers, and hooking their calls in a way that torch.compile does not trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ...errors import BadInput

_WRAPPERS = (OptimizedModule, DistributedDataParallel)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """By a name that `model.get_submodule` takes, without the wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    sharded = [name for name, p in model.named_parameters() if type(p).__name__ in ("DTensor", "FlatParameter")]
    if sharded or any(isinstance(module, nn.DataParallel) for module in model.modules()):
        what = f"{sharded[0]} is sharded" if sharded else "it uses DataParallel"
        raise BadInput(f"model: {what}, so one process cannot repeat its step. Use `capture` on the parts you suspect.")
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for name, module in model.named_modules()
        if not isinstance(module, (*_WRAPPERS, torch.jit.ScriptModule))
    }


def called_by_a_loop(module: nn.Module, depth: int = 1) -> Iterator[nn.Module]:
    """The model, and its outermost parts, as in `model.head(model.body(x))`."""
    is_callable = not isinstance(module, _WRAPPERS) and type(module).forward is not nn.Module.forward
    yield from [module] * (is_callable and not isinstance(module, torch.jit.ScriptModule))
    if not is_callable or (depth and not isinstance(module, nn.Sequential)):
        for child in module.children():
            yield from called_by_a_loop(child, depth - is_callable)


def first_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> RemovableHandle:
    """Register `hook(module, args, kwargs)` ahead of the module's other hooks."""
    handle, hooks = module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True), module._forward_pre_hooks
    for key in list(hooks):  # torch 2.11's compiler reads them in the order of insertion, and would mix them up.
        hooks[key] = hooks.pop(key)
    return handle


class Outermost:
    """Around the outermost call among some modules, it calls `before(module, args, kwargs)` and `after(result)`."""

    def __init__(self, before: Callable[..., None], after: Callable[[Any], Any]) -> None:
        self._before, self._after = torch.compiler.disable(before), torch.compiler.disable(after)
        self._open: nn.Module | None = None
        self._depth = 0  # of calls of the open module
        self._wrapped = False  # whether its call came through torch.compile's wrapper

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._open is None:
            self._before(module, args, kwargs)
            self._open = module
        if self._open is module and not self._wrapped:
            self._depth += 1

    def _leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        if self._open is not module or self._wrapped:
            return None
        self._depth -= 1
        if self._depth:
            return None
        self._open = None
        return self._after(result)

    @contextlib.contextmanager
    def attached(self, modules: set[nn.Module]) -> Iterator[None]:
        """`torch.compile(model)` makes a wrapper that the model does not know, so its class's call is wrapped too."""
        original = OptimizedModule.__call__
        for hook in (self._enter, self._leave):  # Otherwise each would be compiled as a function of its own.
            skip_code(hook.__code__)

        @functools.wraps(original)
        def call(wrapper: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
            if self._open is not None or wrapper._orig_mod not in modules:
                return original(wrapper, *args, **kwargs)
            self._before(wrapper._orig_mod, args, kwargs)
            self._open, self._wrapped, result = wrapper._orig_mod, True, None
            try:
                result = original(wrapper, *args, **kwargs)
            finally:
                self._open, self._wrapped = None, False
                result = self._after(result)
            return result

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(OptimizedModule, "__call__", call))
            for module in modules:
                stack.enter_context(first_pre_hook(module, self._enter))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield
