"""Finding an op's names among a dump's paths."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import BadInput
from .spellings import keys_of
from .tree import children


class Index:
    def __init__(
        self, values: Mapping[str, Any], spellings: Mapping[str, Sequence[str]], needs: Collection[str]
    ) -> None:
        """`needs` are sought at any depth. Other names count only near them, and not deep in some unrelated config."""
        self._values, self._spellings, self._needs = values, spellings, needs
        self._by_key: dict[str, list[str]] = {}
        for path in values:
            for key in keys_of(path):
                self._by_key.setdefault(key, []).append(path)
        self._home: list[str] = []
        self._home = next((found[0].split(".")[:-1] for name in needs if (found := self.candidates(name))), [])

    def _rank(self, name: str, path: str, key: str) -> tuple[int, ...] | None:
        """The least is the best: by spelling, then the top level, then the nearest to the needed entries."""
        parts, x = path.split("."), self._values[path]
        spelling = 0 if key == name.lower() else 1 if key == "output" else 2
        shared = _shared([parts[:-1], self._home])
        if name not in self._needs and len([x for x in parts[shared:] if name not in self._spellings or _names(x)]) > 2:
            return None
        if parts[-1] != name and parts[-1] in self._spellings and parts[-1].lower() == key:  # as `a` beside `A`
            return None
        if (
            name in self._spellings
            and children(x)
            and not (_is_stack(x) and not spelling and not self._is_result(name))
        ):
            return None  # Such as a pair of outputs. Its items have keys of their own.
        return spelling, parts[-1] != name, len(parts) > 1, 0 if name in self._needs else -shared

    def _is_result(self, name: str) -> bool:
        return any("output#" in key for key in self._spellings[name])

    def candidates(self, name: str) -> list[str]:
        """The paths that have the best claim to a name."""
        if "." in name:
            return [name] * (name in self._values)
        ranks: dict[str, tuple[int, ...]] = {}
        for key in (name.lower(), *self._spellings.get(name, ())):
            for path in self._by_key.get(key, ()):
                if rank := self._rank(name, path, key):
                    ranks.setdefault(path, rank)
        best = min(ranks.values(), default=None)
        return [path for path, rank in ranks.items() if rank == best]

    def paths(self, name: str, stacked: bool = False) -> list[str]:
        """One path or none. With `stacked`, also a numbered series such as experts.0.w, experts.1.w, in order."""
        found = self.candidates(name)
        if len(found) < 2:
            return found
        parts = [path.split(".") for path in found]
        at = _shared(parts)
        series = [".".join([*parts[0][:at], str(i), *parts[0][at + 1 :]]) for i in range(len(found))]
        if stacked and set(series) == set(found):
            return series
        group = f", or all of one group with --under {'.'.join(parts[0][: at + 1])}" * (len(parts[0]) > at + 1)
        others = " or ".join(found[:4]) + " or ..." * (len(found) > 4)
        raise BadInput(f"{name} could be {others}: choose one with --rename {found[0]}={name}{group}")


def _shared(paths: list[list[str]]) -> int:
    """How many parts the paths have in common at their start."""
    columns = list(zip(*paths, strict=False))
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def _names(part: str) -> bool:
    """Whether a part of a path is a level of its own."""
    return not part.isdigit() and part not in ("weight", "grad")


def _is_stack(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(isinstance(item, Tensor) or hasattr(item, "shape") for item in x)
