"""Attention masks, which two models may hold in different forms, and the padding that nobody reads."""

import torch
from torch import Tensor

from ..errors import BadInput
from .calls import Batch

_HIDES = -9984.0  # An additive mask hides a key with this or less. It is -10,000 in bf16.


def is_mask(x: Tensor) -> bool:
    """Return whether x holds booleans, or only zeros and stand-ins for minus infinity."""
    if x.dtype is torch.bool:
        return True
    return x.is_floating_point() and x.element_size() > 1 and bool(((x == 0) | (x <= _HIDES)).all())


def in_the_form_of(ours: Tensor, theirs: Tensor) -> Tensor | None:
    """Return our mask as the other side would hold it. None unless both are masks, and their forms differ."""
    if not (theirs.ndim >= 2 and is_mask(ours) and is_mask(theirs)) or ours.ndim > theirs.ndim:
        return None
    if any(n not in (1, other) for n, other in zip(ours.shape[::-1], theirs.shape[::-1], strict=False)):
        return None
    theirs = theirs.detach().to(ours.device)
    if ours.is_floating_point() == theirs.is_floating_point():
        if not (ours.is_floating_point() and ours.any() and theirs.any()):
            return None
    shown, their_shown = (x == 0 if x.is_floating_point() else x for x in (ours.expand(theirs.shape), theirs))
    if ours.is_floating_point() != theirs.is_floating_point() and (shown == their_shown).float().mean() < 0.5:
        shown = ~shown  # Some code says True for what it hides.
    if not theirs.is_floating_point():
        return shown
    hidden = theirs.min() if theirs.any() else torch.finfo(theirs.dtype).min
    return torch.zeros_like(theirs).masked_fill(~shown, hidden)


def tokens_that_are_read(batch: Batch, mask: Tensor | None) -> Tensor | None:
    """Return [batch, tokens] booleans, from `mask` or else from an `attention_mask`. None if there is no padding."""
    if mask is None:
        given = batch.kwargs.get("attention_mask")
        if not (isinstance(given, Tensor) and given.ndim == 2 and ((given == 0) | (given == 1)).all()):
            return None
        mask = given
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise BadInput("mask: expected a tensor of [batch, tokens], which is True for the tokens that are no padding")
    if not mask.any():
        raise BadInput("mask: every token is padding, so there is nothing to judge")
    return None if mask.all() else mask.bool().cpu()


def spread_over(tokens: Tensor | None, shape: torch.Size) -> Tensor | None:
    """Return the tokens' mask in a shape that broadcasts to this one, if that has a vector for each token."""
    if tokens is None:
        return None
    for leading in (tokens.shape, (tokens.numel(),)):
        if len(shape) > len(leading) and shape[: len(leading)] == leading:
            return tokens.view(*leading, *[1] * (len(shape) - len(leading)))
    return None
