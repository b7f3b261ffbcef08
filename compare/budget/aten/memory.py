"""What each storage holds during a recording: a node, and its values in fp64."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .nodes import Data, Node, Varying, is_inexact, widest
from .views import View

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # a tensor's shape, strides and offset


def _layout(x: Tensor) -> Layout:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    return tuple(x.shape), strides, int(x.storage_offset())


def _order(x: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))


def _elements(x: Tensor) -> int:
    """Return how many elements of x's dtype its storage has room for."""
    return x.untyped_storage().nbytes() // x.element_size()


def fills_its_storage(x: Tensor) -> bool:
    return x.numel() == _elements(x) and x.permute(_order(x)).is_contiguous()


def reinterpreted(exact: Tensor, before: torch.dtype, dtype: torch.dtype) -> Tensor:
    """Return the flat values in fp64 that a storage has once its bits are read as another dtype."""
    if dtype.is_complex:
        return torch.view_as_complex(exact.view(-1, 2))
    if before.is_complex:
        return torch.view_as_real(exact).flatten()
    return exact.to(before).view(dtype).to(widest(dtype))


@dataclass
class Contents:
    node: Node  # It has the value of a tensor that fills the storage.
    order: tuple[int, ...]  # that tensor's axes, from the outermost in memory
    exact: Tensor  # flat
    reads: dict[Layout, Node] = field(default_factory=dict)  # its reshapes and transposes


class Memory:
    """The steps of a recording so far, and the storages that hold their values."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._contents = WeakIdKeyDictionary()

    def add(self, op: str, args: tuple[Any, ...], like: Tensor | None, **kwargs: Any) -> Node:
        """Add a step whose value has the shape and the dtype of `like`."""
        node = Node(op, args, None if like is None else tuple(like.shape), None if like is None else like.dtype, kwargs)
        for operand in node.arguments(Node):
            node.has_gradient |= operand.has_gradient and (like is None or is_inexact(like.dtype))
            node.from_floats |= operand.from_floats
            node.is_random |= operand.is_random
        self.nodes.append(node)
        return node

    def constant(self, exact: Tensor, like: Tensor) -> Node:
        first = exact.flatten()[:1]
        if exact.numel() and bool(((exact == first) | (exact.isnan() & first.isnan())).all()):
            return self.add("full", (first.item(),), like)
        return self.add("constant", (Data(exact),), like)

    def knows(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._contents

    def _of(self, x: Tensor) -> Contents:
        """Return what x's storage holds, in x's dtype. One that no recorded op has made is a constant."""
        storage = x.untyped_storage()
        flat = torch.empty(_elements(x), dtype=x.dtype, device="meta")
        if (contents := self._contents.get(storage)) is None:
            exact = x.new_empty(0).set_(storage).to(widest(x.dtype), copy=True)
            contents = self._contents[storage] = Contents(self.constant(exact, flat), (0,), exact)
        elif (before := contents.node.dtype) != x.dtype:
            node = self.add("reinterpret", (contents.node, contents.order, before), flat)
            contents = self._contents[storage] = Contents(node, (0,), reinterpreted(contents.exact, before, x.dtype))
        return contents

    def exact(self, x: Tensor) -> Tensor:
        """Return the values that x has in the truth."""
        if not x.numel():
            return x.new_empty(x.shape, dtype=widest(x.dtype))
        values = self._of(x).exact.as_strided(x.shape, x.stride(), x.storage_offset())
        values = values.conj() if x.is_conj() else values
        return -values if x.is_neg() else values

    def read(self, x: Tensor) -> Node:
        if not x.numel():
            return self.add("full", (0,), x)
        contents, layout = self._of(x), _layout(x)
        if (node := contents.reads.get(layout)) is None:
            node = self.add("read", (contents.node, View(contents.order, *layout[:2]), Varying(layout[2])), x)
            if fills_its_storage(x):  # A part is read anew each time, so that all turns of a loop have the same steps.
                contents.reads[layout] = node
        node = self.add("conj_physical", (node,), x) if x.is_conj() else node
        return self.add("neg", (node,), x) if x.is_neg() else node

    def write(self, x: Tensor, node: Node, exact: Tensor) -> None:
        """Note that x now has this node's value. Integers get the truth's values, so that Python sees its choices."""
        if not x.numel():
            return
        if fills_its_storage(x):
            flat = exact.permute(_order(x)).to(widest(x.dtype), copy=True, memory_format=torch.contiguous_format)
            self._contents[x.untyped_storage()] = Contents(node, _order(x), flat.view(-1), {_layout(x): node})
        else:
            contents, layout = self._of(x), _layout(x)
            like = torch.empty(contents.node.shape or (), dtype=x.dtype, device="meta")
            view = View(contents.order, *layout[:2])
            contents.node, contents.reads = self.add("write", (contents.node, node, view, Varying(layout[2])), like), {}
            self.exact(x).copy_(exact.clone())
        if not is_inexact(x.dtype):
            x.data.copy_(self.exact(x))
