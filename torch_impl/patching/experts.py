"""The patcher for transformers' experts modules: which of them `moe_lora` can stand for, and the switch to it."""

import copy
import functools
import sys
from collections.abc import Iterator

from torch import Tensor, nn

from ..arguments import FLOATS
from . import adapters, implementation
from .adapters import Wrapper
from .experts_probe import probe_experts
from .findings import Finding
from .forwards import overriding_forward, use_class_forward
from .implementation import Experts


def find(model: nn.Module) -> Iterator[Finding]:
    """Yield a finding for each module that has transformers' hook for an experts implementation."""
    if "transformers" not in sys.modules:
        return
    left: list[Experts] = []
    all_wrappers = adapters.wrappers_in(model)
    for name, experts in model.named_modules():
        if not (hasattr(experts, "_apply_gate") and hasattr(experts, "has_gate")):
            continue
        wrappers = [wrapper for wrapper in all_wrappers if wrapper.get_base_layer() is experts]
        while name.endswith(".base_layer"):  # This gives the name that it has without PEFT.
            name = name.removesuffix(".base_layer")
        obstacles = [*_obstacles(experts), *(reason for wrapper in wrappers for reason in adapters.obstacles(wrapper))]
        if reason := "; ".join(obstacles) or probe_experts(experts, wrappers):
            left.append(experts)
            yield Finding(name, reason)
        else:
            yield Finding(name, _what_it_runs(experts, wrappers), functools.partial(_switch, experts, wrappers, left))


def _obstacles(experts: Experts) -> Iterator[str]:
    """Name the known ways in which experts differ from `moe_lora`. The probe finds any other."""
    if not hasattr(type(experts).forward, "__wrapped__"):
        yield "its class replaces the forward that has transformers' hook"
    if overriding_forward(experts) is not None and not _runs_liger(experts):
        yield "its forward has been replaced"
    if experts.has_bias:
        yield "it has biases"
    if not experts.has_gate:
        yield "it has no gate projection"
    if experts.is_transposed or not experts.is_concatenated:
        yield "its weights are stored transposed or interleaved"
    if getattr(experts, "has_post_expert_norm", False):
        yield "it has a norm after each expert"
    for name, part in experts.named_modules():
        if name and (part._forward_hooks or part._forward_pre_hooks):
            yield f"its {name} has a hook, which the kernel would not call"
    yield from _activation_obstacles(experts)
    if experts.has_gate:
        yield from _weight_obstacles(experts)


def _activation_obstacles(experts: Experts) -> Iterator[str]:
    from transformers.activations import SiLUActivation
    from transformers.integrations import moe

    activation = getattr(experts, "act_fn", None)
    if getattr(experts._apply_gate, "__func__", None) is not moe._default_apply_gate:
        yield "its activation is its own _apply_gate, not silu(gate) * up"
    elif type(activation) not in (nn.SiLU, SiLUActivation) and activation is not nn.functional.silu:
        yield f"its activation is {getattr(activation, '__name__', type(activation).__name__)}, not SiLU"


def _weight_obstacles(experts: Experts) -> Iterator[str]:
    for name in ("gate_up_proj", "down_proj"):
        if nn.utils.parametrize.is_parametrized(experts, name):
            yield f"its {name} is parametrized"
            continue
        weight = getattr(experts, name, None)
        if not isinstance(weight, Tensor) or type(weight) not in (Tensor, nn.Parameter):
            yield f"its {name} is a {type(weight).__name__}, not a plain tensor"
        elif weight.dtype not in FLOATS:
            yield f"its {name} is {weight.dtype}, not bf16, fp16 or fp32"


def _runs_liger(experts: Experts) -> bool:
    """Liger's kernel is itself a stand-in for the class's forward, so ours may take its place."""
    return getattr(overriding_forward(experts), "__qualname__", "") == "LigerExperts.forward"


def _what_it_runs(experts: Experts, wrappers: list[Wrapper]) -> str:
    adapted = " and ".join(sorted((wrapper.parameter_name for wrapper in wrappers), reverse=True))
    note = f"moe_lora, with LoRA on {adapted}" if wrappers else "moe_lora, with no adapter"
    return f"{note}, in place of Liger's kernel" if _runs_liger(experts) else note


def _switch(experts: Experts, wrappers: list[Wrapper], left: list[Experts]) -> None:
    for other in left:  # Layers share their config, and these must keep the implementation that it names now.
        other.__dict__.pop("_kerntwin_proof", None)
        if other.config is experts.config:
            other.config = copy.copy(other.config)
    if _runs_liger(experts):
        experts.__dict__.pop("_get_name", None)
        use_class_forward(experts)
    experts._kerntwin_proof = implementation.Proof()
    experts.config._experts_implementation_internal = implementation.NAME  # Its setter would reach sub-configs too.
    for wrapper in wrappers:
        adapters.pass_factors_down(wrapper)
