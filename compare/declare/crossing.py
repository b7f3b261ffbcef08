"""Crossing a space's regimes with its sizes and options, since a fault may need one of each.

All regimes share the same few sizes and options, the **bases**, and so they share their compiled code.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .case import Choice

_TILE, _LONGEST = 64, 5000
_OPTIONS_TOGETHER = 2  # With more, one option often hides the code of another, as a mask does that of a causal flag.


class _Space(Protocol):
    """What this module reads of a `Space`, which imports it."""

    @property
    def sizes(self) -> Mapping[str, Sequence[Any]]: ...
    @property
    def options(self) -> Mapping[str, Sequence[Any]]: ...
    @property
    def regimes(self) -> Mapping[str, Sequence[Any]]: ...
    @property
    def dimensions(self) -> Mapping[str, Sequence[Any]]: ...
    def allows(self, choice: Choice, /) -> bool: ...
    def completed(self, part: Choice, start: Choice | None = None) -> Choice | None: ...


def _option_covers(space: _Space, together: int) -> list[Choice]:
    """A few allowed choices that between them have each unusual value of each option, with so many in each."""
    left = [(name, x) for name in space.options for x in space.dimensions[name][1:]]
    covers = []
    while left:
        taken = dict([left.pop(0)])
        if choice := space.completed(taken):
            for name, x in left:
                if len(taken) < together and name not in taken and space.allows(choice | {name: x}):
                    choice[name] = taken[name] = x
            left = [(name, x) for name, x in left if choice[name] != x]
            covers.append(choice)
    return covers


def _in_whole_tiles(space: _Space, choice: Choice) -> Choice:
    """Each size becomes the listed power of two that is nearest to a tile. Kernels often drop their masks there."""
    for name in space.sizes:
        whole = [n for n in space.dimensions[name] if 16 <= n <= _LONGEST and n.bit_count() == 1]
        others = [choice | {name: n} for n in sorted(whole, key=lambda n: abs(n - _TILE))]
        choice = next(filter(space.allows, others), choice)
    return choice


def _with_a_long_axis(space: _Space, choice: Choice) -> Choice:
    """The size that can be longest gets many tiles, and a part of another."""
    ragged = [(n, name) for name in space.sizes for n in space.dimensions[name] if n % _TILE and n <= _LONGEST]
    longer = (choice | {name: n} for n, name in sorted(ragged, reverse=True) if n > max(_TILE, choice[name]))
    return next(filter(space.allows, longer), choice)


def _with_each_regime(space: _Space, base: Choice) -> list[Choice]:
    """An option that a regime rules out gives way."""
    kept = {name: base[name] for name in (*space.sizes, "dtype")}
    found = (space.completed(kept | {name: x}, base) for name in space.regimes for x in space.dimensions[name])
    return [choice for choice in found if choice]


def crossed(space: _Space) -> tuple[list[Choice], list[Choice]]:
    """The choices for the quick suite, and those for the full one.

    The quick suite has each regime with each option in whole tiles, each regime along a long axis, and each option in
    each dtype. The full one has each regime on every base in every dtype.
    """
    if not (usual := space.completed({})):
        return [], []
    covers, dtypes = _option_covers(space, _OPTIONS_TOGETHER), list(space.dimensions["dtype"])
    whole = [_in_whole_tiles(space, choice) for choice in (usual, *covers)]
    long = [_with_a_long_axis(space, choice) for choice in (usual, *_option_covers(space, len(space.options))[:1])]

    quick = [choice for base in whole for dtype in dtypes if space.allows(choice := base | {"dtype": dtype})]
    quick_bases = [*whole[1:], long[-1]] if len(covers) > 1 else [*whole, long[-1]]
    in_turn = itertools.cycle([*dtypes[1:], dtypes[0]])  # The 16-bit ones start, since most fast paths take no other.
    for base, dtype in zip(quick_bases, in_turn, strict=False):
        quick += _with_each_regime(space, base | {"dtype": dtype})
    full_bases = [base | {"dtype": dtype} for base in whole + long for dtype in dtypes]
    return quick, [choice for base in full_bases for choice in _with_each_regime(space, base)]
