"""Finding an op's names among a dump's paths."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..errors import BadInput
from .paths import Values, members
from .spellings import keys_of


class _Claim(NamedTuple):
    """How good a path's claim to a name is. The least claim wins."""

    spelling: int  # 0 for the name itself, 1 for "output", and 2 for any other spelling
    differs_in_case: bool
    is_nested: bool
    distance: int  # from the entries that the op needs


class Index:
    """Finds the path that has the best claim to a name.

    Attributes:
        closed: Groups that are one value, such as a nested argument. Nothing inside them has a claim to a name.
        assigned: Names whose paths are settled.
    """

    def __init__(self, values: Values, spellings: Mapping[str, Sequence[str]], needs: Collection[str]) -> None:
        """`needs` are sought at any depth. Other names count only near them, and not deep in some unrelated config."""
        self.closed: set[str] = set()
        self.assigned: dict[str, str] = {}
        self._values, self._spellings, self._needs = values, spellings, needs
        self._paths_by_key: dict[str, list[str]] = {}
        for path in values:
            for key in keys_of(path):
                self._paths_by_key.setdefault(key, []).append(path)
        self._home: list[str] = []  # the parts of the path of the group that holds the needed entries
        for name in needs:
            if found := self.candidates(name):
                self._home = found[0].split(".")[:-1]
                break

    def candidates(self, name: str, groups: bool = False) -> list[str]:
        """List the paths that have the best claim to a name. With `groups`, any group has a claim too."""
        if name in self.assigned:
            return [self.assigned[name]]
        if "." in name:
            return [name] if name in self._values else []
        claims: dict[str, _Claim] = {}
        for key in (name.lower(), *self._spellings.get(name, ())):
            for path in self._paths_by_key.get(key, ()):
                if claim := self._claim(name, path, key, groups):
                    claims.setdefault(path, claim)
        best = min(claims.values(), default=None)
        return [path for path, claim in claims.items() if claim == best]

    def paths(self, name: str, stacked: bool = False, groups: bool = False) -> list[str]:
        """Give one path or none. With `stacked`, a numbered series such as experts.0.w, experts.1.w will do too."""
        found = self.candidates(name, groups)
        if len(found) < 2:
            return found
        first = found[0].split(".")
        shared = _shared_length([path.split(".") for path in found])
        series = [".".join([*first[:shared], str(i), *first[shared + 1 :]]) for i in range(len(found))]
        if stacked and set(series) == set(found):
            return series
        choices = " or ".join(found if len(found) <= 4 else [*found[:4], "..."])
        advice = f"choose one with --rename {found[0]}={name}"
        if len(first) > shared + 1:
            advice += f", or all of one group with --under {'.'.join(first[: shared + 1])}"
        raise BadInput(f"{name} could be {choices}: {advice}")

    def _claim(self, name: str, path: str, key: str, groups: bool) -> _Claim | None:
        parts, x = path.split("."), self._values[path]
        if any(path.startswith(f"{group}.") for group in self.closed):
            return None
        is_tensor_name, is_needed = name in self._spellings, name in self._needs
        shared = _shared_length([parts[:-1], self._home])
        levels = [part for part in parts[shared:] if not is_tensor_name or _is_a_level(part)]
        if not is_needed and len(levels) > 2:
            return None
        if parts[-1] != name and parts[-1] in self._spellings and parts[-1].lower() == key:
            return None  # It is another of the op's names, as `a` is beside `A`.
        spelling = 0 if key == name.lower() else 1 if key == "output" else 2
        may_be_stacked = _is_list_of_tensors(x) and spelling == 0 and not self._is_output(name)
        if is_tensor_name and members(x) and not (groups or may_be_stacked):
            return None  # It is a group such as a pair of outputs, whose items have keys of their own.
        return _Claim(spelling, parts[-1] != name, len(parts) > 1, 0 if is_needed else -shared)

    def _is_output(self, name: str) -> bool:
        return any("output#" in key for key in self._spellings.get(name, ()))


def _shared_length(paths: list[list[str]]) -> int:
    """Count the parts that the paths have in common at their start."""
    columns = list(zip(*paths, strict=False))
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def _is_a_level(part: str) -> bool:
    """An index, `.weight` or `.grad` belongs to the part before it, and takes an entry no further away."""
    return not part.isdigit() and part not in ("weight", "grad")


def _is_list_of_tensors(x: object) -> bool:
    return isinstance(x, list | tuple) and all(isinstance(item, Tensor) or hasattr(item, "shape") for item in x)
