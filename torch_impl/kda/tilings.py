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
    exact: bool = False  # of a scan: it is known to fit, so walks.py does not adapt it to the sizes and the card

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
SCALED = TUNED._replace(grad_values=Tile(values=64, stages=2))  # the same heads in fp16: see scaled.py
# For products in tf32, whose chunks of 32 tokens mostly have work for two warps.
TF32 = Tiling(
    decays=Tile(),
    prepare=Tile(keys=32, warps=2),
    scans=(Tile(values=32, stages=3), Tile(values=64, warps=8, stages=2), Tile(values=32, stages=3)),
    grad_values=Tile(values=64, warps=2),
    grad_keys=Tile(keys=32, values=32, warps=2, stages=2),
)
# These three are the best of ten to twenty sets each that were timed on an H200.
LONG = Tiling(  # for `long_chunks`
    decays=Tile(registers=168),
    prepare=Tile(keys=64),
    scans=(Tile(values=16, stages=2, exact=True), Tile(values=32, warps=8, stages=2, exact=True)),
    grad_values=Tile(values=64, stages=2),
    grad_keys=Tile(keys=32, values=32, stages=4),
)
# For fp32 blocks on Hopper, with K = 128 and V a multiple of it. A step of these scans mostly waits for its loads.
TUNED_TF32 = Tiling(
    decays=Tile(registers=168),
    prepare=TF32.prepare,
    scans=(Tile(values=16, stages=4, exact=True), *[Tile(values=32, stages=3, exact=True)] * 2),
    grad_values=Tile(values=32, warps=2, stages=2),
    grad_keys=Tile(keys=64, values=32, stages=2),
)
TUNED_FP32 = TUNED_TF32._replace(  # for three products in tf32
    scans=(TUNED_TF32.scans[0], Tile(values=16, stages=2, exact=True)),
    grad_keys=Tile(keys=64, values=16, stages=3),
)
GENERAL = Tiling(
    decays=Tile(),
    prepare=Tile(keys=32),
    scans=(Tile(values=32, stages=3), Tile(values=64, stages=3)),
    grad_values=Tile(values=64),
    grad_keys=Tile(keys=32, values=64),
)


def tiling(p: Problem) -> Tiling:
    if p.scaled:
        return SCALED
    if p.long_chunks:
        return LONG
    tuned = p.sizes[4] == 128 and p.sizes[5] % 128 == 0
    if tuned and p.operands == torch.float32 and card(p.q.device).hopper:
        return TUNED_TF32 if p.precision == "tf32" else TUNED_FP32
    if (p.operands, p.precision) == (torch.float32, "tf32") and p.sizes[4] <= 128:
        return TF32
    return TUNED if tuned and p.q.dtype == torch.bfloat16 else GENERAL
