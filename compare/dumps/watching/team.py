"""The ranks that share a sharded model. None of them can rerun it alone, so they judge every check together."""

import itertools
import time
from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Item = TypeVar("Item")
PATIENCE_SECONDS = 30.0  # The ranks have just made a forward together, so one that is this late is not coming.
_team_numbers = itertools.count()


def mesh_of(parameters: Iterable[Tensor]) -> DeviceMesh | None:
    """Give the mesh that has every rank with a part of these parameters. None if there is no such mesh."""
    meshes = list(dict.fromkeys(p.device_mesh for p in parameters if hasattr(p, "device_mesh")))
    if not meshes:
        return None
    widest = max(meshes, key=lambda mesh: mesh.size())
    return widest if all(set(_ranks_of(mesh)) <= set(_ranks_of(widest)) for mesh in meshes) else None


def _ranks_of(mesh: DeviceMesh) -> list[int]:
    return mesh.mesh.flatten().tolist()


class Team:
    """The ranks of a mesh. All must call each method, in the same order. It uses the mesh's groups, and makes none."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.ranks, self.rank, self.device = _ranks_of(mesh), dist.get_rank(), mesh.device_type
        self._groups = mesh.get_all_groups()
        self._name, self._meetings = f"kerntwin/{next(_team_numbers)}/{min(self.ranks)}", itertools.count()

    @property
    def lags(self) -> bool:
        """Whether flags arrive late, so that a wait for a step's own would leave the device idle."""
        return self.device != "cpu"

    def all_are_here(self) -> bool:
        """Tell whether every rank makes this call. If one does not, a collective would wait for ever.

        The first rank to make up its mind decides for all, so a late one cannot come to another answer.
        """
        store, key = dist.distributed_c10d._get_default_store(), f"{self._name}/{next(self._meetings)}"
        deadline, present = time.monotonic() + PATIENCE_SECONDS, store.add(key, 1)
        while present < len(self.ranks) and time.monotonic() < deadline:
            time.sleep(0.01)
            present = store.add(key, 0)
        return store.compare_set(f"{key}/answer", "", "yes" if present >= len(self.ranks) else "no") == b"yes"

    def summed(self, x: Tensor) -> Tensor:
        """Add x up over the ranks. Under NCCL, only the stream waits."""
        total = x.to(self.device, non_blocking=True, copy=True)
        for group in self._groups:
            dist.all_reduce(total, group=group)
        return total

    def gathered(self, own: Item) -> dict[int, Item]:
        """Give every rank's item, by rank."""
        items = {self.rank: own}
        for group in self._groups:
            parts: list[dict[int, Item]] = [{}] * group.size()
            dist.all_gather_object(parts, items, group=group)
            items = {rank: item for part in parts for rank, item in part.items()}
        return dict(sorted(items.items()))

    def any(self, own: bool) -> bool:
        return any(self.gathered(own).values())
