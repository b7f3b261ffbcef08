"""The verdict on integers and booleans, which must be the truth's unless a near tie decides them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..row import Kind
from .tiles import Tiling
from .verdict import TOOK_TIES, Verdict

# An element that changes this often from one run to the next has more candidates than the runs can show.
_WIDE_TIE = 0.85
_ENOUGH_TO_SHOW_A_TIE = 64


class Exact:
    def __init__(self, truth: Tensor, tiling: Tiling) -> None:
        self.truth, self.tiling = truth, tiling

    def judge(
        self,
        got: Tensor,
        origin: Mapping[str, int] | None = None,
        dtype: torch.dtype | None = None,
        ties: Iterable[Tensor] = (),
    ) -> Verdict:
        """`ties` are the results with near ties falling in other ways. They are read only for as long as is needed."""
        if got.numel() == 0:
            return Verdict("pass", {"reason": "no elements"})
        got = got.detach().to(self.truth.device, torch.float64 if got.is_floating_point() else torch.int64)
        wrong = got != self.truth
        differs = bool(wrong.any())
        changes, last, runs = torch.zeros_like(self.truth), self.truth, 0
        for run in ties if differs else ():
            wrong &= got != run
            changes, last, runs = changes + (run != last), run, runs + 1
            # A rare order of several candidates takes many runs to come up, but an element with no tie is hopeless.
            if not wrong.any() or (runs >= _ENOUGH_TO_SHOW_A_TIE and (wrong & (changes == 0)).any()):
                break
        wrong &= changes <= _WIDE_TIE * runs
        count = int(wrong.sum())
        tiles = torch.where(self.tiling.sums(wrong.double()) > 0, math.inf, 0.0)
        figures = {"kind": None, "reason": TOOK_TIES if differs else "", "budget_used": 0.0}
        if count:
            reason = f"{count:,} of {got.numel():,} values differ from the reference, and no near tie explains that"
            figures = {"kind": Kind.NOT_EQUAL, "reason": reason, "budget_used": None}
        where = self.tiling.coordinates(int(tiles.argmax()), origin or {})
        return Verdict("fail" if count else "pass", figures | {"worst_tile": where}, tiles)
