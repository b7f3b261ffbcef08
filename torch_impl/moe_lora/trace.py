"""The values between the kernels, for `moe_lora_stages`."""

import torch
from torch import Tensor

from ..buffers import Array
from .operands import Operands
from .route import Routing


class Trace:
    """Collects copies as [T, k, channels], with zeros in the slots that are skipped. A plan makes them as it runs."""

    def __init__(self, x: Operands, backward: bool) -> None:
        self._routed = (x.expert_ids >= 0) & (x.expert_ids < len(x.gate_proj))
        _, I, H = x.gate_proj.shape
        widths = {"gate": I, "up": I, "hidden": I, "down": H}
        widths |= {"dhidden": I, "dgate": I, "dup": I, "dslots": H} if backward else {}
        # With no pairs, no kernel runs and these remain.
        self.stages = {name: x.input_data.new_zeros(()).expand(*self._routed.shape, n) for name, n in widths.items()}

    def _keep(self, name: str, *columns: Tensor) -> None:
        rows = torch.cat(columns, 1).unflatten(0, self._routed.shape)
        self.stages[name] = torch.where(self._routed[..., None], rows, 0)

    def _keep_in_order(self, name: str, pairs: Tensor, x: Tensor) -> None:
        pairs = pairs[: int(self._routed.sum())].long()
        self._keep(name, torch.zeros_like(x).index_copy_(0, pairs, x[: len(pairs)]))

    def by_pair(self, name: str, *columns: Array) -> None:
        columns[0].plan.call(self._keep, name, *columns)

    def by_place(self, routing: Routing, **buffers: Array) -> None:
        for name, x in buffers.items():
            x.plan.call(self._keep_in_order, name, routing.pairs, x)
