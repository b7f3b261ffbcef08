"""The traffic of a split MoE layer, each with its gradient. Every sum is taken in fp32, in an order that repeats."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable


def _total(x: Tensor, group: Any) -> Tensor:
    total = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forwards: Any, backwards: Any) -> Tensor:
        ctx.backwards = backwards
        return forwards(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backwards(cotangent), None, None


def summed(x: Tensor, group: Any) -> Tensor:
    """Add up the ranks' parts. Each rank then has the whole cotangent, so the backward sends nothing."""
    return _Linear.apply(x, lambda part: _total(part, group), lambda whole: whole)


def shared(x: Tensor, group: Any) -> Tensor:
    """Return x, which every rank uses for a part of the work. Its gradient is the sum over the ranks."""
    return _Linear.apply(x, lambda same: same.view_as(same), lambda part: _total(part, group))


class Dispatch:
    """Sends each token once to every rank that has work for it, and adds up what comes back."""

    def __init__(self, wanted: Tensor, group: Any) -> None:
        """`wanted` is bool [ranks, T]. The counts go to the host, which waits for the device."""
        counts = wanted.sum(1)
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        self._sent, self._received = counts.tolist(), arriving.tolist()
        self._tokens, self._count, self._group = wanted.nonzero()[:, 1], wanted.shape[1], group

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, self._group)
        return arrived

    def _out(self, x: Tensor) -> Tensor:
        return self._swap(x[self._tokens], self._sent, self._received)

    def _back(self, x: Tensor) -> Tensor:
        total = x.new_zeros((self._count, x.shape[1]), dtype=torch.float32)
        returned = self._swap(x, self._received, self._sent).split(self._sent)
        for tokens, rows in zip(self._tokens.split(self._sent), returned, strict=True):
            total.index_add_(0, tokens, rows.float())  # No token is twice in one rank's rows, so nothing races.
        return total.to(x.dtype)

    def send(self, x: Tensor) -> Tensor:
        return _Linear.apply(x, self._out, self._back)

    def collect(self, y: Tensor) -> Tensor:
        return _Linear.apply(y, self._back, self._out)
