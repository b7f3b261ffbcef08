"""`fused_add_rms_norm`: a residual's sum and its norm. Servers write both over the inputs, and trainers return them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from jax_ref import serving as reference

from ...declare import Draw, Inputs, Kernel, Space
from ..naming import BF16, DTYPES, FP16, FP32
from ..regimes import largest
from .binding import Binding, argument, derived
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready_with
from .drawing import ROWS, VALUES, WIDTHS, no_backward_at_extremes, usual_but, values

_SPELLINGS = (
    argument("x", "input", "hidden_states"),
    argument("residual"),
    argument("weight"),
    argument("eps", "epsilon", "variance_epsilon"),
    # These two are of flash-attention's and fla's norms.
    derived("bias", value=lambda arguments: None),
    derived("prenorm", value=lambda arguments: True),
)


def _adapt(kernel: Kernel) -> Kernel:
    binding = Binding(kernel, reference.fused_add_rms_norm, _SPELLINGS)

    def run(given: Inputs) -> object:
        """What the kernel does not return, it has written in place. Unless autograd saw that, it has no backward."""
        x, residual = given["x"], given["residual"]
        steps_before = {id(each): each.grad_fn for each in (x, residual)}
        returned = binding.call(given)
        if returned is None:
            return x.detach(), residual.detach()
        results = (returned, residual) if isinstance(returned, Tensor) else returned
        if not isinstance(results, tuple | list):
            return results
        if any(id(y) in steps_before and y.grad_fn is steps_before[id(y)] for y in results):
            return tuple(y.detach() for y in results)
        return results

    return binding.as_kernel(run)


def _by_torch(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def _inputs(draw: Draw, rows: int, width: int, eps: float, regime: str) -> Inputs:
    x, residual = (values(draw, regime, rows, width) for _ in range(2))
    if regime == "large-residual":  # as deep in a model. Its squares overflow fp16.
        x, residual = x * 20, residual * 300
    elif regime == "cancelling":
        residual = residual / 16 - x
    elif regime == "largest":  # The sum of a row's squares just fits.
        x, residual = (each * largest(draw.dtype, 54, 11) for each in (x, residual))
    elif regime == "spare-room":  # Each has a stride of its own.
        residual = residual.contiguous()
    return {"x": x, "residual": residual, "weight": draw.normal(width, mean=1), "eps": eps}


_SPACE = Space(
    _inputs,
    sizes={"rows": ROWS, "width": tuple(n for n in WIDTHS if n > 2)},
    options={"eps": (1e-6, 0.1)},
    regimes={"regime": (*VALUES, "offset", "large-residual", "cancelling", "largest", "spare-room")},
    fields=no_backward_at_extremes,
)
_ROWS_AND_CHANNELS: dict[str, Any] = dict.fromkeys(("x", "residual", "y", "sum"), ("token", "channel"))
FUSED_ADD_RMS_NORM = ready_with(
    _adapt,
    "fused_add_rms_norm",
    _by_torch,
    in_fp32(_by_torch),
    summary="fused_add_rms_norm(x, residual, weight, eps), in place as vLLM's, or returning the norm and the sum",
    reference=reference.fused_add_rms_norm,
    kernel_form=reference.fused_add_rms_norm_of_the_stored_sum,
    outputs=("y", "sum"),
    axes=_ROWS_AND_CHANNELS,
    differentiable=("x", "residual", "weight"),
    mutates=("x", "residual", "dy", "dsum"),
    cases=(
        *in_each_dtype("odd-width", usual_but(_SPACE, rows=37, width=300), BF16, FP32, every_check=True),
        *in_each_dtype("large-residual", usual_but(_SPACE, width=300, regime="large-residual"), FP16),
        *in_each_dtype("width-4096", usual_but(_SPACE, rows=3, width=4096), *DTYPES),
        *in_each_dtype("width-12288", usual_but(_SPACE, rows=3, width=12288), *DTYPES),
        *in_each_dtype("many-rows", usual_but(_SPACE, rows=70000), gpu_gib=3),
        past_32_bits(usual_but(_SPACE, rows=2**19 + 128, width=4096), "token", 32, gpu_gib=56, gradients=False),
        _SPACE,
    ),
)
