"""An optimizer's step. It overwrites what it reads, so a dump of it needs copies from before."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..finiteness import is_finite
from ..origin import Origin
from ..rerunning import standing_in
from ..tensors import local_part
from .findings import Finding
from .flags import foreach_groups
from .sharded import swapped


class Copies:
    """Memory for a copy of each of some tensors. It serves step after step, for as long as they stay the same."""

    def __init__(self, tensors: list[Tensor], most_bytes: float) -> None:
        self._tensors = tensors  # Holding them keeps their ids from being used again.
        self._addresses = _addresses(tensors)
        parts = {id(x): local_part(x) for x in tensors}
        self.exist = sum(map(_mean_bytes, tensors)) <= most_bytes
        self._copies: dict[int, Tensor] = {}  # by the id of the original
        self._foreach_pairs: list[tuple[list[Tensor], list[Tensor]]] = []
        if self.exist:
            self._copies = {key: torch.empty_like(part) for key, part in parts.items()}
            copy_groups, part_groups = foreach_groups(self._copies.values()), foreach_groups(parts.values())
            self._foreach_pairs = list(zip(copy_groups, part_groups, strict=True))

    def suits(self, tensors: list[Tensor]) -> bool:
        return _addresses(tensors) == self._addresses

    @torch.no_grad()
    def refresh(self) -> None:
        for copies, originals in self._foreach_pairs:
            torch._foreach_copy_(copies, originals)

    def of(self, x: Tensor) -> Tensor:
        """Give the copy of x, or x itself if there is none."""
        return self._copies.get(id(x), x)


def _mean_bytes(x: Tensor) -> float:
    """Give the bytes that a rank holds of x, on average. The ranks must agree on whether there are copies."""
    placements = getattr(x, "placements", ())
    shards = math.prod(x.device_mesh.size(i) for i, each in enumerate(placements) if not each.is_replicate())  # type: ignore[attr-defined]
    return x.nbytes / shards


def _addresses(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """Assigning to `.data` keeps a tensor's identity, and may change its shape or dtype."""
    return [(id(x), 0 if x.is_sparse else local_part(x).data_ptr()) for x in tensors]


class Step:
    """One step of one optimizer. Make it just before the step, and `finish` it just after."""

    def __init__(self, optimizer: torch.optim.Optimizer, number: int, spare: Copies | None, most_bytes: float) -> None:
        """`spare` has the copies of an earlier step that went well, whose memory this one may use."""
        self.optimizer, self.number = optimizer, number
        self._groups = [dict(group) for group in optimizer.param_groups]
        self.parameters = [p for group in self._groups for p in group["params"] if p.grad is not None]
        self._gradients = [p.grad for p in self.parameters]
        self._gradient_versions: list[int] = []
        self._states = [dict(optimizer.state.get(p, ())) for p in self.parameters]
        tensors = self.parameters + [x for state in self._states for x in state.values() if isinstance(x, Tensor)]
        self.copies = spare if spare and spare.suits(tensors) else Copies(tensors, most_bytes)
        self.copies.refresh()

    def finish(self) -> None:
        """The step itself may change a gradient. Only a later change, such as zeroing it, keeps it out of a dump."""
        self._gradient_versions = [gradient._version for gradient in self._gradients]

    def had_bad_gradients(self) -> bool:
        return not is_finite(self._gradients)

    def blame(self, names: Mapping[nn.Module, str]) -> Finding | None:
        """Find a parameter that the step spoiled. One with a bad gradient comes first."""
        spoiled = [i for i, p in enumerate(self.parameters) if not is_finite(p) and self._was_finite(p)]
        if not spoiled:
            return None
        index = min(spoiled, key=lambda i: is_finite(self._gradients[i]))
        module, name = _name_of(self.parameters[index], names)
        origin = Origin("step", type(self.optimizer).__name__, module, self.number, parameter=name)
        return Finding(module, self._entries(index, origin.notes) | origin.entries())

    def _was_finite(self, parameter: Tensor) -> bool:
        return not self.copies.exist or is_finite(self.copies.of(parameter))

    def _entries(self, index: int, notes: list[str]) -> dict[str, Any]:
        parameter, gradient = self.parameters[index], self._gradients[index]
        group = next(group for group in self._groups if any(p is parameter for p in group["params"]))
        entries: dict[str, Any] = {
            "options": {key: x for key, x in group.items() if key != "params"},
            "new_param": parameter,
            "new_state": self.optimizer.state.get(parameter, {}),
        }
        if gradient._version == self._gradient_versions[index]:
            entries["grad"] = gradient
        else:
            notes.append("The gradient was zeroed in place before it could be saved: use set_to_none=True.")
        if self.copies.exist:
            entries["param"] = self.copies.of(parameter)
            entries["state"] = {key: self.copies.of(x) for key, x in self._states[index].items()}
        else:
            notes.append("The parameter and its state were not copied before the step: raise max_copy_gib.")
        if local_part(parameter) is not parameter:
            notes.append("The parameter is sharded, so the dump has only this rank's part of it.")
        elif {"param", "grad"} <= set(entries) and _is_ours(self.optimizer):
            entries |= {"op": "psgd_quad", **entries.pop("state")}
            entries |= {f"options.{key}": x for key, x in entries.pop("options").items() if key != "step"}
            entries["after"] = {f"new_{key}": x for key, x in entries.pop("new_state").items()}
        return entries


def _is_ours(optimizer: torch.optim.Optimizer) -> bool:
    return any(kind.__module__.startswith("torch_impl.") for kind in type(optimizer).__mro__)


def _name_of(parameter: Tensor, names: Mapping[nn.Module, str]) -> tuple[str, str]:
    """Give the name of a parameter's module, and its name in that. A tied parameter goes by its first."""
    for module, module_name in names.items():
        for name, p in module.named_parameters(recurse=False):
            if p is parameter:
                return module_name, name
    return "", ""


def _earliest_copy(steps: Sequence[Copies], x: Tensor) -> Tensor | None:
    return next((copies.of(x) for copies in steps if copies.of(x) is not x), None)


def standing_as_before(steps: Sequence[Copies], module: nn.Module) -> AbstractContextManager[dict[str, Tensor]]:
    """Give the module, for a while, the parameters that it had before the steps that made these copies."""

    def earliest(name: str, x: Tensor) -> Tensor:
        copy = _earliest_copy(steps, x)
        return x if copy is None else nn.Parameter(copy, x.requires_grad)

    return standing_in(module, earliest)


def swapped_as_before(steps: Sequence[Copies], module: nn.Module) -> AbstractContextManager[None]:
    """As `standing_as_before`, for a sharded module: its own parameters get those values."""
    pairs = [(local_part(p), _earliest_copy(steps, p)) for p in module.parameters()]
    return swapped([(own, copy) for own, copy in pairs if copy is not None])
