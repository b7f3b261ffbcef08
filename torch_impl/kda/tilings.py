"""The launch configs of the chunkwise kernels. They are fixed, so nothing is tuned at run time."""

from typing import Any, NamedTuple

import torch

from ..launch import MMA_SYNC, card
from .problem import Problem


class Tile(NamedTuple):
    keys: int = 0  # channels of K in one step, for a kernel that takes them in slices
    values: int = 0  # likewise of V
    warps: int = 4
    stages: int = 1
    hopper: bool = False  # use wgmma and bulk tensor copies where the card has them; see MMA_SYNC for why most do not
    registers: int | None = None  # a cap that lets more programs share a multiprocessor

    @property
    def options(self) -> dict[str, Any]:
        cap = {"maxnreg": self.registers} if self.registers and not torch.version.hip else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **cap, **({} if self.hopper else MMA_SYNC)}


class Tiling(NamedTuple):
    decays: Tile
    prepare: Tile
    # While narrow slices of V leave a multiprocessor for each program; beyond that; and for two scans at once.
    scans: tuple[Tile, ...]
    grad_values: Tile
    grad_keys: Tile


# For the heads of real models: bf16, with K = 128 and V a multiple of it.
# At V = 128, each is within 3% of the fastest of those timed on an H200.
TUNED = Tiling(
    decays=Tile(registers=128),
    prepare=Tile(keys=64),
    scans=(
        Tile(values=32, stages=3, hopper=True),
        Tile(values=128, warps=8, stages=2, hopper=True),
        Tile(values=64, stages=3, hopper=True),
    ),
    grad_values=Tile(values=128),
    grad_keys=Tile(keys=32, values=64, stages=2),
)
# For any other bf16 call.
GENERAL = Tiling(
    decays=Tile(),
    prepare=Tile(keys=32),
    scans=(Tile(values=32, stages=3), Tile(values=64, stages=3)),
    grad_values=Tile(values=64),
    grad_keys=Tile(keys=32, values=64),
)
WIDE = GENERAL._replace(scans=(Tile(values=16, stages=2), Tile(values=32, warps=8, stages=2)))  # for K above 128
# TUNED's scans would have one stage on a card with less shared memory than Hopper, and spill.
SMALL_CARD = TUNED._replace(scans=(*GENERAL.scans, GENERAL.scans[1]))

# Each of the rest is the best of several sets that were timed on an H200.
LONG = Tiling(  # for `long_chunks` in bf16
    decays=Tile(registers=168),
    prepare=Tile(keys=64),
    scans=WIDE.scans,
    grad_values=Tile(values=64, stages=2),
    grad_keys=Tile(keys=32, values=32, stages=4),
)
SCALED = TUNED._replace(  # for the blocks of scaled.py
    scans=(TUNED.scans[0], Tile(values=64, stages=2, hopper=True), TUNED.scans[2]),
    grad_values=Tile(values=32, stages=3),
)
# For fp32 blocks. A scan with one stage would load them through its registers, spill, and take ten times as long.
TF32 = Tiling(
    decays=Tile(registers=168),
    prepare=Tile(keys=32, warps=2),
    scans=(Tile(values=16, stages=4), *[Tile(values=32, stages=3)] * 2),
    grad_values=Tile(values=32, warps=2, stages=2),
    grad_keys=Tile(keys=64, values=32, stages=2),
)
WIDE_TF32 = TF32._replace(  # for K above 128
    scans=(Tile(values=16, stages=3), Tile(values=32, stages=2)),
    grad_values=Tile(values=64, warps=2),
    grad_keys=Tile(keys=64, values=32, stages=3),
)
FP32 = TF32._replace(  # for three products in tf32
    scans=(TF32.scans[0], Tile(values=16, stages=2)),
    grad_keys=Tile(keys=64, values=16, stages=3),
)


def tiling(p: Problem) -> Tiling:
    K, V = p.sizes[4:]
    if p.scaled:
        return SCALED
    if p.operands == torch.float32:
        return FP32 if p.precision != "tf32" else WIDE_TF32 if K > 128 else TF32
    if K > 128:
        return LONG if p.long_chunks else WIDE
    if K < 128 or V % 128:
        return GENERAL
    return TUNED if card(p.q.device).shared_bytes >= 227 * 1024 else SMALL_CARD
