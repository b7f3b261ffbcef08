"""`moe_lora` as one of transformers' experts implementations. An experts module picks one by a name in its config."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..moe_lora import moe_lora
from .forwards import overriding_forward

NAME = "kerntwin"
Experts = Any  # one of transformers' experts modules, whose classes share no base


class Adapter(NamedTuple):
    """The LoRA factors of one stack of expert weights."""

    A: Tensor  # [E, r, in]
    B: Tensor  # [E, out, r]
    alpha: float


class Proof:
    """Marks experts that have passed their probe. Making one, as unpickling does, registers the implementation."""

    def __init__(self) -> None:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Proof, ()


def runs_kernel(experts: Experts) -> bool:
    """Tell whether a call of this module reaches `moe_lora` now. Another library may have patched it since."""
    is_selected = experts.config._experts_implementation == NAME and hasattr(experts, "_kerntwin_proof")
    return is_selected and overriding_forward(experts) is None


def experts_forward(
    experts: Experts,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Mapping[str, Adapter] | None = None,
) -> Tensor:
    """transformers calls this. `adapters` comes from PEFT's wrappers, by the name of the parameter that each adapts."""
    if not hasattr(experts, "_kerntwin_proof"):  # It only shares a config with a module that was patched.
        _warn("kerntwin has not proven these experts, so they run their own eager code. Call torch_impl.patch(model).")
        return type(experts).forward.__wrapped__(experts, hidden_states, top_k_index, top_k_weights)
    if nn.utils.parametrize.is_parametrized(experts):
        _warn(
            "kerntwin gets these experts' adapters merged into their weights, which is right but slow. "
            "Call torch_impl.patch(model) again after adding adapters."
        )
    return call_kernel(moe_lora, experts, hidden_states, top_k_index, top_k_weights, adapters or {})


def call_kernel(
    kernel: Callable[..., Tensor],
    experts: Experts,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Mapping[str, Adapter],
) -> Tensor:
    """Call `moe_lora`, or a function with its signature, on views of the module's weights."""
    fused = adapters.get("gate_up_proj")
    gate, up = experts.gate_up_proj.chunk(2, 1)
    gate_b, up_b = fused.B.chunk(2, 1) if fused else (None, None)
    A, alpha = (fused.A, fused.alpha) if fused else (None, 0.0)  # Gate and up share one A.
    down_a, down_b, down_alpha = adapters.get("down_proj") or (None, None, 0.0)
    y = kernel(
        hidden_states.to(gate.dtype), top_k_index, top_k_weights.float(), gate, up, experts.down_proj,
        A, gate_b, A, up_b, down_a, down_b, lora_alpha=(alpha, alpha, down_alpha),
    )  # fmt: skip
    return y.to(hidden_states.dtype)


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, stacklevel=3)
