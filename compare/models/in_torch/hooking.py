"""Being told of each module's call, and leaving the model as it was afterwards."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ...dumps.calls import Args, Kwargs
from ...dumps.describing import positional_names
from ...dumps.rerunning import standing_in
from ..names import without_wrappers

Named = dict[str, object]  # a call's arguments by name, those that came by position first


class Listener(Protocol):
    def enter(self, name: str, module: nn.Module, arguments: Named, positional: int) -> Named:
        """Return the arguments that the module is to get."""

    def leave(self, returned: object) -> object:
        """Return what the caller is to get."""


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by name. One of torch's wrappers gives way to the module inside it."""
    return {without_wrappers(name): module for name, module in model.named_modules()}


def own_buffers(name: str, x: Tensor) -> Tensor:
    """Make the stand-in that keeps a run from changing a buffer."""
    return x if isinstance(x, nn.Parameter) else x.detach().clone()


def _hook(name: str, module: nn.Module, listener: Listener) -> None:
    """The hooks come first and last, so that the user's own count as the module's code."""

    def before(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        names = positional_names(module, len(args))
        named = listener.enter(name, module, {**dict(zip(names, args, strict=True)), **kwargs}, len(args))
        return tuple(named[each] for each in names), {each: named[each] for each in kwargs}

    def after(module: nn.Module, args: Args, returned: object) -> object:
        return listener.leave(returned)

    module.register_forward_pre_hook(torch.compiler.disable(before), prepend=True, with_kwargs=True)
    module.register_forward_hook(torch.compiler.disable(after))


def _plainly(function: Callable[..., object], keeps_random_state: bool, *args: object) -> object:
    return function(*args)


@contextlib.contextmanager
def listened_to(model: nn.Module, listener: Listener, weights: Mapping[str, Tensor] | None = None) -> Iterator[None]:
    """Within this context the listener hears of every call, and the model has `weights` in place of its own."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(standing_in(model, own_buffers))  # It also takes the hooks off again.
        # A reentrant checkpoint would hide its modules' gradients.
        stack.enter_context(mock.patch.object(CheckpointFunction, "apply", staticmethod(_plainly)))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for name, module in modules_of(model).items():
            _hook(name, module, listener)
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for table in tables if weights else ():
                paths = {key: f"{name}.{key}".removeprefix(".") for key, x in table.items() if x is not None}
                table.update({key: weights[path] for key, path in paths.items()})  # type: ignore[index]
        yield
