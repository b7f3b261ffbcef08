"""PEFT's LoRA on stacks of experts. Its wrappers merge B A into the whole stack on every call; patched, they hand over
the factors. They keep their parameters and methods, so adapters save, load, switch and merge as before.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..moe_lora.validate import LARGEST_RANK

IMPLEMENTATION = "kerntwin"  # among transformers' experts implementations


class Adapter(NamedTuple):
    A: Tensor  # [E, r, in]
    B: Tensor  # [E, out, r]
    alpha: float


def wrappers_in(model: nn.Module) -> list[Any]:
    if "peft" not in sys.modules:
        return []
    from peft.tuners.lora import ParamWrapper

    return [module for module in model.modules() if isinstance(module, ParamWrapper)]


def _active(wrapper: Any) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def obstacles(wrapper: Any) -> Iterator[str]:
    """What `moe_lora` cannot reproduce of a wrapper's active adapters."""
    if wrapper.parameter_name not in ("gate_up_proj", "down_proj"):
        yield f"it has an adapter on {wrapper.parameter_name}"
    for name in _active(wrapper):
        which = f"adapter {name!r} on {wrapper.parameter_name}"
        if getattr(wrapper.lora_dropout[name], "p", 0) > 0:
            yield f"{which} has dropout"
        if wrapper.use_dora.get(name) or name in wrapper.lora_variant:
            yield f"{which} is DoRA or another variant of LoRA"
        if wrapper.lora_B[name].bias is not None:
            yield f"{which} has a bias"
    if (rank := sum(wrapper.r[name] for name in _active(wrapper))) > LARGEST_RANK:
        yield f"the rank on {wrapper.parameter_name} is {rank}, above {LARGEST_RANK}"


def _factors(wrapper: Any, name: str) -> Adapter:
    """As views. The expert is the outer index in PEFT's A, and the inner one in its B."""
    A, B = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    A, B = (x if x.dtype == torch.float32 else x.to(wrapper.get_param().dtype) for x in (A, B))
    A, B = A.unflatten(0, (wrapper.num_experts, -1)), B.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return Adapter(A, B, wrapper.scaling[name] * A.shape[1])


def _joined(adapters: list[Adapter]) -> Adapter:
    """Several adapters are one, with their ranks side by side."""
    if len(adapters) == 1:
        return adapters[0]
    A = torch.cat([each.A for each in adapters], 1)
    return Adapter(A, torch.cat([each.B * (each.alpha / each.A.shape[1]) for each in adapters], 2), A.shape[1])


@functools.cache
def _wrapper_class() -> type:
    from peft.tuners import lora

    class ParamWrapper(lora.ParamWrapper):  # PEFT knows its wrappers by this name.
        __qualname__ = "ParamWrapper"

        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            experts: Any = self.get_base_layer()
            ours = experts.config._experts_implementation == IMPLEMENTATION and "adapter_names" not in kwargs
            if not ours or self.disable_adapters or self.merged or not _active(self) or list(obstacles(self)):
                return super().forward(x, *args, **kwargs)
            own = {self.parameter_name: _joined([_factors(self, name) for name in _active(self)])}
            return self.base_layer(x, *args, **{**kwargs, "adapters": {**kwargs.get("adapters", {}), **own}})

    return ParamWrapper


def __getattr__(name: str) -> type:
    """So that a patched model can be pickled."""
    if name != "ParamWrapper":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _wrapper_class()


def pass_factors_down(wrapper: Any) -> None:
    wrapper.__class__ = _wrapper_class()
    if hasattr(wrapper, "_old_forward"):  # accelerate's hook for a device map holds the bound method.
        wrapper._old_forward = type(wrapper).forward.__get__(wrapper)
