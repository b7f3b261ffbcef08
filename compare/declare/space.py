"""Everything that an op's inputs may be. Its suites and `kerntwin search` all draw their cases from this."""

import ast
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import BadInput, nearest
from .case import Case, Choice, Inputs
from .crossing import crossed
from .draw import Draw

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Dimensions = Mapping[str, Sequence[Any]]
# The dimension "calls": how the kernel is called beyond once, and the check that does so
CALLS = {
    "once": (),
    "edited": "edited",
    "held": "held",
    "twice": "determinism",
    "strided": "layout",
    "configs": "configs",
    "no-grad": "no_grad",
    "frozen": "frozen",
    "compiled": "compiled",
    "graphed": "graphed",
    "continued": "continued",
}
_QUICK_SIZES = 3  # The quick suite takes only the first few values of each size.


def edges(largest: int) -> tuple[int, ...]:
    """The sizes at which tiled kernels tend to go wrong.

    Args:
        largest: The powers of two up to this one are taken.

    Returns:
        1, and each such power with its two neighbours, in order.

    Example:
        >>> compare.edges(16)
        (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17)
    """
    return tuple(sorted({max(1, 2**i + step) for i in range(largest.bit_length()) for step in (-1, 0, 1)}))


def as_text(value: object) -> str:
    """A value as a case's name spells it."""
    if isinstance(value, tuple):
        return "/".join(map(as_text, value))
    if isinstance(value, torch.dtype):
        return next((name for name, dtype in DTYPES.items() if dtype is value), str(value).removeprefix("torch."))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _literal(text: str) -> object:
    parts = text.strip("()[] ").replace(",", "/").split("/")
    values = tuple(ast.literal_eval(part.strip().capitalize()) for part in parts)
    return values if len(values) > 1 else values[0]


def _is_like(value: object, known: object) -> bool:
    if isinstance(known, tuple):
        return isinstance(value, tuple) and len(value) == len(known)
    return type(value) is type(known) or (type(value), type(known)) == (int, float)


@dataclass(frozen=True)
class Space:
    """Everything that an op's inputs may be. Both suites and `kerntwin search` draw their cases from it.

    It has **dimensions**. Each has a name and a list of values, of which the first is the usual one. A **choice** is a
    dict with one value of each dimension, and a dtype.

    Args:
        draw: A function from a `Draw`, and a choice's values by name, to the kernel's arguments by name.
        sizes: Dimensions of whole numbers. A search also draws any number between the least and the greatest.
        options: Dimensions that a kernel may be compiled for, or refuse. The quick suite has every pair of values.
        regimes: Dimensions for kinds of value in the tensors, such as exact zeros. A kernel cannot refuse these.
        dtypes: The working dtypes.
        allows: A function that says whether a choice's values can occur together.
        fields: A function from a choice to more fields of its `Case`.
        calls: The ways of calling the kernel. With `Op.carry`, add "continued".
        every_size: Whether the full suite has each listed size, and both suites cross the regimes with other sizes
            and options. The price is compiling for each.
        pins: The values that `--where` has fixed.

    Example:
        >>> def inputs(draw, rows, regime):
        ...     return {"x": draw.normal(rows, 64, std=1e-4 if regime == "tiny" else 1)}
        >>> space = compare.Space(inputs, sizes={"rows": (20, 1, 33)}, regimes={"regime": ("usual", "tiny")})
    """

    draw: Callable[..., Inputs]
    sizes: Dimensions = field(default_factory=dict)
    options: Dimensions = field(default_factory=dict)
    regimes: Dimensions = field(default_factory=dict)
    dtypes: Sequence[torch.dtype] = tuple(DTYPES.values())
    allows: Callable[[Choice], bool] = lambda choice: True
    fields: Callable[[Choice], Mapping[str, Any]] = lambda choice: {}
    calls: Sequence[str] = tuple(CALLS)[:-1]
    every_size: bool = True
    pins: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [*self.sizes, *self.options, *self.regimes, "calls", "dtype"]
        for name, values in self.dimensions.items():
            if names.count(name) > 1:
                raise ValueError(f"space: expected one dimension named {name!r}, got two")
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise ValueError(f"space: expected a list of values for {name}, got {values!r}")
            if name in self.sizes and not all(type(n) is int and n >= 0 for n in values):
                raise ValueError(f"space: expected whole numbers for the size {name}, got {values!r}")
            if wrong := [text for text in map(as_text, values) if {",", "="} & set(text)]:
                raise ValueError(f"space: a value of {name} must fit into a case's name, and {wrong[0]!r} does not")

    @property
    def _listed(self) -> dict[str, Sequence[Any]]:
        calls = {"calls": self.calls} if self.calls else {}
        return {**self.sizes, **self.options, **self.regimes, **calls, "dtype": self.dtypes}

    @functools.cached_property
    def dimensions(self) -> Dimensions:
        return self._listed | {name: (value,) for name, value in self.pins.items()}

    @functools.cached_property
    def usual(self) -> Choice:
        return {name: values[0] for name, values in self.dimensions.items()}

    def unusual(self, choice: Choice) -> Choice:
        """Those of the choice's values that are not the usual ones."""
        return {name: choice[name] for name, usual in self.usual.items() if choice[name] != usual}

    # Choices as text

    def value(self, name: str, text: object) -> object:
        """A dimension's value from its text. A size or a numeric option may also be one that is not listed."""
        listed = self._listed | {"dtype": (*self.dtypes, *DTYPES.values())}
        if name not in listed:
            hint = f"Did you mean {guess}?" if (guess := nearest(name, listed)) else f"It has {', '.join(listed)}."
            raise BadInput(f"the op's cases have no dimension {name!r}. {hint}")
        text = as_text(text)
        for known in listed[name]:
            if text.lower() in (as_text(known).lower(), str(known).removeprefix("torch.").lower()):
                return known
        try:
            value = _literal(text)
            if name in {**self.sizes, **self.options} and any(_is_like(value, known) for known in listed[name]):
                if name not in self.sizes or (isinstance(value, int) and value >= min(1, *listed[name])):
                    return float(value) if type(value) is int and int not in map(type, listed[name]) else value
        except (ValueError, SyntaxError):
            pass
        examples = ", ".join(dict.fromkeys(map(as_text, listed[name])))
        raise BadInput(f"{name}: expected a value such as {examples}, got {text!r}")

    def pinned(self, pins: Mapping[str, object]) -> "Space":
        """The same space with only these values in these dimensions."""
        space = dataclasses.replace(self, pins={**self.pins, **{n: self.value(n, x) for n, x in pins.items()}})
        if space.completed({}) is None:
            raise BadInput(f"the op has no case with {', '.join(f'{n}={as_text(x)}' for n, x in pins.items())}")
        return space

    def named(self, name: str) -> Case | None:
        """The case that has this name, whether or not a suite has it."""
        start, _, dtype = name.rpartition("-")
        pairs = [pair.partition("=")[::2] for pair in start.split(",") if start != "usual"]
        try:
            choice = self.usual | {key: self.value(key, text) for key, text in [*pairs, ("dtype", dtype)]}
        except BadInput:
            return None
        return case if self.allows(choice) and (case := self.case(choice)).name == name else None

    def case(self, choice: Choice, quick: bool = False) -> Case:
        """The case that has these values. Its name lists the unusual ones."""
        values = {name: x for name, x in choice.items() if name not in ("calls", "dtype")}
        name = ",".join(f"{key}={as_text(x)}" for key, x in self.unusual(choice).items() if key != "dtype")

        def draw(draw: Draw) -> Inputs:
            return self.draw(draw, **values)

        own: dict[str, Any] = {"quick": quick, "choice": choice, "checks": CALLS[choice.get("calls", "once")]}
        return Case(
            f"{name or 'usual'}-{as_text(choice['dtype'])}", draw, choice["dtype"], **own | {**self.fields(choice)}
        )

    # Making choices

    def around(self, start: Choice, names: Iterable[str], most: int) -> Iterator[Choice]:
        """`start`, and then with other values in one of the named dimensions, in two, and so on."""
        others = {name: [x for x in self.dimensions[name] if x != start[name]] for name in names}
        for count in range(most + 1):
            for changed in itertools.combinations(others, count):
                for values in itertools.product(*(others[name] for name in changed)):
                    yield start | dict(zip(changed, values, strict=True))

    def completed(self, part: Choice, start: Choice | None = None) -> Choice | None:
        """The allowed choice that has these values, and is otherwise nearest to `start` or to the usual one."""
        sizes = [name for name in self.sizes if name not in part]
        others = [name for name in (*self.options, *self.regimes, "dtype") if name not in part]
        first = (start or self.usual) | part
        return next(
            filter(self.allows, itertools.chain(self.around(first, others, 2), self.around(first, sizes, 1))), None
        )

    def _singles(self, names: Iterable[str]) -> list[Choice]:
        """For each value of the named dimensions, the most usual choice that has it."""
        found = (self.completed({name: x}) for name in names for x in self.dimensions[name])
        return [choice for choice in found if choice]

    def _pairs(self, names: Sequence[str], done: Sequence[Choice]) -> list[Choice]:
        """A few choices that, with those done, have every allowed pair of values of the named dimensions."""

        def pairs_in(choice: Choice) -> set[tuple[Any, ...]]:
            return set(itertools.combinations(((name, choice[name]) for name in names), 2))

        values = [[(name, x) for x in self.dimensions[name]] for name in names]
        wanted = [pair for a, b in itertools.combinations(values, 2) for pair in itertools.product(a, b)]
        left, found = set(wanted).difference(*map(pairs_in, done)), []
        for pair in wanted:
            if pair in left and (choice := self.completed(dict(pair))):
                free = [name for name in names if name not in dict(pair)]
                for name in (*free, *free):  # A second round may gain from the first one's changes.
                    gains = {
                        x: sum(((name, x), b) in left or (b, (name, x)) in left for b in choice.items())
                        for x in self.dimensions[name]
                        if self.allows(choice | {name: x})
                    }
                    choice[name] = max(gains, key=gains.__getitem__)
                left -= pairs_in(choice)
                found.append(choice)
        return found

    def _sized(self, choices: Iterable[Choice], quick: bool) -> list[Choice]:
        """The same choices, each with other sizes. That costs nothing, since other options are compiled anew."""
        sized = []
        for i, choice in enumerate(choices):
            for j, name in enumerate(self.sizes):
                values = self.dimensions[name]
                values = values[: min(_QUICK_SIZES, 1 + len(values) // 2)] if quick else values
                if self.allows(other := choice | {name: values[(i + 1 + j * (1 + i // len(values))) % len(values)]}):
                    choice = other
            sized.append(choice)
        return sized

    def _left_out_sizes(self, done: list[Choice]) -> list[Choice]:
        """Choices that have each listed size which those done lack, as many at once as the space allows."""
        found: list[Choice] = []
        dtypes = itertools.cycle(self.dimensions["dtype"])

        def unseen(name: str) -> list[int]:
            return [n for n in self.dimensions[name] if all(x[name] != n for x in done + found)]

        for name in self.sizes:
            for n in unseen(name):
                if choice := self.completed({name: n, "dtype": next(dtypes)}):
                    for other in (other for other in self.sizes if other != name):
                        choice = next(filter(self.allows, (choice | {other: m} for m in unseen(other))), choice)
                    found.append(choice)
        return found

    def cases(self) -> list[Case]:
        """The cases of both suites.

        The quick one has each regime, each way of calling, and every pair of options. The full one adds each dtype and
        each size. Both cross the regimes with a few sizes and options.
        """
        options, regimes, calls = list(self.options), list(self.regimes), self.dimensions.get("calls", ())
        quick = self._singles(["dtype"])[:2] + self._singles(regimes)
        if calls:
            quick += self._singles(["calls"])
        paired = self._pairs(options, quick) if len(options) > 1 else self._singles(options)[1:]
        edited = {"calls": "edited"} if "edited" in calls else {}  # An option may bring a tensor that can go stale.
        quick += [choice | edited for choice in self._sized(paired, quick=True)]
        full = self._singles(["dtype"])
        if not self.sizes:
            full += self._singles(options)
        full += self._pairs([*regimes, "dtype"], quick + full)
        full += self._sized(self._pairs([*options, "dtype"], quick + full), quick=False)
        if self.every_size:
            full += self._left_out_sizes(quick + full)
        if self.every_size and self.sizes and self.regimes:
            quick_crossed, full_crossed = crossed(self)
            quick, full = quick + quick_crossed, full + full_crossed
        cases: dict[str, Case] = {}
        for case in (*(self.case(choice, quick=True) for choice in quick), *map(self.case, full)):
            cases.setdefault(case.name, case)
        return list(cases.values())

    def drawn(self, generator: random.Random) -> Choice:
        """Any allowed choice. Half of its sizes are listed ones, and the others lie at an edge or anywhere."""

        def pick(name: str, values: Sequence[Any]) -> Any:
            if name in self.regimes and generator.random() < 0.3:
                return values[0]
            if name not in self.sizes or generator.random() < 0.5:
                return generator.choice(values)
            least, most = min(values), max(values)
            near = [n for n in edges(most) if least <= n <= most] or values
            return generator.choice(near) if generator.random() < 0.5 else generator.randint(least, most)

        choice = self.completed({}) or self.usual
        names = generator.sample(list(self.dimensions), len(self.dimensions))
        for name in (*names, *names):  # A value from the first round may allow another in the second.
            other = choice | {name: pick(name, self.dimensions[name])}
            choice = other if self.allows(other) else self._freed(other, name) or choice
        return choice

    def _freed(self, choice: Choice, kept: str) -> Choice | None:
        """An option may need another dimension to be as usual, as a pack needs a batch of one."""
        usual = (choice | {name: x} for name, x in self.usual.items() if name != kept and kept not in self.sizes)
        return next(filter(self.allows, usual), None)

    def simpler(self, choice: Choice) -> Iterator[Choice]:
        """Choices that differ from this one by a usual value or a smaller size, the boldest first."""
        usual = {name: self.usual[name] for name in self.unusual(choice) if name not in self.sizes}
        changes = [{name: x} for name, x in usual.items()]
        if len(usual) > 1:
            changes.insert(0, usual)
        for name in self.sizes:
            n, least = choice[name], min(self.dimensions[name])
            smaller = {least, n // 2, n - 1, *(x for x in edges(n) if x > 4 and (x - 1).bit_count() == 1)}
            changes += [{name: x} for x in sorted(smaller) if least <= x < n]
        return filter(self.allows, (choice | change for change in changes))
