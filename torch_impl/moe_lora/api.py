"""The public MoE-LoRA functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..meshes import is_dtensor
from .across import across_ranks
from .operands import Operands
from .ops import call
from .runs import gradients, outputs
from .trace import Trace
from .validate import validate


def moe_lora(
    input_data: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_proj: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    gate_lora_a: Tensor | None,
    gate_lora_b: Tensor | None,
    up_lora_a: Tensor | None,
    up_lora_b: Tensor | None,
    down_lora_a: Tensor | None,
    down_lora_b: Tensor | None,
    *,
    lora_alpha: float | Sequence[float],
) -> Tensor:
    """Run a mixture of experts that has a LoRA adapter on each expert's three projections.

    y[t] is the sum over slots s of weights[t, s] * down(silu(gate(x[t])) * up(x[t])), with expert expert_ids[t, s].
    Each projection is x W^T + (lora_alpha / r) (x A^T) B^T, with its own rank r. Every float tensor can have a
    gradient, and its bits repeat. The tensors may have any strides, and may share memory.

    They may be DTensors, with the weights cut along E or I. Every rank must then make the call, and its backward.

    Args:
        input_data: [T, H], in bf16, fp16 or fp32. The three base weights have its dtype.
        expert_ids: [T, k], int32 or int64. An id outside 0..E-1 contributes exactly zero.
        weights: [T, k], in fp32 or the input's dtype. They are not renormalised.
        gate_proj, up_proj: [E, I, H].
        down_proj: [E, H, I].
        gate_lora_a, up_lora_a: [E, r, H], with r from 1 to 128. Every factor is in fp32 or the input's dtype. Both
            factors are None for a projection that has no adapter.
        gate_lora_b, up_lora_b: [E, I, r].
        down_lora_a: [E, r, I].
        down_lora_b: [E, H, r].
        lora_alpha: One number, or those of gate, up and down. A tensor is refused, since it would get no gradient.

    Returns:
        y [T, H], in the input's dtype.

    Example:
        >>> weights, expert_ids = router_logits.softmax(-1).topk(8)
        >>> base, adapters = (gate, up, down), (gate_a, gate_b, up_a, up_b, None, None)  # Down has no adapter.
        >>> y = torch_impl.moe_lora(x, expert_ids, weights, *base, *adapters, lora_alpha=32)
    """
    given = Operands(
        input_data, expert_ids, weights, gate_proj, up_proj, down_proj,
        gate_lora_a, gate_lora_b, up_lora_a, up_lora_b, down_lora_a, down_lora_b,
    )  # fmt: skip
    if any(map(is_dtensor, given)):
        eagerly = torch.compiler.disable(across_ranks) if torch.compiler.is_compiling() else across_ranks
        return eagerly(given, lora_alpha, moe_lora)
    return call(*validate(given, lora_alpha))


@torch.no_grad()
def moe_lora_stages(
    *tensors: Tensor, lora_alpha: float | Sequence[float], dy: Tensor | None = None, **named: Tensor
) -> dict[str, Tensor]:
    """Run the kernels of `moe_lora` on its arguments, and return what each stage produced.

    Args:
        *tensors: The tensors of `moe_lora`, in its order.
        lora_alpha: As in `moe_lora`.
        dy: The cotangent [T, H]. If it is given, the backward runs too.
        **named: The tensors of `moe_lora` that come by name.

    Returns:
        Tensors by name, with zeros in the slots that are skipped. `gate`, `up` and `hidden` are [T, k, I], `down` is
        [T, k, H] and `y` is [T, H].

        With `dy` there are more. `dhidden` [T, k, I] is the gradient of hidden before the routing weight, `dgate` and
        `dup` are after it, and `dslots` [T, k, H] is each slot's share of the input's gradient. The gradient of an
        argument x is "dx". A base weight has one only if it requires it.

    Example:
        >>> stages = torch_impl.moe_lora_stages(**arguments)
        >>> largest = stages["hidden"].abs().max()
    """
    given = Operands(*tensors, **named)
    x, alphas = validate(given, lora_alpha, dy)
    trace = Trace(x, dy is not None)
    y, gate_up, *lows = outputs(x, alphas, True, trace)
    results = {"y": y}
    if dy is not None:
        present = {name: each for name, each in given._asdict().items() if each is not None and name != "expert_ids"}
        wanted = [name for name, each in present.items() if each.requires_grad or not name.endswith("_proj")]
        found = gradients(x, alphas, (gate_up.to(x.inner_dtype), *lows), dy, wanted, trace)
        results |= {f"d{name}": each for name, each in zip(wanted, found, strict=True)}
    return trace.stages | results
