"""A prefill and the steps of decoding after it, joined into the one call over all tokens that they stand for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BadInput
from .calls import WRITTEN, Batch, Crossing, ModuleCall, Seen
from .values import copied

Decode = int | Callable[..., object]
_CACHE = "past_key_values"


def tokens_of(batch: Batch) -> Tensor:
    """Return the first tensor of [batch, tokens, ...] among the arguments."""
    named = [batch.kwargs.get(name) for name in ("input_ids", "inputs_embeds")]
    found = [x for x in (*batch.args, *named, *batch.kwargs.values()) if isinstance(x, Tensor) and x.ndim >= 2]
    if not found:
        raise BadInput("decode: expected a tensor of [batch, tokens] among the arguments")
    return found[0]


def _as_transformers_does(model: nn.Module, batch: Batch, steps: int) -> None:
    shape = tokens_of(batch).shape[:2]
    if not 0 < steps < shape[1] - 1:
        raise BadInput(f"decode: expected from 1 to {shape[1] - 2} steps for {shape[1]} tokens, got {steps}")
    if "labels" in batch.kwargs or batch.kwargs.get(_CACHE) is not None:
        raise BadInput(f"decode: leave out `labels` and `{_CACHE}`. The steps make their own cache, and have no loss.")

    def cut(x: object, start: int, stop: int) -> object:
        return x[:, start:stop] if isinstance(x, Tensor) and x.shape[:2] == shape else x

    cache: dict[str, Any] = {}
    stops = range(shape[1] - steps, shape[1] + 1)
    for start, stop in zip((0, *stops), stops, strict=False):
        kwargs = {name: cut(x, 0 if name == "attention_mask" else start, stop) for name, x in batch.kwargs.items()}
        returned = model(*(cut(x, start, stop) for x in batch.args), **kwargs | cache | {"use_cache": True})
        cache = {name: x for name in (_CACHE, "cache_params") if (x := getattr(returned, name, None)) is not None}
        if not cache:
            raise BadInput(f"decode: the model returns no `{_CACHE}`. Give a function that decodes, and not a number.")


def decoding(batch: Batch, decode: Decode) -> Callable[[nn.Module], object]:
    """Return a function that takes a model through the batch's tokens in several calls."""
    args, kwargs = own = copied(batch)
    if callable(decode):
        return lambda model: decode(model, *args, **kwargs)
    return lambda model: _as_transformers_does(model, own, decode)


class _Joiner:
    def __init__(self, sequences: int, lengths: Sequence[int]) -> None:
        self._sequences, self._lengths = sequences, lengths

    def _tensor(self, pieces: Sequence[Tensor]) -> Tensor | None:
        """Join along the one axis that grows with the tokens. A mask has two of those, and is left out."""
        first = pieces[0]
        if any((x.ndim, x.dtype) != (first.ndim, first.dtype) for x in pieces):
            return None
        axes = [axis for axis in range(first.ndim) if len({x.shape[axis] for x in pieces}) > 1]
        if not axes:
            return first if all(torch.equal(x, first) for x in pieces) else None
        for per_token in (1, self._sequences):
            if len(axes) == 1 and [x.shape[axes[0]] for x in pieces] == [per_token * n for n in self._lengths]:
                apart = [x.unflatten(axes[0], (per_token, -1)) for x in pieces]
                return torch.cat(apart, axes[0] + 1).flatten(axes[0], axes[0] + 1)
        return None

    def _crossing(self, crossings: Sequence[Crossing]) -> Crossing:
        first = crossings[0]
        joined = Crossing(first.time, plain={path: x for path, x in first.plain.items() if x is None})
        for path, seen in first.tensors.items():
            if not (seen.in_object or path.startswith(f"{WRITTEN}.")) and all(path in x.tensors for x in crossings):
                if (value := self._tensor([x.tensors[path].value for x in crossings])) is not None:
                    joined.tensors[path] = Seen(value)
        return joined

    def call(self, calls: Sequence[ModuleCall]) -> ModuleCall:
        """A module that is not called equally often in every step counts as its parent's code."""
        first, children = calls[0], list[ModuleCall]()
        for name in dict.fromkeys(child.name for child in first.children):
            by_step = [[child for child in call.children if child.name == name] for call in calls]
            if len(set(map(len, by_step))) == 1:
                children += map(self.call, zip(*by_step, strict=True))
        given, made = self._crossing([x.given for x in calls]), self._crossing([x.made for x in calls])
        children = [child for child in children if child.made.tensors]
        return dataclasses.replace(first, given=given, made=made, children=sorted(children, key=lambda x: x.given.time))


def joined(calls: Sequence[ModuleCall], batch: Batch) -> ModuleCall:
    """Return the calls of a model as one. It has the tensors of all tokens, and no cache."""
    sequences, length = tokens_of(batch).shape[:2]
    lengths = [
        next((x.value.shape[1] for x in call.given.tensors.values() if x.value.ndim >= 2 and not x.in_object), 0)
        for call in calls
    ]
    if sum(lengths) != length or len(set(lengths)) < 2:
        raise BadInput(
            f"decode: expected the model to be called on each of the {length} tokens once, first on several and then "
            f"on fewer. It was called on {', '.join(map(str, lengths)) or 'none'}."
        )
    return _Joiner(sequences, lengths).call(calls)
