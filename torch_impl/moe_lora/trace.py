"""The values between the kernels, for `moe_lora_stages`."""

import torch
from torch import Tensor

from .operands import Operands
from .route import Routing


class Trace:
    """Collects copies as [T, k, channels], with zeros in the slots that are skipped."""

    def __init__(self, x: Operands, backward: bool) -> None:
        self._routed = (x.expert_ids >= 0) & (x.expert_ids < len(x.gate_proj))
        _, I, H = x.gate_proj.shape
        widths = {"gate": I, "up": I, "hidden": I, "down": H}
        widths |= {"dhidden": I, "dgate": I, "dup": I, "dslots": H} if backward else {}
        # With no pairs, no kernel runs and these remain.
        self.stages = {name: x.input_data.new_zeros(()).expand(*self._routed.shape, n) for name, n in widths.items()}

    def by_pair(self, **tensors: Tensor) -> None:
        for name, x in tensors.items():
            self.stages[name] = torch.where(self._routed[..., None], x.unflatten(0, self._routed.shape), 0)

    def by_place(self, routing: Routing, **tensors: Tensor) -> None:
        pairs = routing.pairs[: int(self._routed.sum())].long()
        self.by_pair(
            **{name: torch.zeros_like(x).index_copy_(0, pairs, x[: len(pairs)]) for name, x in tensors.items()}
        )
