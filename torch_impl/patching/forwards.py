"""The `forward` that a module runs. Libraries override a class's by putting another on the module itself."""

import functools
import types

from torch import nn


def _attribute(module: nn.Module) -> str:
    """accelerate's hook for a device map wraps `forward`, and calls what it has put aside as `_old_forward`."""
    own = module.__dict__
    is_hooked = "_old_forward" in own and isinstance(own.get("forward"), functools.partial)
    return "_old_forward" if is_hooked else "forward"


def overriding_forward(module: nn.Module) -> object:
    """Give the `forward` that this module has in place of its class's, or None."""
    forward = module.__dict__.get(_attribute(module))
    if isinstance(forward, types.MethodType) and forward.__func__ is type(module).forward:
        return None
    return forward


def use_class_forward(module: nn.Module) -> None:
    """Make the module run its class's `forward`, under accelerate's hook if it has one."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)
    if _attribute(module) == "forward":
        vars(module).pop("forward", None)
