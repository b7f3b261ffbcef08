"""`sample`: one token for each row of logits, from its best k, and of those from the fewest that make up p."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...declare import Draw, Inputs, Kernel, Space
from ...declare.calling import parameters_of
from ..naming import BF16, FP16, FP32
from ..ready.declaring import in_each_dtype, past_32_bits, ready
from ..ready.signatures import standing_for
from ..regimes import with_spare_room

_K_FIRST, _JOINT = "top_k_first", "joint"
_ROWS_AT_ONCE = 1024
_HALF_ULP = 2.0**-24  # of fp32


def _sample(logits: Tensor, top_k: Tensor, top_p: Tensor, filter_apply_order: str = _K_FIRST) -> Tensor:
    """The reference. With "joint", p is a share of all the probability, and not of what the best k have."""
    probs, ids = logits.float().softmax(-1).sort(-1, descending=True)
    probs = probs * (torch.arange(probs.shape[-1], device=probs.device) < top_k[:, None])
    whole = 1 if filter_apply_order == _JOINT else probs.sum(-1, keepdim=True)
    before = F.pad(probs.cumsum(-1), (1, -1))
    return ids.gather(-1, torch.multinomial(probs * (before < top_p[:, None] * whole), 1))[:, 0]


def _by_threshold(logits: Tensor, top_k: Tensor, top_p: Tensor, filter_apply_order: str = _K_FIRST) -> Tensor:
    """Keep every token that ties with the last one kept, as FlashInfer does, and draw by Gumbel noise."""
    logits = logits.float()
    descending = logits.sort(-1, descending=True).values
    kth = descending.gather(-1, top_k.long()[:, None] - 1)
    probs = (descending if filter_apply_order == _JOINT else descending.where(descending >= kth, -torch.inf)).softmax(
        -1
    )
    last = (probs.cumsum(-1)[:, :-1] < top_p[:, None]).sum(-1, keepdim=True)
    kept = logits.where(logits >= torch.maximum(kth, descending.gather(-1, last)), -torch.inf)
    return (kept.softmax(-1) / torch.empty_like(kept).exponential_().clamp(min=1e-30)).argmax(-1).int()


def _a_few_rows_at_a_time(sample: Kernel) -> Kernel:
    """The sorted copies of the case past 2^31 would not fit."""

    @functools.wraps(sample)
    def in_pieces(*tensors: Tensor, **options: str) -> Tensor:
        pieces = zip(*(x.split(_ROWS_AT_ONCE) for x in tensors), strict=True)
        return torch.cat([sample(*piece, **options) for piece in pieces])

    return in_pieces


def chances(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return the least and the most chance that each token has with a correct sampler.

    Samplers differ where tokens tie at a cut: some keep them all, and some only as many as are needed. A sum that lies
    within rounding of p may fall either way too. So there is a fewest and a most that a row may keep.
    """
    logits, k, p = inputs["logits"].double(), inputs["top_k"].long()[:, None], inputs["top_p"].double()[:, None]
    tokens, probs = logits.shape[-1], logits.softmax(-1)
    descending = logits.sort(-1, descending=True).values
    so_far = descending.softmax(-1).cumsum(-1)

    def ties_with(count: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bounds on the logits whose probability in fp32 may equal that of the last of the best `count`."""
        last = descending.gather(-1, count - 1)
        reach = (16 * _HALF_ULP * (1 + last.abs() + descending[:, :1].abs())).nan_to_num(posinf=0)
        return last - reach, last + reach

    def kept_by_p(of_k: Tensor, rounding: float) -> Tensor:
        whole = 1 if inputs.get("filter_apply_order") == _JOINT else so_far.gather(-1, of_k - 1)
        return torch.minimum(of_k, 1 + (so_far[:, :-1] < (p + rounding) * whole).sum(-1, keepdim=True))

    of_a_sum = _HALF_ULP * (64 + 4 * tokens**0.5)
    fewest = kept_by_p(k, -of_a_sum)
    most = kept_by_p((logits >= ties_with(k)[0]).sum(-1, keepdim=True), of_a_sum)
    is_possible = logits >= ties_with(most)[0]
    is_certain = (logits > ties_with((fewest + 1).clamp(max=tokens))[1]) | (fewest == tokens)
    return probs * is_certain / (probs * is_possible).sum(-1, True), probs * is_possible / so_far.gather(-1, fewest - 1)


def _with_probs_or_a_seed(kernel: Kernel) -> Kernel:
    """A kernel whose first argument is `probs` gets the softmax. One that needs a `seed` gets a new one each time."""
    parameters = parameters_of(kernel) or []
    takes_probs = bool(parameters) and parameters[0].name == "probs"
    needs_a_seed = any(each.name == "seed" and each.default is not None for each in parameters)

    @standing_for(kernel, hidden=("seed",) if needs_a_seed else ())
    def called(logits: Tensor, top_k: Tensor, top_p: Tensor, **options: Any) -> object:
        if needs_a_seed:
            options["seed"] = int(torch.randint(2**31, (), device="cpu"))
        return kernel(logits.softmax(-1, dtype=FP32) if takes_probs else logits, top_k, top_p, **options)

    return called


def _logits(draw: Draw, rows: int, tokens: int, regime: str) -> Tensor:
    x = draw.normal(rows, tokens, std=2)
    x[::4, -1], x[1::4, 0] = x[::4].amax(-1) + 0.5, x[1::4].amax(-1) + 0.5  # A tile's mask may lose either end.
    if regime == "ties":
        x = x.round()
    elif regime == "uniform":
        x = torch.zeros_like(x)
    elif regime == "equal-rows":
        x = x[-1].repeat(rows, 1)
    elif regime == "sharp":
        x = x * 8
    elif regime == "masked":  # As in constrained decoding, five tokens are left, which is often fewer than k.
        places = (torch.arange(tokens, device=draw.device) - draw.integers(rows, 1, high=tokens)) % tokens
        x = x.masked_fill(places >= 5, -torch.inf)
    elif regime == "far-from-zero":  # exp underflows, or overflows, unless they are shifted.
        x[::2] -= 120
        x[1::2] += 120
    return with_spare_room(x, 0, 1) if regime == "spare-room" else x


def _generated(draw: Draw, rows: int, tokens: int, regime: str = "usual", filter_apply_order: str = _K_FIRST) -> Inputs:
    """Each row has a k and a p of its own. All the tokens, or a p of 1, turn that cut off."""
    top_k = draw.integers(rows, low=2, high=300 if regime == "large-k" else 20, dtype=torch.int32).clamp(max=tokens)
    top_p = draw.uniform(rows, low=0.3, high=0.98, dtype=FP32)
    if regime in ("only-p", "no-cut"):
        top_k.fill_(tokens)
    if regime in ("only-k", "no-cut"):
        top_p.fill_(1)
    if regime in ("ties", "masked", "large-k"):
        top_p[::2] = 1
    elif regime == "greedy":
        top_k[::2], top_p[1::2] = 1, 1e-6
    inputs: Inputs = {"logits": _logits(draw, rows, tokens, regime), "top_k": top_k, "top_p": top_p}
    return inputs | ({} if filter_apply_order == _K_FIRST else {"filter_apply_order": filter_apply_order})


def _inputs(rows: int, tokens: int, regime: str = "usual") -> Callable[[Draw], Inputs]:
    return functools.partial(_generated, rows=rows, tokens=tokens, regime=regime)


SAMPLE = ready(
    "sample",
    _a_few_rows_at_a_time(_sample),
    _with_probs_or_a_seed,
    summary="sample(logits, top_k, top_p, filter_apply_order), as FlashInfer's top_k_top_p_sampling_from_logits",
    reference=_sample,
    plain=_a_few_rows_at_a_time(_by_threshold),
    outputs=("ids",),
    axes={"logits": ("row", "token"), **dict.fromkeys(("top_k", "top_p", "ids"), ("row",))},
    cases=(
        *in_each_dtype("few-tokens", _inputs(128, 11), FP32, chances=chances),
        *in_each_dtype("llama-vocabulary", _inputs(4, 128256), BF16, chances=chances),
        *in_each_dtype("nucleus-of-a-vocabulary", _inputs(8, 50257, "only-p"), FP32, chances=chances),
        *in_each_dtype("one-row", _inputs(1, 300), FP16, chances=chances),
        *in_each_dtype("many-rows", _inputs(70000, 100), chances=chances, gpu_gib=4),
        past_32_bits(_inputs(16768, 128256), "row", 128, gpu_gib=40, chances=chances),
        Space(
            _generated,
            sizes={"rows": (67, 33, 128, 1, 2), "tokens": (300, 1100, 256, 2, 31, 4097)},
            options={"filter_apply_order": (_K_FIRST, _JOINT)},
            regimes={
                "regime": (
                    *("usual", "only-k", "only-p", "no-cut", "large-k", "greedy", "ties", "uniform"),
                    *("equal-rows", "sharp", "masked", "far-from-zero", "spare-room"),
                )
            },
            fields=lambda choice: {"chances": chances},
            calls=(),
            every_size=False,
        ),
    ),
)
