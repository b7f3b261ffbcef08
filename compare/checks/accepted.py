"""A kernel that refuses a generated case still meets that case's regime, at the nearest choice that it accepts."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..declare import Case, Space
from ..declare.case import Choice
from ..harness.failure import KernelFailure
from ..row import Kind

_FAVOURITES = (128, 64, 256, 32, 16)  # the sizes that a kernel with one fixed size most likely has
_MOST_CHANGED_OPTIONS, _MOST_PROBES = 4, 6000


class AcceptedChoices:
    """It finds out by trial which of a space's choices a kernel accepts."""

    def __init__(self, space: Space, probe: Callable[[Case], None]) -> None:
        """`probe` calls the kernel on a case."""
        self._space, self._probe = space, probe
        self._answers: dict[str, bool] = {}
        self._refusable = [*space.sizes, *space.options, "dtype"]
        # One choice that the kernel accepts, from which the others are sought
        self._anchor = next(filter(self._accepts, itertools.islice(self._guesses(), _MOST_PROBES)), None)
        for name in space.sizes:  # With the usual sizes, each later probe costs less.
            if self._anchor and self._accepts(smaller := self._anchor | {name: space.usual[name]}):
                self._anchor = smaller

    def _guesses(self) -> Iterator[Choice]:
        """Choices that it may accept, from the most usual on."""
        space, sizes = self._space, {name: self._space.dimensions[name] for name in self._space.sizes}
        shapes: list[Choice] = [{}]
        for n in _FAVOURITES:
            favourite = {name: n for name, values in sizes.items() if n in values}
            shapes += [favourite, {name: 1 for name, values in sizes.items() if 1 in values} | favourite]
        shapes = [shape for i, shape in enumerate(shapes) if shape not in shapes[:i]]
        for options in space.around(space.usual, space.options, _MOST_CHANGED_OPTIONS):
            for shape, dtype in itertools.product(shapes, space.dimensions["dtype"]):
                if space.allows(choice := options | shape | {"dtype": dtype}):
                    yield choice

    def _accepts(self, choice: Choice) -> bool:
        """Anything but a refusal counts, since the checks will find what else is wrong."""
        if not self._space.allows(choice):
            return False
        if (case := self._space.case(choice)).name not in self._answers:
            try:
                self._probe(case)
                self._answers[case.name] = True
            except KernelFailure as failure:
                refusals = (Kind.REFUSED, Kind.RAISED) if case.optional else (Kind.REFUSED,)
                self._answers[case.name] = failure.kind not in refusals
        return self._answers[case.name]

    def _refuses_alone(self, name: str, value: object) -> bool:
        """Whether it refuses the anchor once that has this value. Many cases ask the same."""
        assert self._anchor is not None
        alone = self._anchor | {name: value}
        return self._space.allows(alone) and not self._accepts(alone)

    def _near(self, name: str, wanted: Any) -> list[object]:
        """The wanted value. For a size, whole tiles and a power of two follow, so that a long axis stays long."""
        if name not in self._space.sizes or name in self._space.pins or wanted <= min(_FAVOURITES):
            return [wanted]
        whole_tiles = [-(-wanted // tile) * tile for tile in sorted(_FAVOURITES)]
        return list(dict.fromkeys([wanted, *whole_tiles, 2 ** (wanted - 1).bit_length()]))

    def nearest(self, wanted: Choice) -> Choice | None:
        """A choice that has the wanted regimes, and as many of the other wanted values as the kernel accepts."""
        kept = {name: x for name, x in wanted.items() if name not in self._refusable}
        start = self._anchor and self._space.completed(kept, self._anchor)
        if not (start and self._accepts(start)):  # If it refuses the regime itself, the checks will say so.
            return start
        choice = start
        for name in self._refusable:
            others = (choice | {name: x} for x in self._near(name, wanted[name]) if not self._refuses_alone(name, x))
            if wanted[name] != choice[name]:
                choice = next(filter(self._space.allows, others), choice)
        if self._accepts(choice):
            return choice
        choice = start
        for name in self._refusable:  # It refuses some of these values only when they come together.
            choice = next(filter(self._accepts, (choice | {name: x} for x in self._near(name, wanted[name]))), choice)
        return choice
