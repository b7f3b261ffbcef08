"""An optimizer's step. It overwrites what it reads, so repeating it takes a copy from before."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import standing_in
from ..finiteness import is_finite
from ..origin import Origin
from .flags import by_kind


class Copies:
    """Memory for a copy of each of some tensors. It serves step after step, for as long as they stay the same."""

    def __init__(self, tensors: list[Tensor], most_bytes: float) -> None:
        self._tensors, self._addresses = tensors, _addresses(tensors)
        self.kept = sum(x.nbytes for x in tensors) <= most_bytes
        self._copies = {id(x): torch.empty_like(x) for x in tensors if self.kept}
        self._lists = [([self._copies[id(x)] for x in alike], alike) for alike in by_kind(tensors) if self.kept]

    def suits(self, tensors: list[Tensor]) -> bool:
        return _addresses(tensors) == self._addresses

    @torch.no_grad()
    def refresh(self) -> None:
        for copies, originals in self._lists:
            torch._foreach_copy_(copies, originals)

    def of(self, x: Any) -> Any:
        """Or x itself, if there is none."""
        return self._copies.get(id(x), x)


def _addresses(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """Assigning to `.data` keeps a tensor's identity, and may change its shape or dtype."""
    return [(id(x), 0 if x.is_sparse else x.data_ptr()) for x in tensors]


class Step:
    def __init__(self, optimizer: torch.optim.Optimizer, number: int, spare: Copies | None, most_bytes: float) -> None:
        """`spare` has the copies of an earlier step that went well."""
        self._optimizer, self.number = optimizer, number
        self._groups = [dict(group) for group in optimizer.param_groups]
        self.parameters = [p for group in self._groups for p in group["params"] if p.grad is not None]
        self._gradients = [(p.grad, 0) for p in self.parameters]
        self._states = [dict(optimizer.state.get(p, ())) for p in self.parameters]
        tensors = self.parameters + [x for state in self._states for x in state.values() if isinstance(x, Tensor)]
        self.copies = spare if spare and spare.suits(tensors) else Copies(tensors, most_bytes)
        self.copies.refresh()

    def finish(self) -> None:
        """The step itself may change a gradient. Only a later change, such as zeroing it, loses it."""
        self._gradients = [(gradient, gradient._version) for gradient, _ in self._gradients]

    def had_bad_gradients(self) -> bool:
        return not is_finite([gradient for gradient, _ in self._gradients])

    def dump(self, names: Mapping[Any, str]) -> dict[str, Any] | None:
        """The entries for the first parameter that the step spoiled, if there is one. A bad gradient comes first."""
        before = self.copies.of if self.copies.kept else lambda p: None
        spoiled = [i for i, p in enumerate(self.parameters) if not is_finite(p) and is_finite(before(p))]
        if not spoiled:
            return None
        at = min(spoiled, key=lambda i: is_finite(self._gradients[i][0]))
        p, (gradient, version) = self.parameters[at], self._gradients[at]
        module, _, name = names.get(p, "").rpartition(".")
        origin = Origin("step", type(self._optimizer).__name__, module, self.number, parameter=name)
        group = next(group for group in self._groups if any(each is p for each in group["params"]))
        entries: dict[str, Any] = {"options": {key: x for key, x in group.items() if key != "params"}}
        entries |= {"new_param": p, "new_state": self._optimizer.state.get(p, {})}
        if gradient._version == version:
            entries["grad"] = gradient
        else:
            origin.notes.append("The gradient was zeroed in place before it could be saved: use set_to_none=True.")
        if self.copies.kept:
            state = {key: self.copies.of(x) for key, x in self._states[at].items()}
            entries |= {"param": self.copies.of(p), "state": state}
        else:
            origin.notes.append("The parameter and its state were not copied before the step: raise max_copy_gib.")
        if {"param", "grad"} <= set(entries) and any(
            kind.__module__.startswith("torch_impl.") for kind in type(self._optimizer).__mro__
        ):
            entries |= {"op": "psgd_quad", **entries.pop("state")}
            entries |= {f"options.{key}": x for key, x in entries.pop("options").items() if key != "step"}
            entries["after"] = {f"new_{key}": x for key, x in entries.pop("new_state").items()}
        return entries | origin.entries()


def before_steps(steps: Sequence[Step], module: nn.Module) -> AbstractContextManager[Any]:
    """The module with the parameters that it had before these steps."""

    def earlier(name: str, x: Tensor) -> Tensor:
        copies = (copy for step in steps if (copy := step.copies.of(x)) is not x)
        return next((nn.Parameter(copy, x.requires_grad) for copy in copies), x)

    return standing_in(module, earlier)
