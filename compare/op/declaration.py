"""An op: a kernel, its reference and its cases."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import BadInput
from .case import EXTRA_CHECKS, OPT_IN_CHECKS, Case, Inputs, as_names
from .hooks import Benchmark, Carry, Groups, Replay, Stages
from .optimizer import Stepper, UpdateRule
from .sharding import Sharding, as_shardings
from .space import Space


@dataclass(frozen=True)
class Op:
    """A kernel and its truth.

    Both take a case's inputs: those that the reference requires by position, the others by name. Both return one
    tensor, or a tuple in the order of `outputs`, in which None stands for an output that was not asked for. A
    reference with a `marks` keyword says where a kernel must round; for any other, that is read off its jaxpr.
    """

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Sequence[Case]  # A Space among them, or in their place, stands for the cases of its suites.
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of inputs, outputs and stages, by name
    outputs: tuple[str, ...] = ("y",)
    differentiable: tuple[str, ...] = ()
    summary: str = ""
    output_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # where it is not the working dtype
    rounding_model: Callable[..., Any] | None = None  # the same maths in the form that has a kernel's rounding points
    static: tuple[str, ...] = ()  # integer tensors that the reference needs as Python tuples
    narrow: tuple[str, ...] = ()  # tensors too large to widen: the reference gets them in their own dtype
    tile: Mapping[str, int] = field(default_factory=dict)  # a tile's extent along named axes
    stages: Stages | None = None
    groups: Groups | None = None
    measures: Mapping[str, Callable[[Inputs, Mapping[str, Tensor]], float]] = field(default_factory=dict)
    configs: Sequence[Callable[[], AbstractContextManager[Any]]] = ()  # each forces one launch config
    stepper: Stepper | UpdateRule | None = None  # set if the kernel is an optimizer's constructor
    replay: Replay | None = None
    strict: bool = False  # repeats must give equal bits, and no case may be refused
    plain: Callable[..., Any] | None = None  # an honest kernel in plain torch, for `kerntwin alarms`
    benchmarks: Sequence[Benchmark] = ()
    mutates: tuple[str, ...] = ()  # the inputs that a kernel may overwrite, and the cotangents: "dy" is that of y
    backward_optional: bool = False  # A kernel with no backward at all gets a partial pass, not a failure.
    fully_marked: bool = False  # The marks are all the rounding there is, so the trace adds none to the backward.
    adapt: Callable[[Any], Callable[..., Any]] | None = None  # from what --kernel names to what is called
    carry: Carry | None = None
    space: Space | None = None  # for `--where` and for a search. A Space in `cases` is put here.
    sharding: Any = ()  # a Sharding, several, or the placements of one
    chunked: Callable[..., Any] | None = None  # a recurrence's chunked form, whose rounding is accepted too

    def __post_init__(self) -> None:
        given: list[Any] = [self.cases] if isinstance(self.cases, Space) else list(self.cases)
        if spaces := [x for x in given if isinstance(x, Space)]:
            if len(spaces) > 1:
                raise ValueError(f"op {self.name}: expected one Space among its cases, got {len(spaces)}")
            object.__setattr__(self, "space", spaces[0])
            object.__setattr__(self, "cases", [*(x for x in given if x is not spaces[0]), *spaces[0].cases()])
        for name in ("outputs", "differentiable", "static", "narrow", "mutates"):
            object.__setattr__(self, name, as_names(getattr(self, name)))
        object.__setattr__(self, "axes", {name: as_names(axes) for name, axes in self.axes.items()})
        object.__setattr__(self, "sharding", as_shardings(self.sharding))
        names = [case.name for case in self.cases]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"op {self.name}: expected distinct case names, got {twice} more than once")
        if unknown := sorted({check for case in self.cases for check in case.checks} - {*EXTRA_CHECKS, *OPT_IN_CHECKS}):
            raise ValueError(f"op {self.name}: expected checks among {EXTRA_CHECKS + OPT_IN_CHECKS}, got {unknown}")

    def with_kernel(self, kernel: Callable[..., Any]) -> "Op":
        """The same op for someone else's kernel. If that has a `stages` attribute, it is used as the trace."""
        if kernel is self.kernel:
            return self
        stages = self.stages and dataclasses.replace(self.stages, trace=getattr(kernel, "stages", None))
        if self.replay and self.stepper is None:  # An optimizer's adapter is for the function that a dump makes of it.
            kernel = self.replay.adapt(kernel)
        kernel = self.adapt(kernel) if self.adapt else kernel
        return dataclasses.replace(self, kernel=kernel, stages=stages, configs=(), strict=False)

    @property
    def only_sharded(self) -> list[Sharding]:
        """The shardings that split the op's own cases. If there is one, its kernel does not run unsharded."""
        return [x for x in self.sharding if x.cases is None]

    def on_ranks(self, ranks: int | None) -> "Op":
        """The same op with its sharded cases. If a count is given, only those, on that many ranks."""
        shardings = self.sharding or ([Sharding({"params": 0})] if ranks and self.stepper else [])
        if not shardings:
            if ranks and self.space and self.space.pins:
                raise BadInput(f"--ranks: op {self.name} has no generated case that is sharded, so leave out --where")
            if ranks:
                raise BadInput(f"--ranks: op {self.name} does not declare how its tensors are placed: Op(sharding=...)")
            return self
        shardings = [x for x in shardings if ranks or x.default_for in (None, self.kernel)]
        split = [case for x in shardings for case in x.split(self.cases, ranks)]
        if ranks or self.only_sharded:
            return dataclasses.replace(self, cases=split, space=None)
        return dataclasses.replace(self, cases=[*self.cases, *split])

    def forward_only(self) -> "Op":
        """The same op, with no gradient asked for."""
        cases, space = [dataclasses.replace(case, gradients=False) for case in self.cases], self.space
        if space:
            fields = space.fields
            space = dataclasses.replace(space, fields=lambda choice: {**fields(choice), "gradients": False})
        return dataclasses.replace(self, cases=cases, space=space)

    def where(self, pins: Mapping[str, Any]) -> "Op":
        """The same op with only its generated cases, in which these dimensions have these values."""
        if pins and not self.space:
            raise BadInput(f"--where: op {self.name} has no Space, so none of its cases is generated")
        if not (pins and self.space):
            return self
        return dataclasses.replace(self, cases=[self.space.pinned(pins)], sharding=self.only_sharded)  # type: ignore[list-item]

    def case(self, name: str) -> Case | None:
        """One of its cases, or any other that its space has."""
        listed = next((case for case in self.cases if case.name == name), None)
        return listed or (self.space.named(name) if self.space else None)
