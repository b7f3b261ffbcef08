"""What an op may declare beyond its kernel, reference and cases: stages, groups, a replay and benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..result import Table
from ..row import Row
from .case import Case, Inputs


@dataclass(frozen=True)
class Stages:
    """The steps inside a kernel. Both functions take the op's arguments by name and return tensors by name."""

    order: Mapping[str, tuple[str, ...]]  # each stage's tensors, first stage first
    reference: Callable[..., Mapping[str, Any]]  # also takes `given`: the kernel's tensors, to continue from
    trace: Callable[..., Mapping[str, Tensor]] | None
    # The same for the backward. For these, both functions also get each cotangent by name, such as `dy`.
    backward: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Groups:
    """An integer input that assigns rows to groups, such as tokens to experts. Failures are then told by group."""

    name: str
    labels: str  # the input's name
    axis: str  # the axis whose length is the number of groups; other labels belong to none


@dataclass(frozen=True)
class Carry:
    """A state from which a second call can continue along an axis. The gate then also splits a case in two."""

    axis: str
    starts_from: str  # the input's name
    leaves: str  # the output's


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
    arguments: Callable[..., tuple[Any, Inputs]] | None = None  # (op, Entries): the op to run, and its checked inputs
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
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # other names of its tensors, in lower case
    layouts: tuple[str, ...] = ()  # flags that change only how a dump is read. One that it leaves out may be inferred.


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
