"""Finding a reference's weight by its values, in a model that holds it fused, split, stacked or transposed."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Source(NamedTuple):
    """Where a model holds one of the reference's weights."""

    names: tuple[str, ...]
    take: Callable[[Tensors], Tensor]  # It makes that weight of these tensors, and its gradient of their gradients.


def as_it_is(name: str, shape: Sequence[int]) -> Source:
    return Source((name,), lambda tensors: tensors[name].reshape(shape))


def transposed(name: str, ours: Sequence[int], theirs: Sequence[int]) -> Source | None:
    """Return the source that turns a matrix, or that puts a convolution's kernel into the other framework's order."""
    n = len(ours)
    if n < 2 or n != len(theirs):
        return None
    orders = [(*range(n - 2), n - 1, n - 2), (n - 1, n - 2, *range(n - 2)), (*range(2, n), 1, 0)]
    order = next((order for order in orders if [ours[axis] for axis in order] == list(theirs)), None)
    return Source((name,), lambda tensors: tensors[name].permute(order)) if order else None


def _rows(x: Tensor, is_turned: bool) -> Tensor:
    x = x.mT if is_turned else x
    return x.reshape(-1, x.shape[-1])


def _hashes(rows: Tensor) -> Tensor:
    factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    bits = rows.contiguous().view(_AS_INTEGERS[rows.element_size()])
    return torch.cat([(block * factors.to(rows.device)).sum(1).cpu() for block in bits.split(4096)])


class _Rows(NamedTuple):
    """A weight as some of the rows of several matrices."""

    matrices: tuple[tuple[str, bool], ...]  # Each has its name, and whether it is turned first.
    numbers: Tensor  # among all their rows

    def of(self, tensors: Tensors) -> Tensor:
        rows = torch.cat([_rows(tensors[name], is_turned) for name, is_turned in self.matrices])
        return rows[self.numbers.to(rows.device)]


def _common_keys(some: str, other: str) -> int:
    pairs = zip(some.split(".")[:-1], other.split(".")[:-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


class Locator:
    """It searches those of the model's weights that have no namesake in the reference."""

    def __init__(self, spare: Tensors, rename: Callable[[str], str]) -> None:
        self._spare = {name: x for name, x in spare.items() if x.ndim and x.numel() and not x.is_complex()}
        self._renamed = {name: rename(name) for name in self._spare}
        self._hashed: dict[tuple[str, bool], Tensor] = {}
        self._found: dict[str, _Rows] = {}  # by the reference's module

    def find(self, their_name: str, theirs: Tensor) -> Source | None:
        """Return where the model has these values. Only the weights whose names are nearest to this one are tried."""
        if not (self._spare and theirs.ndim and theirs.numel()):
            return None
        owner = their_name.rpartition(".")[0]
        if theirs.ndim == 1 and (bias := self._beside_its_matrix(self._found.get(owner), theirs)):
            return bias
        nearness = {name: _common_keys(renamed, their_name) for name, renamed in self._renamed.items()}
        nearest = max(nearness.values())
        names = [name for name in self._spare if nearness[name] == nearest]
        for is_turned in (False, True)[: theirs.ndim]:
            if rows := self._among(names, _rows(theirs, is_turned)):
                if theirs.ndim == 2:
                    self._found[owner] = rows
                return _as_source(rows, theirs.mT.shape if is_turned else theirs.shape, is_turned)
        return None

    def _among(self, names: Sequence[str], rows: Tensor) -> _Rows | None:
        """Return where each of these rows is, unless one is nowhere or in several places."""
        hits, matrices, start = torch.zeros(len(rows), dtype=torch.long), [], 0
        index, wanted = torch.zeros_like(hits), dict[torch.dtype, Tensor]()
        for name in names:
            x = self._spare[name]
            for is_turned in (False, True)[: x.ndim]:
                if x.shape[-1 - is_turned] != rows.shape[1] or x.is_floating_point() != rows.is_floating_point():
                    continue
                if (name, is_turned) not in self._hashed:
                    self._hashed[name, is_turned] = _hashes(_rows(x, is_turned))
                if x.dtype not in wanted:
                    wanted[x.dtype] = _hashes(rows.to(x.dtype))
                there, order = self._hashed[name, is_turned].sort()
                first, last = (torch.searchsorted(there, wanted[x.dtype], right=right) for right in (False, True))
                if (last > first).any():
                    index = torch.where(last > first, start + order[first.clamp(max=len(order) - 1)], index)
                    hits, start = hits + last - first, start + len(order)
                    matrices.append((name, is_turned))
        return _Rows(tuple(matrices), index) if (hits == 1).all() else None

    def _beside_its_matrix(self, rows: _Rows | None, theirs: Tensor) -> Source | None:
        """A bias is often all zeros, so its values cannot place it. It is fused as its matrix is."""
        if rows is None or len(rows.numbers) != len(theirs):
            return None
        names = tuple(f"{name.rpartition('.')[0]}.bias".removeprefix(".") for name, _ in rows.matrices)
        if not all(name in self._spare for name in names):
            return None

        def take(tensors: Tensors) -> Tensor:
            joined = torch.cat([tensors[name].flatten() for name in names])
            return joined[rows.numbers.to(joined.device)]

        if int(rows.numbers.max()) >= sum(self._spare[name].numel() for name in names):
            return None
        found = take(self._spare)
        return Source(names, take) if torch.equal(found, theirs.to(found)) else None


def _as_source(rows: _Rows, shape: Sequence[int], is_turned: bool) -> Source:
    def take(tensors: Tensors) -> Tensor:
        found = rows.of(tensors).reshape(shape)
        return found.mT if is_turned else found

    return Source(tuple(dict.fromkeys(name for name, _ in rows.matrices)), take)
