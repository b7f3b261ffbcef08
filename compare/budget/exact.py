"""The verdict on integers and booleans, which must be the truth's unless a near tie decides them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..row import Kind, Status
from .choice import Choice
from .tiles import Tiling
from .verdict import TOOK_TIES, Verdict

# An element that changes this often from one run to the next has more candidates than the runs can show.
_MOSTLY = 0.85
_ENOUGH_TO_SHOW_A_TIE = 64


def _repeats(ids: Tensor) -> Tensor:
    """A mask of the ids that an earlier one in their row equals."""
    ascending, places = ids.sort(dim=-1, stable=True)
    repeated = torch.cat([torch.zeros_like(ids[..., :1], dtype=torch.bool), ascending.diff(dim=-1) == 0], -1)
    return torch.empty_like(repeated).scatter_(-1, places, repeated)


class Exact:
    def __init__(self, truth: Tensor, tiling: Tiling, unordered: bool = False) -> None:
        """With `unordered`, each row along the last axis is a set."""
        self.truth, self.tiling, self._unordered = truth, tiling, unordered and truth.ndim > 0

    def _differs(self, got: Tensor, candidate: Tensor) -> Tensor:
        """A mask of the elements that this candidate does not have: in their place, or for a set in their row."""
        if not self._unordered:
            return got != candidate
        ascending = candidate.to(got.dtype).sort(dim=-1).values
        places = torch.searchsorted(ascending, got.contiguous()).clamp(max=got.shape[-1] - 1)
        return ascending.gather(-1, places) != got

    def judge(
        self,
        got: Tensor,
        origin: Mapping[str, int] | None = None,
        dtype: torch.dtype | None = None,
        ties: Iterable[Tensor] = (),
        choice: Choice | None = None,
    ) -> Verdict:
        """Judge a tensor of the truth's shape.

        Args:
            got: The kernel's result.
            origin: Where the case's window starts, along each named axis.
            dtype: It is not used, and is there so that this can stand in for a `Budget`.
            ties: The results with near ties falling in other ways. They are read only for as long as is needed.
            choice: What the scores say of these ids, if they are those of a ranking.
        """
        if got.numel() == 0:
            return Verdict("pass", {"reason": "no elements"})
        got = got.detach().to(self.truth.device, torch.float64 if got.is_floating_point() else torch.int64)
        differs = self._differs(got, self.truth)
        impossible = torch.zeros_like(differs)
        if choice is not None:
            impossible = choice.impossible
        elif self._unordered:
            impossible = _repeats(got) & ~_repeats(self.truth).any(-1, keepdim=True)
        doubtful = differs & ~impossible if choice is None else differs & ~impossible & ~choice.near_the_best
        wrong, unknown = self._against_ties(got, doubtful, () if impossible.any() else ties)
        if choice is not None:
            wrong |= unknown

        count, of = int((wrong | impossible).sum()), f"of {got.numel():,} values"
        status: Status = "fail"
        if impossible.any():
            kind, reason = Kind.NOT_EQUAL, f"{int(impossible.sum()):,} {of} are ids that are out of range, or repeated"
        elif count:
            kind, reason = Kind.NOT_EQUAL, f"{count:,} {of} differ from the reference, and no near tie explains that"
        elif unknown.any():
            status, kind, reason = "inconclusive", Kind.TOO_NOISY, "near ties give it more values than can be tried"
        else:
            status, kind, reason = "pass", None, TOOK_TIES if differs.any() else ""
        tiles = torch.where(self.tiling.sums((wrong | impossible).double()) > 0, math.inf, 0.0)
        figures = {
            "kind": kind,
            "reason": reason,
            "budget_used": None if count else 0.0,
            "worst_tile": self.tiling.coordinates(int(tiles.argmax()), origin or {}),
            "sensitivity": 0.0 if status == "pass" else None,
        }
        return Verdict(status, figures, tiles)

    def _against_ties(self, got: Tensor, doubtful: Tensor, ties: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Of the doubtful elements: those that no run excuses, and those that have too many candidates to tell."""
        if not doubtful.any():
            return doubtful, doubtful
        changes, runs = torch.zeros_like(self.truth), 0
        last = least = most = self.truth
        for run in ties:
            doubtful = doubtful & self._differs(got, run)
            changes, last, runs = changes + (run != last), run, runs + 1
            least, most = torch.minimum(least, run.long()), torch.maximum(most, run.long())
            # A rare order of several candidates takes many runs to come up, but an element with no tie is hopeless.
            if not doubtful.any() or (runs >= _ENOUGH_TO_SHOW_A_TIE and (doubtful & (changes == 0)).any()):
                break
        margin = (most - least) / 8
        unknown = doubtful & (changes > _MOSTLY * runs) & (got >= least - margin) & (got <= most + margin)
        return doubtful & ~unknown, unknown
