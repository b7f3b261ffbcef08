"""What a watch has found: writing each dump, saying what to do with it, and counting them."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

from ..describing import replay_command
from ..origin import Cause, Origin, Phase
from ..writing import save_as_new
from .team import Team


class _Where(NamedTuple):
    module: str  # as `model.get_submodule` takes it; "" is the model itself
    phase: Phase
    path: Path | None  # of the dump; None if it could not be written
    step: int  # how many steps the optimizer had made under this watch
    rank: int | None  # None if the process trains alone


class Found(_Where):
    """One finding of `watch`. It is a tuple of five, and `cause` says what set it off."""

    cause: Cause = "not_finite"


class Finding(NamedTuple):
    """The module at fault, and the entries of a dump. On the other ranks of a team, those have only the origin."""

    module: str
    entries: dict[str, object]

    @property
    def origin(self) -> Origin:
        origin = Origin.of(self.entries)
        assert origin is not None
        return origin


class Findings:
    """The findings of one watch, in order. Those that were asked for by hand do not count towards `most`."""

    def __init__(self, folder: Path, most: int, has_optimizer: bool) -> None:
        self.all: list[Found] = []
        self._folder, self._most, self._has_optimizer = folder, most, has_optimizer

    @property
    def gravest(self) -> Found | None:
        return min(self.all, key=lambda found: found.cause != "not_finite", default=None)

    @property
    def room(self) -> int:
        return self._most - sum(found.cause != "by_hand" for found in self.all)

    def has(self, cause: Cause) -> bool:
        return any(found.cause == cause for found in self.all)

    def add(self, found: Found, cause: Cause = "not_finite") -> Found:
        found.cause = cause
        self.all.append(found)
        return found

    def report(self, finding: Finding, team: Team | None, opening: str = "") -> Found:
        """Write the dump, and print what to do with it. In a team, the rank that it names does that for all."""
        origin, path = finding.origin, None
        opening = opening or f"the first value that is not finite is in {origin}."
        if team is None or origin.rank in (None, team.rank):
            path, advice = self._write(finding, origin)
            say(" ".join([opening, *origin.notes, *self._remarks(origin), advice]))
        if team is not None:
            path = next(filter(None, team.gathered(path).values()), None)
            if team.rank == min(team.ranks) and origin.rank not in (None, team.rank):  # Often only its output is kept.
                say(" ".join([opening, *origin.notes, f"That rank has written {path}." if path else ""]))
        return self.add(Found(finding.module, origin.phase, path, origin.step or 0, origin.rank), origin.cause)

    def _remarks(self, origin: Origin) -> list[str]:
        remarks = [] if self._has_optimizer else ["No optimizer was given, so each backward counts as a step."]
        if self.room == 1 and origin.cause != "by_hand":
            remarks.append(f"The watch ends here, since max_dumps is {self._most}.")
        return remarks

    def _write(self, finding: Finding, origin: Origin) -> tuple[Path | None, str]:
        kind = {"jump": "jump", "by_hand": "by-hand"}.get(origin.cause, origin.phase)
        wanted = self._folder / f"step{origin.step}-rank{origin.rank or 0}-{kind}.pt"
        try:
            path = save_as_new(wanted, finding.entries)
        except (OSError, RuntimeError) as error:
            return None, f"{wanted} could not be written: {error}"
        if origin.is_finite:
            return path, f"To judge every module of that call, run: compare.verify_model(model, None, {str(path)!r})"
        return path, f"To learn why, run: {replay_command(path, finding.entries)}"


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"kerntwin: {text}", file=sys.stderr, flush=True)
