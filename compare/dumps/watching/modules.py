"""The modules of a model, under the wrappers of DDP and torch.compile."""

from collections.abc import Iterator

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

from ...errors import BadInput
from ..tensors import local_part

_WRAPPERS = (OptimizedModule, DistributedDataParallel)


def check_watchable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if any(type(x).__name__ in ("DataParallel", "FullyShardedDataParallel") for x in model.modules()):
        raise BadInput(
            "model: DataParallel and FullyShardedDataParallel cannot be watched, though DDP and fully_shard can. "
            "Use `capture` on the parts you suspect."
        )


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """Give each module but the wrappers a name that `model.get_submodule` takes."""
    return {
        module: ".".join(part for part in name.split(".") if part != "_orig_mod")
        for name, module in model.named_modules()
        if not isinstance(module, (*_WRAPPERS, torch.jit.ScriptModule))
    }


def outermost_parts(module: nn.Module, depth: int = 1) -> Iterator[nn.Module]:
    """Yield the modules that a training loop may call: the model, and its parts as in `model.head(model.body(x))`."""
    has_forward = not isinstance(module, _WRAPPERS) and type(module).forward is not nn.Module.forward
    if has_forward and not isinstance(module, torch.jit.ScriptModule):
        yield module
    if not has_forward or (depth and not isinstance(module, nn.Sequential)):
        for child in module.children():
            yield from outermost_parts(child, depth - 1 if has_forward else depth)


def uncompiled(module: nn.Module) -> nn.Module:
    """Give the module inside `torch.compile(module)`, or else the module itself."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def uses_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def is_sharded(model: nn.Module) -> bool:
    """Tell whether the model's parameters are spread over several ranks, so that one alone cannot rerun it."""
    return any(map(uses_fsdp, model.modules())) or any(local_part(x) is not x for x in model.parameters())
