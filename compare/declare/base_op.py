"""What the two kinds of op have in common: a kernel, a reference, cases, and the ways to choose among those."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from ..errors import BadInput
from .case import DEFAULT_CHECKS, OPT_IN_CHECKS, Case, Choice, Kernel, as_names
from .hooks import Benchmark, Replay
from .sharding import Sharding, as_shardings
from .space import Space


@dataclass(frozen=True)
class BaseOp:
    """The base of `Op` and `OptimizerOp`. The docstring of `Op` describes these fields."""

    name: str
    kernel: Kernel
    reference: Callable[..., Any]
    cases: Sequence[Case]
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    _: KW_ONLY
    summary: str = ""
    tile: Mapping[str, int] = field(default_factory=dict)
    space: Space | None = None
    sharding: Any = ()  # `as_shardings` makes a tuple of `Sharding`s of it.
    adapt: Callable[[Any], Kernel] | None = None
    own_kernel: bool = False
    plain: Kernel | None = None
    benchmarks: Sequence[Benchmark] = ()
    replay: Replay | None = None

    def __post_init__(self) -> None:
        self._expand_space()
        object.__setattr__(self, "axes", {name: as_names(axes) for name, axes in self.axes.items()})
        object.__setattr__(self, "sharding", as_shardings(self.sharding))
        names = [case.name for case in self.cases]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise self.wrong_declaration(f"expected distinct case names, got {repeated} more than once")
        for case in self.cases:
            self.check_case(case)

    def _expand_space(self) -> None:
        """A `Space` in place of the cases, or among them, stands for the cases of its suites."""
        given: list[Case | Space] = [self.cases] if isinstance(self.cases, Space) else list(self.cases)
        spaces = [entry for entry in given if isinstance(entry, Space)]
        if len(spaces) > 1:
            raise self.wrong_declaration(f"expected one Space among its cases, got {len(spaces)}")
        if spaces:
            listed = [entry for entry in given if not isinstance(entry, Space)]
            object.__setattr__(self, "space", spaces[0])
            object.__setattr__(self, "cases", [*listed, *spaces[0].cases()])

    def wrong_declaration(self, what: str, case: Case | None = None) -> BadInput:
        """The error to raise for a mistake in this op, or in one of its cases."""
        if case is None:
            return BadInput(f"op {self.name}: {what}")
        return BadInput(f"op {self.name}, case {case.name}: {what}")

    def check_case(self, case: Case) -> None:
        """Raise if the case sets a field that cannot apply to this op."""
        known = DEFAULT_CHECKS + OPT_IN_CHECKS
        if unknown := sorted(set(case.checks) - set(known)):
            raise self.wrong_declaration(f"expected checks among {known}, got {unknown}", case)

    def case(self, name: str) -> Case | None:
        """One of its cases, or any other that its space has."""
        listed = next((case for case in self.cases if case.name == name), None)
        return listed or (self.space.named(name) if self.space else None)

    def with_kernel(self, kernel: Kernel) -> Self:
        """The same op for someone else's kernel."""
        if kernel is self.kernel:
            return self
        return dataclasses.replace(self, kernel=self.adapt(kernel) if self.adapt else kernel, own_kernel=False)

    @property
    def only_sharded(self) -> list[Sharding]:
        """The shardings that split the op's own cases. If there is one, its kernel does not run unsharded."""
        return [sharding for sharding in self.sharding if sharding.cases is None]

    def default_shardings(self) -> Sequence[Sharding]:
        """How to split this op when ranks are asked for and it declares no sharding."""
        return ()

    def on_ranks(self, ranks: int | None) -> Self:
        """The same op with its sharded cases. If a count is given, it has only those, on that many ranks."""
        if ranks:
            shardings = self.sharding or self.default_shardings()
            if not shardings and self.space and self.space.pins:
                raise BadInput(f"--ranks: op {self.name} has no generated case that is sharded, so leave out --where")
            if not shardings:
                raise BadInput(f"--ranks: op {self.name} does not declare how its tensors are placed: Op(sharding=...)")
        else:
            shardings = [sharding for sharding in self.sharding if sharding.default_for in (None, self.kernel)]
        if not shardings:
            return self
        sharded_cases = [case for sharding in shardings for case in sharding.split(self.cases, ranks)]
        if ranks or self.only_sharded:
            return dataclasses.replace(self, cases=sharded_cases, space=None)
        return dataclasses.replace(self, cases=[*self.cases, *sharded_cases])

    def at_precision(self, precision: str) -> Self:
        """The same op, with this level declared in every case."""
        raise BadInput(f"--precision: op {self.name} is an optimizer, which has no levels")

    def forward_only(self) -> Self:
        """The same op, with no gradient asked for."""
        return self

    def with_checks(self, names: Sequence[str]) -> Self:
        """The same op with these checks added to every case, also to those that its space may still generate."""
        if unknown := sorted(set(names) - {*DEFAULT_CHECKS, *OPT_IN_CHECKS}):
            raise BadInput(f"--check: expected one of {', '.join(DEFAULT_CHECKS + OPT_IN_CHECKS)}, got {unknown[0]!r}")
        cases = [dataclasses.replace(case, checks=(*case.checks, *names)) for case in self.cases]
        if (space := self.space) is None:
            return dataclasses.replace(self, cases=cases)

        def fields(choice: Choice) -> dict[str, Any]:
            return {**space.fields(choice), "checks": (*space.case(choice).checks, *names)}

        return dataclasses.replace(self, cases=cases, space=dataclasses.replace(space, fields=fields))

    def where(self, pins: Mapping[str, object]) -> Self:
        """The same op with only its generated cases, in which these dimensions have these values."""
        if not pins:
            return self
        if not self.space:
            raise BadInput(f"--where: op {self.name} has no Space, so none of its cases is generated")
        space = self.space.pinned(pins)
        return dataclasses.replace(self, cases=space.cases(), space=space, sharding=self.only_sharded)
