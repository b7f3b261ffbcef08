"""`causal_conv1d`, with the signature of causal-conv1d's `causal_conv1d_fn`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_ref import serving as reference

from ...declare import Carry, Draw, Inputs, Kernel, Space
from ...declare.case import Choice
from ...declare.space import CALLS
from ..naming import BF16, DTYPES, FP16, FP32
from ..regimes import with_spare_room
from .binding import Binding, argument
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready_with
from .drawing import OFF_OR_ON, ROWS, unusual, usual_but, values

_SPELLINGS = (
    *map(argument, ("x", "weight", "bias", "seq_idx")),
    argument("initial_states", "initial_state"),
    argument("return_final_states", "return_final_state", "output_final_state", overrides=True),
    argument("activation", overrides=True),
)


def _adapt(kernel: Kernel) -> Kernel:
    binding = Binding(kernel, reference.causal_conv1d, _SPELLINGS)

    def run(given: Inputs) -> object:
        returned = binding.call(given)
        return (returned, None) if isinstance(returned, Tensor) else returned

    return binding.as_kernel(run)


def _by_torch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    (B, D, T), W = x.shape, weight.shape[1]
    history = torch.cat([x.new_zeros(B, D, W - 1) if initial_states is None else initial_states.to(x.dtype), x], -1)
    if seq_idx is None:
        y = F.conv1d(history, weight[:, None], bias, groups=D)
    else:
        is_seen = F.pad(seq_idx, (W - 1, 0), value=-1).unfold(1, W, 1) == seq_idx[..., None]
        y = (history.unfold(2, W, 1) * is_seen[:, None] * weight[:, None]).sum(-1)
        y = y if bias is None else y + bias[:, None]
    y = F.silu(y) if activation else y
    return (y, history[..., T:]) if return_final_states else y


def _seq_idx(draw: Draw, B: int, T: int, regime: str) -> Tensor:
    """Each row has cuts of its own. A step of 2 stands for an empty sequence."""
    place = torch.arange(T, device=draw.device)
    if regime == "cuts-at-tile-edges":  # on an edge, and one or two tokens to either side of others
        steps = ((place - place // 16 % 5 + 2) % 16 == 0) | (place % 64 == 0)
        steps = steps.long().repeat(B, 1)
    else:
        share = 0.5 if regime == "short-sequences" else 0.06
        steps = (draw.uniform(B, T, dtype=FP32) < share) * draw.integers(B, T, low=1, high=3)
        steps[0, T // 2] = steps[0, -1] = 1
    steps[:, 0] = 0
    return steps.cumsum(1).int()


def _inputs(draw: Draw, B: int, D: int, T: int, W: int, history: str, regime: str, **choice: Any) -> Inputs:
    def laid_out(length: int) -> Tensor:
        x = values(draw, "usual" if regime == "spare-room" else regime, B, length, D, axis=1)
        x = x * 60 if regime == "saturated" else x  # `exp` overflows on either side.
        x = x if choice["channels_last"] else x.mT.contiguous()
        x = with_spare_room(x, 1, 2) if regime == "spare-room" else x
        return x.mT if choice["channels_last"] else x

    inputs: Inputs = {"x": laid_out(T), "weight": draw.normal(D, W, std=0.5)}
    inputs["bias"] = draw.normal(D) if choice["bias"] else None
    if history == "packed":
        inputs["seq_idx"] = _seq_idx(draw, B, T, regime)
    if history in ("initial", "both"):
        inputs["initial_states"] = laid_out(W - 1)
    if history in ("final", "both"):
        inputs["return_final_states"] = True
    return inputs | unusual(choice, activation=None)


def _fields(choice: Choice) -> dict[str, object]:
    """causal-conv1d itself takes states and packs only with the channels last, and in multiples of 8."""
    return {"optional": choice["history"] != "none" and not (choice["channels_last"] and choice["D"] % 8 == 0)}


_OF_PACKS = ("short-sequences", "cuts-at-tile-edges")
_SPACE = Space(
    _inputs,
    sizes={"T": (37, 2, 1, *ROWS[2:], 3, 300), "D": (40, 72, 21, 1, 8, 64, 128, 136), "B": (2, 1, 3)},
    options={
        "history": ("both", "none", "packed", "initial", "final"),
        "activation": ("silu", None, "swish"),
        "W": (4, 2, 3),
        "bias": (True, False),
        "channels_last": OFF_OR_ON[::-1],
    },
    regimes={"regime": ("usual", "zero-rows", "outliers", "offset", "saturated", "spare-room", *_OF_PACKS)},
    calls=tuple(CALLS),
    allows=lambda choice: choice["history"] == "packed" or choice["regime"] not in _OF_PACKS,
    fields=_fields,
)


def _huge_batch(draw: Draw) -> Inputs:
    x = draw.normal(1025, 512, 4096).mT
    return {"x": x, "weight": draw.normal(4096, 4, std=0.5), "bias": draw.normal(4096), "activation": "silu"}


CAUSAL_CONV1D = ready_with(
    _adapt,
    "causal_conv1d",
    _by_torch,
    in_fp32(_by_torch),
    summary="causal_conv1d(x, weight, bias, seq_idx, initial_states, return_final_states, activation), x as [B,D,T]",
    reference=reference.causal_conv1d,
    outputs=("y", "final_states"),
    axes={
        **dict.fromkeys(("x", "y"), ("batch", "channel", "token")),
        **dict.fromkeys(("initial_states", "final_states"), ("batch", "channel", "tap")),
        **{"weight": ("channel", "tap"), "bias": ("channel",), "seq_idx": ("batch", "token")},
    },
    carry=Carry("token", "initial_states", "final_states"),
    differentiable=("x", "weight", "bias", "initial_states"),
    cases=(
        *in_each_dtype("no-states", usual_but(_SPACE, history="none"), FP32, BF16, every_check=True),
        *in_each_dtype("packed", usual_but(_SPACE, history="packed"), FP32, BF16, every_check=True),
        # A part of the old state, or of the zeros before the first token, is still in the new state.
        *in_each_dtype("one-token", usual_but(_SPACE, T=1), BF16, FP32),
        *in_each_dtype("two-tokens", usual_but(_SPACE, T=2), FP32),
        *in_each_dtype("two-tokens-from-zeros", usual_but(_SPACE, T=2, history="final"), FP32),
        *in_each_dtype("width-4096", usual_but(_SPACE, B=1, D=4096, T=5), *DTYPES),
        *in_each_dtype("long", usual_but(_SPACE, B=1, D=8, T=4100), FP32),
        *in_each_dtype("long-packed", usual_but(_SPACE, B=1, D=8, T=2100, history="packed", regime=_OF_PACKS[1]), FP16),
        *in_each_dtype("mamba2", usual_but(_SPACE, B=1, D=5376, T=2048, history="packed"), gpu_gib=12),
        past_32_bits(_huge_batch, "batch", 1, gpu_gib=48, frozen=("weight", "bias")),
        _SPACE,
    ),
)
