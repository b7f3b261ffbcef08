"""How relay.cu spreads a call over the card."""

from typing import NamedTuple

import torch

from ...launch import card, ceil_div
from ..problem import Problem


class Cluster(NamedTuple):
    senders: int
    receivers: int
    width: int  # of each receiver's slice of V
    shortest: int = 2048  # the average length from which it is faster than forward.cu

    @property
    def programs(self) -> int:
        return self.senders + self.receivers

    @property
    def values(self) -> int:
        return self.receivers * self.width


# The fastest first. One sender keeps up with a receiver of 128, except under a steep gate.
CLUSTERS = (Cluster(3, 2, 64, shortest=512), Cluster(2, 1, 128), Cluster(1, 1, 128), Cluster(1, 1, 64))
_GROUPS = 8  # at most, of multiprocessors. They come in pairs, and a group's number differs from card to card.


def _at_once(cluster: Cluster, device: torch.device) -> int:
    """How many surely run together. A cluster lies within one group, so each group may have a few left over."""
    left_over = 0 if cluster.programs == 2 else _GROUPS * (cluster.programs - 1)
    return (card(device).multiprocessors - left_over) // cluster.programs


def all_run_at_once(cluster: Cluster, p: Problem) -> bool:
    """Whether the card can run all the clusters that the call needs at once. A second round would double the time."""
    _, _, _, HV, _, V = p.sizes
    return p.sequences * HV * ceil_div(V, cluster.values) <= _at_once(cluster, p.q.device)
