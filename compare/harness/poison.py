"""Memory that shows misuse: inputs between guard bands, and fresh allocations that start as NaN."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

BAND_BYTES = 16384
_POISON = 0xFF  # In every byte: NaN in each float dtype, -1 in each signed integer.


class Guarded:
    """A copy of a tensor, with its strides and alignment. Poison lies before it, after it and in its gaps."""

    def __init__(self, x: Tensor) -> None:
        item = x.element_size()
        span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
        start = BAND_BYTES + x.data_ptr() % 16
        self.bytes = torch.full((start + span * item + BAND_BYTES,), _POISON, dtype=torch.uint8, device=x.device)
        self.inside = (self.bytes.data_ptr() + start, self.bytes.data_ptr() + start + span * item)
        self.tensor = self.bytes.view(x.dtype).as_strided(x.shape, x.stride(), start // item).detach()
        overwrite(self.tensor, x)
        self._before = self.bytes.clone()

    def damage(self, may_change: bool = False) -> str | None:
        """What was written here, if anything. With `may_change`, the tensor's own elements do not count."""
        if may_change:
            x = self.tensor
            overwrite(self._before.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()), x)
        if torch.equal(self.bytes, self._before):
            return None
        first = self.bytes.data_ptr() + int((self.bytes != self._before).byte().argmax())
        if self.inside[0] <= first < self.inside[1]:
            meant = "If that is meant, declare it with Op(mutates=...)"
            return (
                "the kernel wrote between this input's elements"
                if may_change
                else f"the kernel changed this input. {meant}"
            )
        return f"the kernel wrote {'before the start' if first < self.inside[0] else 'past the end'} of this input"


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy in place, also into an expanded tensor."""
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    with torch.no_grad():
        target[once] = source[once]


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
