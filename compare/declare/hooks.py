"""What an op may declare beyond its kernel, reference and cases: stages, groups, a replay and benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..result import Table
from ..row import Row
from .case import Case, Inputs, Kernel
from .draw import Draw

WARM_UP_LENGTHS = 3  # of a benchmark's `other_lengths`


@dataclass(frozen=True)
class Stages:
    """The steps inside a kernel. Each is judged on the kernel's own inputs to it, which finds the first bad one.

    Args:
        order: By stage, first stage first: the names of the tensors that it makes.
        reference: It takes the op's arguments by name, and returns those tensors by name. It also gets `marks`, and
            `given`: the kernel's own tensors, from which each stage must continue.
        trace: It takes the op's arguments by name, and returns the kernel's tensors by name.
        backward: As `order`, for the backward. Both functions then also get each cotangent by name, such as `dy`.

    Example:
        >>> def reference(x, given, marks=jax_ref.EXACT):
        ...     return {"squares": marks.stored(x * x), "y": marks.stored(given["squares"].sum(-1), x.shape[-1])}
        >>> def trace(x):
        ...     return {"squares": x * x, "y": (x * x).sum(-1)}
        >>> stages = compare.Stages({"square": ("squares",), "sum": ("y",)}, reference, trace)
    """

    order: Mapping[str, tuple[str, ...]]
    reference: Callable[..., Mapping[str, Any]]
    trace: Callable[..., Mapping[str, Tensor]] | None
    backward: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Groups:
    """An integer input that assigns rows to groups, such as tokens to experts. A failure then names its groups.

    Args:
        name: What a report calls one group.
        labels: The input that has each row's groups.
        axis: The named axis whose length is the number of groups. A label outside that range belongs to none.

    Example:
        >>> groups = compare.Groups("expert", labels="expert_ids", axis="expert")
    """

    name: str
    labels: str
    axis: str


@dataclass(frozen=True)
class Carry:
    """A state from which a second call can continue. The check `continued` then splits a case over two calls.

    Args:
        axis: The named axis along which the case is split.
        starts_from: The input that takes the state.
        leaves: The result that gives it.

    Example:
        >>> carry = compare.Carry("token", "initial_state", "final_state")
    """

    axis: str
    starts_from: str
    leaves: str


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
    """Someone else's kernel, to be timed beside the op's own.

    Args:
        name: What the tables call it.
        settings: A function from the inputs to the kernel under each setting that may be its fastest, by name. If it
            raises an ImportError, the peer is reported as absent.
        case: A smaller case that is enough to verify it. By default it is verified on the benchmark's.
        same_maths: False for a peer that computes something else for the same purpose. It is timed and not judged.

    Example:
        >>> peer = compare.Peer("torch", lambda inputs: {"eager": torch.matmul})
    """

    name: str
    settings: Callable[[Inputs], Mapping[str, Kernel]]
    case: Case | None = None
    same_maths: bool = True


@dataclass(frozen=True)
class Benchmark:
    """A case for `kerntwin bench` to time: forward, and with the backward too if the case has gradients.

    Args:
        case: What is timed, and verified.
        work: A function from the inputs, and whether the backward runs too, to the matmul FLOPs and the bytes of
            memory traffic that no kernel can avoid.
        peers: Other kernels to time on the same inputs.
        first_call: Whether to time a new process's first call too, with an empty Triton cache.
        other_lengths: Functions that draw the case's inputs at other lengths, as the batches of a training have them.
            A new process then calls the kernel on each in turn, and compares the wall time of a length that is new to
            it with that of one that is not. The first three only warm up.
        verified_on: A smaller case to verify in place of one whose reference would not fit the GPU.

    Example:
        >>> def rows(T):
        ...     return lambda draw: {"x": draw.normal(T, 4096)}
        >>> benchmark = compare.Benchmark(
        ...     compare.Case("T4096", rows(4096)),
        ...     lambda inputs, backward: (0, 2 * inputs["x"].nbytes),
        ...     other_lengths=[rows(T) for T in range(300, 3000, 131)],
        ... )
    """

    case: Case
    work: Callable[[Inputs, bool], tuple[float, float]]
    peers: Sequence[Peer] = ()
    first_call: bool = False
    other_lengths: Sequence[Callable[[Draw], Inputs]] = ()
    verified_on: Case | None = None

    def __post_init__(self) -> None:
        if 0 < len(self.other_lengths) <= WARM_UP_LENGTHS:
            count = len(self.other_lengths)
            raise ValueError(f"{self.case.name}: expected more than {WARM_UP_LENGTHS} other_lengths, got {count}")
