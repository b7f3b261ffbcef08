"""What paged and packed attention have in common: their options' spellings, and their maths in torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...declare import Inputs
from .binding import Binding, Spelling, argument, derived
from .signatures import SPELLINGS

NO_WINDOW = (-1, -1)
KEY_HEADS = (2, 1, 3)
# These have the same meaning in both ops.
SCORE_REGIMES = ("usual", "sharp", "offset", "all-scores-low", "lowest")


def _scale(arguments: Inputs) -> float:
    return arguments["softmax_scale"] or arguments["q"].shape[-1] ** -0.5


def spellings_of_attention(is_causal: Callable[[Inputs], bool]) -> tuple[Spelling, ...]:
    """The parameters of both ops. `is_causal` says whether a call is."""

    def left_only(*names: str, value: Callable[[int], int]) -> Spelling:
        """A window that is one number can only be a causal one."""
        return Spelling(names, lambda arguments: value(arguments["window_size"][0]), ("window_size",), is_causal)

    return (
        argument("q", "query"),
        Spelling(("scale", *SPELLINGS["scale"]), _scale, ("softmax_scale",), overrides=True),
        argument("softcap", "logit_cap", "logits_soft_cap", "soft_cap", "logit_softcap"),
        argument("window_size"),
        left_only("window_left", value=lambda left: left),
        left_only("sliding_window", value=lambda left: left + 1),  # It counts the query's own token.
        derived("dropout_p", value=lambda arguments: 0.0),
        Spelling(("out", "output", "o"), lambda arguments: arguments["out"], ("out",)),
    )


def call_for_output(binding: Binding, given: Inputs, width: int) -> object:
    """Call the kernel, and return its result. One that demands a tensor to write that into gets one of this width."""
    if not binding.demands("out"):
        return binding.call(given)
    out = given["q"].new_empty(*given["q"].shape[:-1], width)
    returned = binding.call(given | {"out": out})
    return out if returned is None else returned


def seen_by(q: Tensor, k: Tensor, causal: bool, window_size: tuple[int, int], bottom_right: bool = True) -> Tensor:
    """The mask [queries, keys] of one sequence."""
    diagonal, (left, right) = len(k) - len(q) if bottom_right else 0, window_size
    is_seen = q.new_ones(len(q), len(k), dtype=torch.bool)
    if causal or right >= 0:
        is_seen = is_seen.tril(diagonal if causal else diagonal + right)
    return is_seen.triu(diagonal - left) if left >= 0 else is_seen


def unfused(
    q: Tensor, k: Tensor, v: Tensor, is_seen: Tensor, scale: float | None, softcap: float, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp of one sequence's queries [T, H, D], computed in fp32."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("thd,shd->ths", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~is_seen[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None].expand(len(q), -1, 1)], -1)
    is_blind = ~is_seen.any(1)[:, None, None]
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return torch.einsum("ths,shd->thd", weights[..., : len(k)], v).to(q.dtype), scores.detach().logsumexp(-1)


def by_torch(
    q: Tensor, k: Tensor, v: Tensor, is_seen: Tensor, scale: float | None, softcap: float, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """As `unfused`, but by torch's own kernel wherever that has the options. It gives no logsumexp."""
    if softcap or sinks is not None or not is_seen.numel():
        return unfused(q, k, v, is_seen, scale, softcap, sinks)
    q, k, v = (x.to(q.dtype).transpose(0, 1)[None].clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN gives no zeros where no key is seen.
        o = F.scaled_dot_product_attention(q, k, v, attn_mask=is_seen, scale=scale, enable_gqa=True)
    return o[0].transpose(0, 1), None


Attend = Callable[..., tuple[Tensor, Tensor | None]]  # `unfused` or `by_torch`
