"""An optimizer's step. It overwrites what it reads, so repeating it takes a copy from before."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..finiteness import is_finite
from ..origin import Origin

Copies = dict[tuple[int, Any], Tensor]  # by the parameter's id, and the key in its state or None


class Step:
    def __init__(self, optimizer: torch.optim.Optimizer, number: int, spare: Copies, most_bytes: float) -> None:
        """`spare` has the copies of an earlier step that went well, whose memory is used again."""
        self._optimizer, self.number = optimizer, number
        self._groups = [dict(group) for group in optimizer.param_groups]
        self.parameters = [p for group in self._groups for p in group["params"] if p.grad is not None]
        self._gradients = [(p.grad, p.grad._version) for p in self.parameters]
        self._states = [dict(optimizer.state.get(p, ())) for p in self.parameters]
        sources: Copies = {(id(p), None): p for p in self.parameters}
        for p, state in zip(self.parameters, self._states, strict=True):
            sources.update({(id(p), key): x for key, x in state.items() if isinstance(x, Tensor)})
        self.copies: Copies = {}
        if sum(x.nbytes for x in sources.values()) <= most_bytes:
            self._copy(sources, spare)

    @torch.no_grad()
    def _copy(self, sources: Copies, spare: Copies) -> None:
        alike: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for key, x in sources.items():
            into = spare.get(key)
            if into is None or (into.shape, into.dtype, into.device) != (x.shape, x.dtype, x.device):
                into = torch.empty_like(x)
            self.copies[key] = into
            targets, originals = alike.setdefault((x.device, x.dtype), ([], []))
            targets.append(into)
            originals.append(x)
        for targets, originals in alike.values():
            torch._foreach_copy_(targets, originals)

    def finish(self) -> None:
        """The step itself may change a gradient. Only a later change, such as zeroing it, loses it."""
        self._gradients = [(gradient, gradient._version) for gradient, _ in self._gradients]

    def had_bad_gradients(self) -> bool:
        return not is_finite([gradient for gradient, _ in self._gradients])

    def dump(self, names: Mapping[Any, str]) -> dict[str, Any] | None:
        """The entries for the first parameter that the step spoiled, if there is one. A bad gradient comes first."""
        spoiled = [
            i for i, p in enumerate(self.parameters) if not is_finite(p) and is_finite(self.copies.get((id(p), None)))
        ]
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
        if self.copies:
            state = {key: self.copies.get((id(p), key), x) for key, x in self._states[at].items()}
            entries |= {"param": self.copies[id(p), None], "state": state}
        else:
            origin.notes.append("The parameter and its state were not copied before the step: raise max_copy_gib.")
        if {"param", "grad"} <= set(entries) and any(
            kind.__module__.startswith("torch_impl.") for kind in type(self._optimizer).__mro__
        ):
            entries |= {"op": "psgd_quad", **entries.pop("state")}
            entries |= {f"options.{key}": x for key, x in entries.pop("options").items() if key != "step"}
            entries["after"] = {f"new_{key}": x for key, x in entries.pop("new_state").items()}
        return entries | origin.entries()
