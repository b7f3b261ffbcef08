"""Copying inputs so that those which share memory still share it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .fp4 import as_bytes

_ALIGNMENT = 16  # bytes. Triton compiles another kernel for a pointer that is no multiple of this.


def extent(x: Tensor) -> range:
    """The addresses from its first byte to its last."""
    if not x.numel():
        return range(x.data_ptr(), x.data_ptr())
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())


def by_allocation(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The tensors in groups, each of which lies in one allocation. An empty tensor is a group of its own."""
    groups = [{name: x} for name, x in tensors.items() if not x.numel()]
    storages = {name: x.untyped_storage() for name, x in tensors.items() if x.numel()}
    device, end = None, 0
    for name in sorted(storages, key=lambda name: (str(storages[name].device), storages[name].data_ptr())):
        storage = storages[name]
        if storage.device != device or storage.data_ptr() >= end:  # Two storages overlap if both wrap one buffer.
            groups.append({})
            device, end = storage.device, 0
        groups[-1][name] = tensors[name]
        end = max(end, storage.data_ptr() + storage.nbytes())
    return groups


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy in place, also into an expanded tensor."""
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    with torch.no_grad():
        as_bytes(target)[once] = as_bytes(source)[once]


class AllocationCopy:
    """A copy of tensors that lie in one allocation. It keeps their strides, their alignment and their distances.

    Args:
        tensors: One group of `by_allocation`.
        margin: How many more bytes lie before them and after them. It is a multiple of 16.
        fill: The value of each byte that belongs to no tensor.
        device: Where the copy lies, if not where the tensors do.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], margin: int = 0, fill: int = 0, device: str | None = None
    ) -> None:
        first = min(extent(x).start for x in tensors.values())
        length = max(extent(x).stop for x in tensors.values()) - first
        start = margin + first % _ALIGNMENT
        where = device or next(iter(tensors.values())).device
        self.bytes = torch.full((start + length + margin,), fill, dtype=torch.uint8, device=where)
        self.inside = range(self.bytes.data_ptr() + start, self.bytes.data_ptr() + start + length)
        copies: dict[int, Tensor] = {}  # A tensor that is given twice stays one object.
        for x in {id(x): x for x in tensors.values()}.values():
            copies[id(x)] = view_of_bytes(self.bytes, start + x.data_ptr() - first, like=x)
            overwrite(copies[id(x)], x)
        self.tensors = {name: copies[id(x)] for name, x in tensors.items()}


def view_of_bytes(memory: Tensor, offset: int, like: Tensor) -> Tensor:
    """A tensor with the dtype, shape and strides of `like`, which starts at this byte of `memory`."""
    elements, odd_bytes = divmod(offset, like.element_size())
    storage = memory.untyped_storage()
    if odd_bytes:  # A mapped checkpoint can put a weight at any address.
        storage = storage[odd_bytes:]
    return torch.tensor([], dtype=like.dtype, device=memory.device).set_(storage, elements, like.shape, like.stride())


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies with the same strides, which share memory as the tensors do."""
    copies = {name: x for group in by_allocation(tensors) for name, x in AllocationCopy(group).tensors.items()}
    return {name: copies[name] for name in tensors}


def moved_to(device: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the device of those tensors that are not there yet."""
    moved: dict[str, Tensor] = {}
    for group in by_allocation({name: x for name, x in tensors.items() if x.device.type != device}):
        if len(group) > 1:
            moved |= AllocationCopy(group, device=device).tensors
        else:
            moved |= {name: x.to(device) for name, x in group.items()}
    return moved


def _same_view(x: Tensor) -> tuple[object, ...]:
    """Equal for two tensors that have the same elements in the same order."""
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()


def _overlapping(group: Mapping[str, Tensor]) -> set[str]:
    """Those that have some bytes in common with another view. Slices that only interleave have none."""
    views = {_same_view(x): x for x in group.values()}
    if len(views) == 1:
        return set()
    first = min(extent(x).start for x in group.values())
    length = max(extent(x).stop for x in group.values()) - first
    owners = torch.zeros(length, dtype=torch.int16, device=next(iter(group.values())).device)

    def owners_of(x: Tensor) -> Tensor:
        shape = [1 if stride == 0 else size for size, stride in zip(x.shape, x.stride(), strict=True)]
        strides = [stride * x.element_size() for stride in x.stride()]
        return owners.as_strided([*shape, x.element_size()], [*strides, 1], x.data_ptr() - first)

    for x in views.values():
        owners_of(x).copy_(owners_of(x) + 1)
    return {name for name, x in group.items() if bool((owners_of(x) > 1).any())}


def laid_out(tensors: Mapping[str, Tensor], lay_out: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Copies in another layout, which `lay_out` makes. A tensor that is given twice is laid out once.

    Tensors that overlap in part, such as V as a view of K, can do so only in the layout that they have. They keep it.
    """
    copies: dict[str, Tensor] = {}
    for group in by_allocation(tensors):
        overlapping = _overlapping(group)
        copies |= copied({name: group[name] for name in overlapping})
        views = {_same_view(x): x for name, x in group.items() if name not in overlapping}
        views = {key: lay_out(as_bytes(x)).view(x.dtype) for key, x in views.items()}
        copies |= {name: views[_same_view(x)] for name, x in group.items() if name not in overlapping}
    return {name: copies[name] for name in tensors}
