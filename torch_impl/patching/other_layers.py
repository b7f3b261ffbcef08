"""The MoE and linear attention layers that no patcher knows, so that `patch` can say that it left them.

They are told by their names and their parts, since new families appear faster than any list of classes.
"""

import inspect
import re
from collections.abc import Callable, Collection

from torch import nn

from .findings import Finding

_MOE_CLASS = re.compile(r"(Experts|Mo[Ee]|MOE|Mo[Ee](Block|Layer)|SparseMLP|MixtureOf[A-Z]\w*)$")
_LINEAR_ATTENTION_CLASS = re.compile(
    r"(Delta(Net|Rule|Product|Attention)|(Linear|Lightning)Att(entio)?n|Retention|Mamba\d*(Mixer)?|KDA|GDN|GLA"
    r"|(Rwkv|RWKV)\w*Attention|[mx]LSTMLayer|Rglru)\d*$"
)
_LINEAR_ATTENTION_CALL = re.compile(r"delta_rule|delta_attention|(chunk|recurrent)_(kda|gla|linear_attn|retention)")
_SOFTMAX_CALLS = {"ALL_ATTENTION_FUNCTIONS", "softmax", "scaled_dot_product_attention"}


def other_layers(model: nn.Module, known: Collection[str]) -> list[Finding]:
    """Give a finding for each such layer. `known` has the names of those that a patcher has found."""
    findings = []
    for reason_for in (_why_moe_is_left, _why_linear_attention_is_left):
        findings += _innermost(model, known, reason_for)
    return findings


def _innermost(
    model: nn.Module, known: Collection[str], reason_for: Callable[[str, nn.Module], str | None]
) -> list[Finding]:
    """A block and the layer inside it often both look the part. Only the inner one is listed."""
    findings = []
    around_listed: set[str] = set()
    for name, module in reversed(list(model.named_modules())):  # Each module comes after its parts.
        path = name.split(".")
        is_known = any(".".join(path[:length]) in known for length in range(len(path) + 1))
        if name in around_listed or (reason := reason_for(path[-1], module)) is None:
            continue
        if not is_known:
            findings.append(Finding(name, reason))
        around_listed |= {".".join(path[:length]) for length in range(len(path))}
    return findings[::-1]


def _why_moe_is_left(name: str, module: nn.Module) -> str | None:
    kind, parts = type(module).__name__, dict(module.named_children())
    if kind == "LigerExperts":
        return "Liger has replaced its class: apply Liger to the finished model, with model=, or with swiglu=False"
    if name.startswith("shared") or name == "gate" or "Router" in kind:  # These are only parts of such a layer.
        return None
    has_router = any(part == "gate" or "router" in part or "gating" in part for part in parts)
    has_stack = any(x.ndim == 3 for x in module.parameters(recurse=False))
    has_list = any(isinstance(part, nn.ModuleList | nn.ModuleDict) for part in parts.values())
    counts_experts = any("experts" in key and type(x) is int and x > 1 for key, x in vars(module).items())
    is_named_so = name.endswith("experts") or name == "moe" or _MOE_CLASS.search(kind)
    if is_named_so or sum((has_router, has_stack or has_list, counts_experts)) > 1:
        return f"{kind} has no hook for an experts implementation"
    return None


def _why_linear_attention_is_left(name: str, module: nn.Module) -> str | None:
    kind, parts = type(module).__name__, dict(module.named_children())
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    calls = set(code.co_names if code else ())
    is_named_so = name in ("linear_attn", "linear_attention") or _LINEAR_ATTENTION_CLASS.search(kind)
    has_decay = any(hasattr(part, key) for part in (module, *parts.values()) for key in ("A_log", "dt_bias"))
    is_typed_so = getattr(module, "layer_type", None) == "linear_attention"
    looks_so = bool({"o_proj", "out_proj"} & parts.keys()) and (has_decay or is_typed_so)
    # A family's name may end in "Linear", as in KimiLinearAttention, which is softmax attention.
    if (is_named_so and not calls & _SOFTMAX_CALLS) or looks_so or any(map(_LINEAR_ATTENTION_CALL.search, calls)):
        return f"{kind} does not call transformers' functions for Kimi Delta Attention, the one kind with a kernel"
    return None
