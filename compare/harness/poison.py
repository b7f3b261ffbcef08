"""Memory that shows misuse: inputs between guard bands, and fresh allocations that start as NaN."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..declare.aliases import AllocationCopy, by_allocation, extent, overwrite, view_of_bytes

BAND_BYTES = 16384
_POISON = 0xFF  # In every byte: NaN in each float dtype, -1 in each signed integer.
_CHANGED = "the kernel changed this input. If that is meant, allow it with mutates=..."


class Guarded(AllocationCopy):
    """A copy of the tensors of one allocation. Poison lies before them, after them and in their gaps."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors, BAND_BYTES, _POISON)
        self._before = self.bytes.clone()
        # A kernel may give a tensor other strides or other memory, so the judge keeps views of its own.
        self._views = {name: x.detach() for name, x in self.tensors.items()}

    @property
    def allowed(self) -> dict[int, tuple[int, int]]:
        """Map the address of a storage to the range of addresses in it that a kernel may touch."""
        return {x.untyped_storage().data_ptr(): (self.inside.start, self.inside.stop) for x in self._views.values()}

    def damage(self, writable: Collection[str]) -> dict[str, str]:
        """Say what the kernel wrongly wrote to each tensor. The `writable` tensors' own elements do not count."""
        self._accept(name for name in self._views if name in writable)
        if torch.equal(self.bytes, self._before):
            return {}
        changed = [name for name, x in self._views.items() if not same_bits(x, self._as_before(name))]
        damage = dict.fromkeys(changed, _CHANGED)
        self._accept(changed)
        if torch.equal(self.bytes, self._before):
            return damage
        stray = self.bytes.data_ptr() + int((self.bytes != self._before).byte().argmax())
        extents = {name: extent(x) for name, x in self._views.items()}
        name = min(extents, key=lambda name: max(extents[name].start - stray, stray + 1 - extents[name].stop))
        if stray in extents[name]:
            return damage | {name: "the kernel wrote between this input's elements"}
        where = "before the start" if stray < extents[name].start else "past the end"
        return damage | {name: f"the kernel wrote {where} of this input"}

    def _as_before(self, name: str) -> Tensor:
        x = self._views[name]
        offset = x.data_ptr() - self.bytes.data_ptr() if x.numel() else 0
        return view_of_bytes(self._before, offset, like=x)

    def _accept(self, names: Iterable[str]) -> None:
        for name in names:
            overwrite(self._as_before(name), self._views[name])


def between_bands(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies with poison around them, which share memory as the tensors do. Nothing checks them for damage."""
    groups = (AllocationCopy(group, BAND_BYTES, _POISON) for group in by_allocation(tensors))
    copies = {name: x for group in groups for name, x in group.tensors.items()}
    return {name: copies[name] for name in tensors}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.equal`, it takes a NaN for equal to itself, and tells -0 from 0."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(x.reshape(-1).contiguous().view(torch.uint8) for x in (a, b)))


def never_written(x: Tensor) -> Tensor:
    """A mask of the elements that still hold the poison of their allocation."""
    return (x.reshape(-1).contiguous().view(torch.uint8) == _POISON).view(*x.shape, x.itemsize).all(-1)


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill what `torch.empty` and its relatives return, in every thread and inside custom ops.

    torch's deterministic mode would do that too, but it also swaps algorithms, and then another kernel is judged.
    """
    import torch._dynamo  # Custom ops import it on first use, and it must not record the stand-ins.

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(allocate)
        def poisoned(*args: Any, **kwargs: Any) -> Tensor:
            x = allocate(*args, **kwargs)
            if not torch.compiler.is_compiling() and type(x) is Tensor and not x.is_meta and x.dtype != torch.bool:
                if x.layout == torch.strided and kwargs.get("out") is None:
                    x.untyped_storage().fill_(_POISON)  # type: ignore[attr-defined]
            return x

        return poisoned

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield
