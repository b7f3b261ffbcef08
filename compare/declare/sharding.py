"""How an op's tensors lie on a mesh of ranks."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .case import Case

PARTIAL = "partial"
Place = int | str | None  # along one dimension of the mesh: the axis that it cuts, PARTIAL, or None if replicated


def in_a_line(ranks: int) -> tuple[int, ...]:
    return (ranks,)


def as_it_is(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return kernel


@dataclass(frozen=True)
class Sharding:
    """One way to split an op. Each rank calls the kernel on its own pieces, with a default process group at hand.

    A placement is DTensor's `Shard`, `Replicate` or `Partial`, or a tuple with one for each dimension of the mesh. An
    axis's name stands for a `Shard`, None for `Replicate` and "partial" for `Partial`. A tensor that is not listed is
    replicated, and a gradient, such as "dx", lies as its input does. An optimizer has one entry, "params".
    """

    placements: Mapping[str, Any]
    # By default, the kernel only runs sharded, on the op's cases. With cases of its own here, those stay unsharded.
    cases: Sequence[Case] | None = None
    ranks: Sequence[int] = (2,)  # when --ranks is not given
    default_for: Callable[..., Any] | None = None  # If set, any other kernel is split only when --ranks asks for it.
    mesh: Callable[[int], Sequence[int] | None] = in_a_line  # the mesh's shape for so many ranks; None if there is none
    dtensors: bool = False  # The kernel takes and returns DTensors, and not their local tensors.
    adapt: Callable[[Callable[..., Any]], Callable[..., Any]] = as_it_is  # from the op's kernel to a rank's
    name: str = ""  # starts its cases' names

    def split(self, cases: Sequence[Case], ranks: int | None) -> Iterator[Case]:
        """Its cases on so many ranks, or else on each of its own counts. Then extra cases are for the full suite."""
        for count in (ranks,) if ranks else self.ranks:
            for case in () if self.mesh(count) is None else cases if self.cases is None else self.cases:
                name = "-".join(filter(None, (self.name, case.name, f"ranks{count}")))
                quick = case.quick and (bool(ranks) or self.cases is None)
                yield dataclasses.replace(case, name=name, quick=quick, choice={}, ranks=count, sharding=self)


def as_shardings(given: Any) -> tuple[Sharding, ...]:
    """A bare dict stands for the placements of one."""
    several = given if isinstance(given, tuple | list) else [] if given is None else [given]
    found = tuple(Sharding(x) if isinstance(x, Mapping) else x for x in several)
    for x in found:
        if not isinstance(x, Sharding):
            raise ValueError(f"sharding: expected a compare.Sharding or a dict of placements, got {type(x).__name__}")
    if len({x.name for x in found}) < len(found):
        raise ValueError(f"sharding: expected a distinct name for each, got {[x.name for x in found]}")
    return found
