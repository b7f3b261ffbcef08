"""transformers' experts modules. They pick their forward by a name in their config, and `moe_lora` gets one."""

import copy
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import FLOATS
from ..moe_lora import moe_lora
from . import adapters as lora
from .findings import Finding


def experts_forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Mapping[str, lora.Adapter] | None = None,
) -> Tensor:
    """What transformers calls. `adapters` comes from PEFT's wrappers, by the name of the parameter that each adapts."""
    if not torch.compiler.is_compiling() and nn.utils.parametrize.is_parametrized(experts):
        warnings.warn(
            "kerntwin gets these experts' adapters merged into their weights, which is right but slow. "
            "Call torch_impl.patch(model) again after adding adapters.",
            stacklevel=2,
        )
    first, second = (adapters or {}).get("gate_up_proj"), (adapters or {}).get("down_proj")
    gate, up = experts.gate_up_proj.chunk(2, 1)
    gate_b, up_b = first.B.chunk(2, 1) if first else (None, None)
    A, alpha = (first.A, first.alpha) if first else (None, 0.0)  # The fused projection has one A.
    down_a, down_b, down_alpha = second or (None, None, 0.0)
    y = moe_lora(
        hidden_states.to(gate.dtype), top_k_index, top_k_weights.float(), gate, up, experts.down_proj,
        A, gate_b, A, up_b, down_a, down_b, lora_alpha=(alpha, alpha, down_alpha),
    )  # fmt: skip
    return y.to(hidden_states.dtype)


def _obstacles(experts: Any) -> Iterator[str]:
    """What `moe_lora` cannot reproduce of an experts module."""
    from transformers.activations import SiLUActivation
    from transformers.integrations import moe

    if not hasattr(type(experts).forward, "__wrapped__"):
        yield "its class replaces the forward that has transformers' hook"
    if experts.has_bias:
        yield "it has biases"
    if not experts.has_gate:
        yield "it has no gate projection"
    if experts.is_transposed or not experts.is_concatenated:
        yield "its weights are stored transposed or interleaved"
    activation = getattr(experts, "act_fn", None)
    if getattr(experts._apply_gate, "__func__", None) is not moe._default_apply_gate:
        yield "its activation is its own _apply_gate, not silu(gate) * up"
    elif type(activation) not in (nn.SiLU, SiLUActivation) and activation is not nn.functional.silu:
        yield f"its activation is {getattr(activation, '__name__', type(activation).__name__)}, not SiLU"
    for name in ("gate_up_proj", "down_proj") if experts.has_gate else ():
        weight = getattr(experts, name, None)
        if not isinstance(weight, Tensor) or type(weight) not in (Tensor, nn.Parameter):
            yield f"its {name} is a {type(weight).__name__}, not a plain tensor"
        elif weight.dtype not in FLOATS:
            yield f"its {name} is {weight.dtype}, not bf16, fp16 or fp32"


def _switch(experts: Any, wrappers: list[Any], left: list[Any]) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(lora.IMPLEMENTATION, experts_forward)
    for other in left:  # Layers share their config, and these must keep the implementation that it names now.
        if other.config is experts.config:
            other.config = copy.copy(other.config)
    experts.config._experts_implementation_internal = lora.IMPLEMENTATION  # Its setter would reach sub-configs too.
    for wrapper in wrappers:
        lora.pass_factors_down(wrapper)


def find(model: nn.Module) -> Iterator[Finding]:
    if "transformers" not in sys.modules:
        return
    left: list[nn.Module] = []
    wrappers = lora.wrappers_in(model)
    for name, module in model.named_modules():
        if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
            if name.rpartition(".")[2] == "experts" and not hasattr(module, "base_layer"):
                yield Finding(name, f"a {type(module).__name__} has no hook for an experts implementation")
            continue
        own = [wrapper for wrapper in wrappers if wrapper.get_base_layer() is module]
        while name.endswith(".base_layer"):  # the name that it has without PEFT
            name = name.removesuffix(".base_layer")
        if why := [*_obstacles(module), *(reason for wrapper in own for reason in lora.obstacles(wrapper))]:
            left.append(module)
            yield Finding(name, "; ".join(why))
        else:
            adapted = " and ".join(sorted((wrapper.parameter_name for wrapper in own), reverse=True))
            note = f"moe_lora, with LoRA on {adapted}" if own else "moe_lora, with no adapter"
            yield Finding(name, note, functools.partial(_switch, module, own, left))
