"""Pairing the reference's parameters and buffers with the model's."""

import enum
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..declare.space import as_text
from .locating import Locator, Source, as_it_is, transposed

# flax and others have their own words for a module's main parameter.
_WORDS_FOR_WEIGHT = ("weight", "kernel", "embedding", "scale")


class Role(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()  # It is in a checkpoint.
    TABLE = (
        enum.auto()
    )  # It is a buffer that the code computes, such as RoPE's frequencies, and so a part of the maths.


class Stored(NamedTuple):
    """One of a model's parameters or buffers."""

    value: Tensor
    role: Role
    first_name: str  # If it is tied, the first of its names.
    is_trained: bool = False


@dataclass(eq=False)
class Weight:
    """One of the reference's parameters or buffers.

    Attributes:
        name: What the model calls it, or else what the reference does.
        own: The reference's values.
        value: The values that the reference is run with, in the model's dtype.
        source: Where the model holds it.
        is_trained: Whether the model asks for its gradient.
        is_narrowed: Whether the model rounds it, other than as part of a checkpoint that is cast as a whole.
        is_cast_with_the_rest: Whether the model has it, like most weights, in a narrower dtype than the reference.
        fault: How the model's values differ. `value` is then the model's, so that its code can still be judged.
        remark: What would explain a failure of the code that reads it.
    """

    name: str
    role: Role
    own: Tensor
    value: Tensor
    source: Source | None = None
    is_trained: bool = False
    is_narrowed: bool = False
    is_cast_with_the_rest: bool = False
    fault: str = ""
    remark: str = ""


def _main_dtype(state: Mapping[str, Stored]) -> torch.dtype | None:
    sizes: Counter[torch.dtype] = Counter()
    for x, role, *_ in state.values():
        if role is Role.PARAMETER and x.is_floating_point():
            sizes[x.dtype] += x.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _are_equal(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether the two are equal, once the wider is rounded to the other's dtype."""
    dtype = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
    ours, theirs = ours.to(dtype), theirs.to(ours.device, dtype)
    return ours.shape == theirs.shape and bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())


def _difference(ours: Tensor, theirs: Tensor) -> str:
    ours, theirs = ours.double(), theirs.to(ours.device).double()
    relative = float((ours - theirs).norm() / theirs.norm())
    return f"{int((ours != theirs).sum()):,} of its {ours.numel():,} values differ, by a relative {relative:.1e}"


def _spellings(name: str) -> list[str]:
    owner, dot, last = name.rpartition(".")
    return [name, *(f"{owner}{dot}{word}" for word in _WORDS_FOR_WEIGHT if last in _WORDS_FOR_WEIGHT)]


class _Pairing:
    def __init__(self, ours: Mapping[str, Stored], theirs: Mapping[str, Stored], rename: Callable[[str], str]) -> None:
        self._ours, self._theirs = ours, theirs
        self._dtype, self._their_dtype = _main_dtype(ours), _main_dtype(theirs)
        renamed = {rename(name): name for name in ours}
        self._namesakes: dict[str, str] = {}
        for name, stored in theirs.items():
            spellings = (x for x in _spellings(name) if x == name or x not in theirs)
            found = next((renamed[x] for x in spellings if x in renamed), None)
            if found is not None and ours[found].value.numel() == stored.value.numel():
                self._namesakes[name] = found
        taken = {ours[name].first_name for name in self._namesakes.values()}
        spare = {name: x for name, x in ours.items() if name == x.first_name and name not in taken}
        self._locator = Locator({name: x.value for name, x in spare.items()}, rename)

    def _taken(self, source: Source) -> Tensor:
        return source.take({name: self._ours[name].value for name in source.names})

    def weight(self, their_name: str, device: torch.device) -> Weight:
        own, role, *_ = self._theirs[their_name]
        weight = Weight(self._namesakes.get(their_name, their_name), role, own, own)
        if their_name in self._namesakes:
            self._with_namesake(weight, self._ours[weight.name])
        elif source := self._locator.find(their_name, own):
            weight.source, weight.value = source, self._taken(source)
        elif role is not Role.TABLE:
            weight.remark = f"none of the model's weights was found to hold the reference's {their_name}"
            if own.dtype is self._their_dtype and self._dtype:
                weight.value = own.to(self._dtype)
        weight.value = weight.value.to(device)
        weight.is_trained = any(self._ours[name].is_trained for name in weight.source.names) if weight.source else False
        if own.is_floating_point() and weight.value.element_size() < own.element_size() and not weight.fault:
            weight.is_cast_with_the_rest = own.dtype is self._their_dtype and own.dtype is not self._dtype
            weight.is_narrowed = role is Role.TABLE or not weight.is_cast_with_the_rest
        return weight

    def _with_namesake(self, weight: Weight, ours: Stored) -> None:
        own, name = weight.own, ours.first_name
        straight, turned = as_it_is(name, own.shape), transposed(name, ours.value.shape, own.shape)
        fits_straight = ours.value.squeeze().shape == own.squeeze().shape
        source = straight if fits_straight or not turned else turned
        if _are_equal(self._taken(source), own):
            weight.source, weight.value = source, self._taken(source)
        elif turned and _are_equal(self._taken(turned), own):
            weight.source, weight.value = turned, self._taken(turned)
            weight.remark = f"{weight.name} is the transpose of the reference's"
        elif reordered := Locator({name: ours.value}, str).find(name, own):
            weight.source, weight.value = reordered, self._taken(reordered)
            weight.remark = f"{weight.name} has the reference's rows in another order"
        elif Role.TABLE in (weight.role, ours.role):
            weight.role, weight.value = Role.TABLE, own.to(ours.value.dtype)
            weight.remark = f"{weight.name} is not the reference's: {_difference(self._taken(source), own)}"
            if own.is_floating_point() and _are_equal(self._taken(source), own.to(torch.bfloat16)):
                weight.remark = f"{weight.name} has been rounded to {as_text(torch.bfloat16)}"
        else:
            weight.source, weight.value = source, self._taken(source)
            weight.fault = _difference(weight.value, own)


def pair_weights(
    ours: Mapping[str, Stored], theirs: Mapping[str, Stored], rename: Callable[[str], str], device: torch.device
) -> dict[str, Weight]:
    """Return the reference's weights, by its names. Those that are one tensor in the model are one weight."""
    pairing, weights, tied = _Pairing(ours, theirs, rename), {}, dict[object, Weight]()
    for name in theirs:
        weight = pairing.weight(name, device)
        key: object = theirs[name].first_name, weight.source and weight.source.names
        if weight.name in ours and weight.source and not (weight.fault or weight.remark):
            key = ours[weight.name].first_name, (weight.value.shape,)
        weights[name] = tied.setdefault(key, weight)
    return weights
