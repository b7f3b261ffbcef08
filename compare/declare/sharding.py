"""How an op's tensors lie on a mesh of ranks."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .case import Case, Kernel

PARTIAL = "partial"
Place = int | str | None  # along one dimension of the mesh: the axis that it cuts, PARTIAL, or None if replicated


def in_a_line(ranks: int) -> tuple[int, ...]:
    return (ranks,)


def as_it_is(kernel: Kernel) -> Kernel:
    return kernel


@dataclass(frozen=True)
class Sharding:
    """One way to split an op. Each rank calls the kernel on its own pieces, with a default process group at hand.

    Args:
        placements: By tensor or branch: DTensor's `Shard`, `Replicate` or `Partial`, or a tuple with one of those for
            each dimension of the mesh. An axis's name stands for a `Shard`, None for `Replicate` and "partial" for
            `Partial`. A tensor that is not listed is replicated, and a gradient lies as its input does. An optimizer
            has one entry, "params".
        cases: Cases of its own to split. The op's cases then stay unsharded. By default those are split, and the kernel
            runs only sharded.
        ranks: The counts of ranks to run on, when `--ranks` is not given.
        default_for: If set, any other kernel than this one is split only when `--ranks` asks for it.
        mesh: A function from a count of ranks to the mesh's shape, or to None if there is no such mesh.
        dtensors: Whether the kernel takes and returns DTensors, and not their local tensors.
        adapt: A function from the op's kernel to what a rank calls.
        name: It starts the names of the sharded cases.

    Example:
        >>> row_parallel = compare.Sharding({"x": 1, "w": 0, "y": "partial"}, ranks=(2, 4))
    """

    placements: Mapping[str, Any]
    cases: Sequence[Case] | None = None
    ranks: Sequence[int] = (2,)
    default_for: Kernel | None = None
    mesh: Callable[[int], Sequence[int] | None] = in_a_line
    dtensors: bool = False
    adapt: Callable[[Kernel], Kernel] = as_it_is
    name: str = ""

    def split(self, cases: Sequence[Case], ranks: int | None) -> Iterator[Case]:
        """The sharded cases on so many ranks, or else on each of its own counts. `cases` are the op's."""
        only_in_the_full_suite = self.cases is not None and not ranks
        for count in (ranks,) if ranks else self.ranks:
            if self.mesh(count) is None:
                continue
            for case in cases if self.cases is None else self.cases:
                name = "-".join(filter(None, (self.name, case.name, f"ranks{count}")))
                quick = case.quick and not only_in_the_full_suite
                yield dataclasses.replace(case, name=name, quick=quick, choice={}, ranks=count, sharding=self)


def as_shardings(given: object) -> tuple[Sharding, ...]:
    """What `Op.sharding` was given, as a tuple. A bare dict stands for the placements of one `Sharding`."""
    if given is None:
        return ()
    several = given if isinstance(given, tuple | list) else [given]
    found: list[Sharding] = []
    for x in several:
        if not isinstance(x, Sharding | Mapping):
            raise ValueError(f"sharding: expected a compare.Sharding or a dict of placements, got {type(x).__name__}")
        found.append(x if isinstance(x, Sharding) else Sharding(x))
    if len({x.name for x in found}) < len(found):
        raise ValueError(f"sharding: expected a distinct name for each, got {[x.name for x in found]}")
    return tuple(found)
