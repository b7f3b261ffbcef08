"""Changing a dump's entries as the command line asks, before they are recognised."""

from collections.abc import Mapping

from ..errors import BadInput
from .paths import Values, moved


def edited(values: Values, renames: Mapping[str, str], settings: Values, under: str | None = None) -> Values:
    """Give the entries after --under, --rename and --set, in that order."""
    if under:
        values = _only_group(values, under)
    return moved(values, {_path_of(old, values): new for old, new in renames.items()}) | dict(settings)


def _only_group(values: Values, group: str) -> Values:
    """Bring one group's entries to the top level. They join the single values that are there."""
    inside = {path.removeprefix(f"{group}."): x for path, x in values.items() if path.startswith(f"{group}.")}
    if not inside:
        raise BadInput(f"--under {group}: the dump has no such group")
    return {path: x for path, x in values.items() if not (isinstance(x, Mapping) or "." in path)} | inside


def _path_of(name: str, values: Values) -> str:
    """The end of a path will do for the whole, if only one path ends so."""
    found = [name] if name in values else [path for path in values if path.endswith(f".{name}")]
    if len(found) != 1:
        raise BadInput(f"--rename {name}: the dump has {' and '.join(found[:4]) or 'no such entry'}")
    return found[0]
