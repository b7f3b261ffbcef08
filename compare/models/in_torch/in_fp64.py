"""Running a model from end to end in fp64. Each weight is widened only for the op that reads it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ...budget.aten.decompositions import OWN
from ...budget.aten.recorder import written_by
from ..calls import RETURNED, Crossing, ModuleCall, Seen
from ..sharing import Sharing, paired
from ..values import places, plain_values, replaced_in_place
from .following import forms_of
from .hooking import Named

_NARROWER = (torch.bfloat16, torch.float16, torch.float32)


def widened(x: object) -> object:
    """Widen a tensor of floats, or a dtype. Those of 8 bits are a part of the maths, and stay."""
    if isinstance(x, Tensor) and x.dtype is torch.complex64:
        return x.to(torch.complex128)
    if isinstance(x, Tensor):
        return x.double() if x.dtype in _NARROWER else x
    return torch.float64 if isinstance(x, torch.dtype) and x in _NARROWER else x


class InFp64(TorchDispatchMode):
    """Within this context every op computes in fp64, and each top-k gives the next of `rankings`.

    Attributes:
        ranked_otherwise: For how many rows a top-k would have chosen other ids.
    """

    def __init__(self, rankings: Sequence[Tensor]) -> None:
        super().__init__()
        self._rankings = iter(rankings)
        self.ranked_otherwise = 0

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        written = [id(x) for x in written_by(op, args, kwargs).values()]
        args, kwargs = tree_map(lambda x: x if id(x) in written else widened(x), (args, kwargs))
        returned = (OWN[name] if name == "_grouped_mm" else op)(*args, **kwargs)
        if name == "topk" and args[0].is_floating_point():
            return self._as_ranked(args[0], args[2] if len(args) > 2 else -1, returned)
        return returned if written else tree_map(widened, returned)

    def _as_ranked(self, scores: Tensor, dim: int, own: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        ids = next(self._rankings, own[1])
        if ids.shape != own[1].shape:
            return own
        self.ranked_otherwise += int((ids.sort(dim).values != own[1].sort(dim).values).any(dim).sum())
        return scores.gather(dim, ids), ids.clone()


class AtBoundaries:
    """A `Listener` that passes each tensor of floats at a shared boundary through a function."""

    def __init__(self, sharing: Sharing, function: Callable[[Seen, Tensor], Tensor]) -> None:
        self._sharing, self._function = sharing, function
        self._entered: list[ModuleCall | None] = []

    def _cross(self, crossing: Crossing, named: Named) -> Named:
        found = [place for place in places(named) if not place.in_object]
        pairs, changed = paired(crossing, forms_of(found), plain_values(found)), {}
        for path, x, *_ in found:
            if path in pairs and isinstance(x, Tensor) and x.is_floating_point():
                if (new := self._function(crossing.tensors[pairs[path]], x)) is not x:
                    changed[path] = new
        return replaced_in_place(named, changed)

    def enter(self, name: str, module: nn.Module, arguments: Named, positional: int) -> Named:
        self._entered.append(call := self._sharing.enter(name))
        return arguments if call is None else self._cross(call.given, arguments)

    def leave(self, returned: object) -> object:
        if (call := self._entered.pop()) is None:
            return returned
        self._sharing.leave()
        return self._cross(call.made, {RETURNED: returned})[RETURNED]
