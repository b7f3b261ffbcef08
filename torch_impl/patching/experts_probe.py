"""The probe of one experts module, with its adapters: its own forward against `moe_lora`'s maths.

Both run on a miniature of the module, with its code and its settings but small random weights. The real weights may be
huge or on no device yet, and they can hide a difference: a new adapter is zero, and a new scale is one.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import adapters, implementation, plain
from .adapters import Wrapper
from .implementation import Experts
from .probing import Results, difference, gradients

_HIDDEN, _INTERMEDIATE = 12, 8
_TOKENS, _MOST_EXPERTS = 8, 4
_MOST_ELEMENTS = 2**24  # of a further tensor, which the miniature has at its real size
_TOLERANCE = 1e-5  # The probe is in fp64, but a forward may pass through fp32.


def probe_experts(experts: Experts, wrappers: list[Wrapper]) -> str | None:
    """Say how the module differs from `moe_lora`, in training or in evaluation. Give None if it does not."""
    for training in (False, True):
        own, ours = (functools.partial(_results, experts, wrappers, training, side) for side in (_own_code, _our_maths))
        if reason := difference(own, ours, _TOLERANCE):
            return reason
    return None


def _own_code(experts: Experts, wrappers: list[Wrapper], inputs: list[Tensor]) -> Tensor:
    return (wrappers[0] if wrappers else experts).forward(*inputs)


def _our_maths(experts: Experts, wrappers: list[Wrapper], inputs: list[Tensor]) -> Tensor:
    factors = {each.parameter_name: adapters.active_factors(each) for each in wrappers if adapters.active_names(each)}
    hidden_states, top_k_index, top_k_weights = inputs
    return implementation.call_kernel(plain.moe_lora, experts, hidden_states, top_k_index, top_k_weights, factors)


def _results(
    real_experts: Experts,
    real_wrappers: list[Wrapper],
    training: bool,
    side: Callable[[Experts, list[Wrapper], list[Tensor]], Tensor],
) -> Results:
    whole = _miniature(real_experts, real_wrappers).train(training)
    wrappers = adapters.wrappers_in(whole)
    experts: Experts = wrappers[0].get_base_layer() if wrappers else whole

    # Tokens of every size, so that a clamp or a norm shows. Routing weights do not sum to 1, so that dividing shows.
    sizes = torch.logspace(-2, 3, _TOKENS, dtype=torch.float64)[:, None]
    x = (sizes * _normal(_TOKENS, experts.down_proj.shape[1])).requires_grad_()
    weights = (2 * torch.rand(_TOKENS, 2, dtype=torch.float32)).double().requires_grad_()
    y = side(experts, wrappers, [x.clone(), _expert_ids(real_experts), weights.clone()])

    y = y / sizes.square()  # The output grows with the square of the size, and every token must count.
    differentiable = {"input": x, "routing weights": weights, **dict(whole.named_parameters())}
    buffers = {f"buffer {name}": buffer for name, buffer in whole.named_buffers()}
    return {"output": y, **gradients([y], differentiable), **buffers}


def _expert_ids(experts: Experts) -> Tensor:
    """Route to the first expert, the last and some between. A module may count experts that have no weights."""
    counts = [x for name, x in vars(experts).items() if name.endswith("_experts") and type(x) is int]
    count = max([len(experts.down_proj), *counts])
    chosen = torch.linspace(0, count - 1, _MOST_EXPERTS, dtype=torch.float64).round().long()
    first = chosen[torch.arange(_TOKENS) % _MOST_EXPERTS]
    return torch.stack([first, first.roll(_MOST_EXPERTS // 2)], 1)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _miniature(experts: Experts, wrappers: list[Wrapper]) -> nn.Module:
    """Copy the experts, inside their wrappers if they have any, with small random weights."""
    E, H, I = experts.down_proj.shape
    if experts.gate_up_proj.shape != (E, 2 * I, H):
        raise ValueError(f"gate_up_proj is {list(experts.gate_up_proj.shape)}, but down_proj is {[E, H, I]}")
    has_further_tensors = len([*experts.parameters(), *experts.buffers()]) > 2  # such as a norm's, whose size is H
    h, i = H if has_further_tensors else _HIDDEN, _INTERMEDIATE
    matrices = {"gate_up_proj": (2 * i, h), "down_proj": (h, i)}
    shapes: dict[int, tuple[int, ...]] = {id(getattr(experts, name)): (E, *shape) for name, shape in matrices.items()}
    for wrapper in wrappers:
        outputs, inputs = matrices[wrapper.parameter_name]
        for name, A in wrapper.lora_A.items():
            B = wrapper.lora_B[name]
            if (len(B.weight), A.weight.shape[1]) != wrapper.get_param().shape[1:]:
                raise ValueError(f"the adapter on {wrapper.parameter_name} is stored transposed")
            shapes |= {id(A.weight): (len(A.weight), inputs), id(B.weight): (outputs, len(A.weight))}

    whole = _random_copy(wrappers[0] if wrappers else experts, shapes)
    for wrapper in adapters.wrappers_in(whole):
        wrapper._disable_adapters, wrapper.merged_adapters = False, []
    small: Experts = whole.get_base_layer() if wrappers else whole  # type: ignore[operator]
    for name, size in vars(experts).items():
        if type(size) is int and name.endswith(("_dim", "_size")):
            if size == I and ("intermediate" in name or "expert" in name):
                setattr(small, name, i)
            elif size == H:
                setattr(small, name, h)
    small.config = copy.copy(experts.config)
    small.config._experts_implementation_internal = _own_implementation(experts)
    return whole


def _own_implementation(experts: Experts) -> str:
    """transformers' own implementations all stand for the eager code. Someone else's may compute anything."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    name = experts.config._experts_implementation
    if name not in ALL_EXPERTS_FUNCTIONS or name == implementation.NAME:
        return "eager"
    return "eager" if getattr(ALL_EXPERTS_FUNCTIONS[name], "__module__", "").startswith("transformers.") else name


def _random_copy(module: nn.Module, shapes: dict[int, tuple[int, ...]]) -> nn.Module:
    """Copy a module without its hooks. Each tensor is drawn anew, in the shape that `shapes` has under its id."""
    made = object.__new__(type(module))
    state = vars(made)
    for name, x in vars(module).items():
        if name.endswith("_hooks"):
            state[name] = OrderedDict()
        elif name not in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):
            state[name] = copy.copy(x) if type(x) in (list, dict, set) else x
    state["_modules"] = {name: x if x is None else _random_copy(x, shapes) for name, x in module._modules.items()}
    state["_buffers"] = {name: _random_like(x, shapes) for name, x in module._buffers.items()}
    state["_parameters"] = dict.fromkeys(module._parameters)
    for name, x in module._parameters.items():
        if (drawn := _random_like(x, shapes)) is not None:
            state["_parameters"][name] = nn.Parameter(drawn)
    return made


def _random_like(x: Tensor | None, shapes: dict[int, tuple[int, ...]]) -> Tensor | None:
    if x is None:
        return None
    if id(x) not in shapes and x.numel() > _MOST_ELEMENTS:
        raise ValueError(f"it has a further tensor of shape {list(x.shape)}")
    if not x.is_floating_point():
        return x.to("cpu", copy=True)
    shape = shapes.get(id(x), x.shape)
    return _normal(*shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 1)
