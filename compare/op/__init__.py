"""What is checked: an op, its cases, and how their inputs are drawn."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..result import Row, Table

Inputs = dict[str, Any]
EXTRA_CHECKS = ("stages", "determinism", "layout", "stale", "configs")


class Draw:
    """Seeded random tensors in a case's dtype, on its device. The global generators are not touched."""

    def __init__(self, seed: int, label: str, dtype: torch.dtype, device: str, large: bool = False) -> None:
        self.dtype, self.device = dtype, device
        # Small inputs are drawn on the host, so that a case that fails on a GPU has the same values on a laptop.
        self._source = device if large else "cpu"
        self._generator = torch.Generator(self._source).manual_seed(zlib.crc32(f"{seed} {label}".encode()))

    def _empty(self, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype or self.dtype, device=self._source)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return self._empty(shape, dtype).normal_(mean, std, generator=self._generator).to(self.device)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return self._empty(shape, dtype).uniform_(low, high, generator=self._generator).to(self.device)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """From `low` to below `high`."""
        return self._empty(shape, dtype).random_(low, high, generator=self._generator).to(self.device)


@dataclass(frozen=True)
class Case:
    """One input. `draw` returns the kernel's arguments by name."""

    name: str
    draw: Callable[[Draw], Inputs]
    dtype: torch.dtype = torch.float32  # the working dtype: what an honest kernel rounds to
    quick: bool = True  # whether the quick suite has it too
    checks: tuple[str, ...] = EXTRA_CHECKS  # beyond accuracy, gradients and memory, which always run
    gradients: bool = True
    tf32: bool = False  # run with tf32 allowed
    gpu_gib: float = 0  # if set, the case needs a GPU with this much free memory
    # Judge only this part of the named axes, along which the op's results must be independent.
    window: Mapping[str, slice] = field(default_factory=dict)
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where they differ from the op's
    output_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # likewise
    cotangents: Mapping[str, Tensor] = field(default_factory=dict)  # by output; if none are given, they are drawn


@dataclass(frozen=True)
class Stages:
    """The steps inside a kernel. Both functions take the op's arguments by name and return tensors by name."""

    order: Mapping[str, tuple[str, ...]]  # each stage's tensors, first stage first
    reference: Callable[..., Mapping[str, Any]]  # also takes `given`: the kernel's tensors, to continue from
    trace: Callable[..., Mapping[str, Tensor]] | None


@dataclass(frozen=True)
class Groups:
    """An integer input that assigns rows to groups, such as tokens to experts. Failures are then told by group."""

    name: str
    labels: str  # the input's name
    axis: str  # the axis whose length is the number of groups; other labels belong to none


@dataclass(frozen=True)
class Stepper:
    """What an optimizer needs beyond `Op.reference`, its JAX step for one parameter. A state is tensors by name."""

    start: Callable[..., list[dict[str, Any]]]  # (params, first gradients, options): the reference's states
    settings: Callable[..., Any]  # (options, lr, dtype): the options as the reference takes them
    read: Callable[..., dict[str, Tensor] | None]  # (optimizer, param): its state, or None if that is opaque
    draws: Callable[..., list[Any] | None]  # (optimizer, step, recorded draws, states, options), or None if unknown
    random_draws: Callable[..., list[Any]]  # (Draw, states, options): independent draws for each parameter
    violations: Callable[[dict[str, Tensor]], list[str]]  # what a state breaks of the properties it must have


@dataclass(frozen=True)
class Findings:
    """What an op's own analysis of a dump shows."""

    unstable: str | None = None  # where the maths blows up, and why
    peaks: Mapping[str, float] = field(default_factory=dict)  # by stage: the largest true value that a kernel holds
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Replay:
    """What `kerntwin replay` needs to know of an op. Each field has a default that suits a plain function."""

    needs: tuple[str, ...] = ()  # the entries that identify a dump; by default, the reference's required arguments
    arguments: Callable[..., tuple["Op", Inputs]] | None = None  # (op, Entries): the op to run, and its checked inputs
    case: Callable[[Inputs], dict[str, Any]] = lambda inputs: {}  # fields of the dump's Case
    reads: Callable[[Inputs], dict[str, Tensor]] = lambda inputs: {}  # masks of what the op reads, if that is not all
    investigate: Callable[[Inputs, bool], Findings] = lambda inputs, with_tables: Findings()
    adapt: Callable[[Any], Callable[..., Any]] = lambda kernel: kernel  # from what --kernel names to what is called
    partition: Callable[[Inputs, int], tuple[list[Row], list[Inputs]]] | None = None  # --tp: rows, and shards
    shrinks: tuple[str, ...] = ()  # the axes to cut, in order; by default, all
    shortest: int = 1  # No axis is cut below this.
    # (inputs, axis, part): the part to keep of every axis that goes with it, as "axis" or "tensor.axis"
    along: Callable[[Inputs, str, slice], dict[str, slice]] = lambda inputs, axis, part: {axis: part}
    # (inputs, sliced inputs, axis, part): the latter made valid, and whether their output is a slice of the old one
    mend: Callable[[Inputs, Inputs, str, slice], tuple[Inputs, bool]] = lambda inputs, cut, axis, part: (cut, False)


@dataclass(frozen=True)
class Peer:
    """Someone else's kernel to be timed beside the op's own."""

    name: str
    # (inputs): the kernel under each of its settings that may be the fastest, by name. An ImportError means "absent".
    settings: Callable[[Inputs], Mapping[str, Callable[..., Any]]]
    case: Case | None = None  # a smaller case that is enough to verify it


@dataclass(frozen=True)
class Benchmark:
    """A case for `kerntwin bench` to time: forward, and with the backward too if the case has gradients."""

    case: Case
    # (inputs, with the backward): the matmul FLOPs and the bytes of memory traffic that no kernel can avoid
    work: Callable[[Inputs, bool], tuple[float, float]]
    peers: Sequence[Peer] = ()
    first_call: bool = False  # also time a new process's first call, with an empty Triton cache


@dataclass(frozen=True)
class Op:
    """A kernel and its truth.

    Both take a case's inputs: those that the reference requires by position, the others by name. Both return one
    tensor, or a tuple in the order of `outputs`, in which None stands for an output that was not asked for. A
    reference with a `marks` keyword says where a kernel must round; any other has its inputs perturbed.
    """

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Sequence[Case]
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
    stepper: Stepper | None = None  # set if the kernel is an optimizer's constructor
    replay: Replay | None = None
    strict: bool = False  # repeats must give equal bits, and no case may be refused
    plain: Callable[..., Any] | None = None  # an honest kernel in plain torch, for `kerntwin alarms`
    benchmarks: Sequence[Benchmark] = ()

    def __post_init__(self) -> None:
        names = [case.name for case in self.cases]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"op {self.name}: expected distinct case names, got {twice} more than once")
        if unknown := sorted({check for case in self.cases for check in case.checks} - set(EXTRA_CHECKS)):
            raise ValueError(f"op {self.name}: expected checks among {EXTRA_CHECKS}, got {unknown}")

    def with_kernel(self, kernel: Callable[..., Any]) -> "Op":
        """The same op for someone else's kernel. If that has a `stages` attribute, it is used as the trace."""
        if kernel is self.kernel:
            return self
        stages = self.stages and dataclasses.replace(self.stages, trace=getattr(kernel, "stages", None))
        return dataclasses.replace(self, kernel=kernel, stages=stages, configs=(), strict=False)
