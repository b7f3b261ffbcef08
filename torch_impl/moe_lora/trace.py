"""The values between the kernels, for `moe_lora_stages`."""

import torch
from torch import Tensor

from ..buffers import Array
from .operands import Operands, PerPair
from .route import Routing


def _unscaled(x: PerPair) -> Tensor:
    if x.scales is None:
        return x.values
    return x.values * x.scales.repeat_interleave(x.grain, 1)[:, : x.values.shape[1]]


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

    def _keep_whole(self, name: str, *parts: PerPair) -> None:
        self._keep(name, *map(_unscaled, parts))

    def by_pair(self, name: str, *parts: PerPair) -> None:
        parts[0].values.plan.call(self._keep_whole, name, *parts)

    def by_place(self, routing: Routing, **buffers: Array) -> None:
        for name, x in buffers.items():
            x.plan.call(self._keep_in_order, name, routing.pairs, x)
