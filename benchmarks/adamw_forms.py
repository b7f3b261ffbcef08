"""torch's three implementations of AdamW, as ops for `kerntwin alarms`. docs/measurements.md has the results."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from compare.declare import BaseOp
from compare.ops.optimizers.declarations import ADAMW


def form(name: str, plain: Callable[..., object] | None = None, **how: bool) -> BaseOp:
    """The ready op, with the implementation that `how` selects."""
    op = ADAMW.with_kernel(functools.partial(torch.optim.AdamW, **how))
    return dataclasses.replace(op, name=f"adamw, {name}", plain=plain)


LOOP = form("for-loop", ADAMW.plain, foreach=False)
FOREACH = form("foreach", foreach=True)
FUSED = form("fused", fused=True)
