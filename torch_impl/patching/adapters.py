"""PEFT's LoRA on stacks of experts.

PEFT's wrappers merge B A into the whole stack on every call. Patched, they hand the two factors to the kernel. They
keep their parameters and methods, so adapters save, load, switch and merge as before.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..moe_lora.validate import LARGEST_RANK
from .forwards import overriding_forward, use_class_forward
from .implementation import Adapter, runs_kernel

Wrapper = Any  # a `peft.tuners.lora.ParamWrapper`


def wrappers_in(model: nn.Module) -> list[Wrapper]:
    """List the wrappers. Of those around one module, the outermost comes first."""
    if "peft" not in sys.modules:
        return []
    from peft.tuners.lora import ParamWrapper

    return [module for module in model.modules() if isinstance(module, ParamWrapper)]


def active_names(wrapper: Wrapper) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def obstacles(wrapper: Wrapper) -> Iterator[str]:
    """Say what `moe_lora` cannot reproduce of a wrapper's active adapters."""
    if wrapper.parameter_name not in ("gate_up_proj", "down_proj"):
        yield f"it has an adapter on {wrapper.parameter_name}"
    if overriding_forward(wrapper) is not None:
        yield f"the forward of its adapter on {wrapper.parameter_name} has been replaced"
    for name in active_names(wrapper):
        which = f"adapter {name!r} on {wrapper.parameter_name}"
        if getattr(wrapper.lora_dropout[name], "p", 0) > 0:
            yield f"{which} has dropout"
        if wrapper.use_dora.get(name) or name in wrapper.lora_variant:
            yield f"{which} is DoRA or another variant of LoRA"
        if wrapper.lora_B[name].bias is not None:
            yield f"{which} has a bias"
    if (rank := sum(wrapper.r[name] for name in active_names(wrapper))) > LARGEST_RANK:
        yield f"the rank on {wrapper.parameter_name} is {rank}, above {LARGEST_RANK}"


def active_factors(wrapper: Wrapper) -> Adapter:
    """Give the factors of the wrapper's active adapters. Several adapters are one, with their ranks side by side."""
    adapters = [_factors(wrapper, name) for name in active_names(wrapper)]
    if len(adapters) == 1:
        return adapters[0]
    A = torch.cat([each.A for each in adapters], 1)
    return Adapter(A, torch.cat([each.B * (each.alpha / each.A.shape[1]) for each in adapters], 2), A.shape[1])


def _factors(wrapper: Wrapper, name: str) -> Adapter:
    """Give one adapter's factors, as views. The expert is the outer index in PEFT's A, and the inner one in its B."""
    A, B = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    A, B = (x if x.dtype == torch.float32 else x.to(wrapper.get_param().dtype) for x in (A, B))
    A, B = A.unflatten(0, (wrapper.num_experts, -1)), B.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return Adapter(A, B, wrapper.scaling[name] * A.shape[1])


def pass_factors_down(wrapper: Wrapper) -> None:
    wrapper.__class__ = _wrapper_class()
    use_class_forward(wrapper)


@functools.cache
def _wrapper_class() -> type:
    from peft.tuners import lora

    class ParamWrapper(lora.ParamWrapper):  # PEFT knows its wrappers by this name.
        __qualname__ = "ParamWrapper"

        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            is_adapting = not (self.disable_adapters or self.merged) and bool(active_names(self))
            is_supported = "adapter_names" not in kwargs and not list(obstacles(self))
            if not (is_adapting and is_supported and runs_kernel(self.get_base_layer())):
                return super().forward(x, *args, **kwargs)
            adapters = {**kwargs.get("adapters", {}), self.parameter_name: active_factors(self)}
            return self.base_layer(x, *args, **{**kwargs, "adapters": adapters})

    return ParamWrapper


def __getattr__(name: str) -> type:
    """pickle finds the patched wrapper's class through this."""
    if name != "ParamWrapper":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _wrapper_class()
