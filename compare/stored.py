"""Holding JSON that was read from a file to the annotations of the class that it is to become."""

import enum
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal


def _conforms(x: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(x, each) for each in arguments)
    if origin is Literal:
        return x in arguments
    if origin is list:
        return isinstance(x, list) and all(_conforms(item, arguments[0]) for item in x)
    if origin is dict:
        return isinstance(x, dict) and all(_conforms(item, arguments[1]) for item in x.values())
    if isinstance(hint, enum.EnumType):
        return x in list(hint)
    return hint is Any or isinstance(x, int | float if hint is float else hint)


def check_fields(where: str, values: Any, hints: Mapping[str, Any]) -> None:
    """Raise a ValueError that names the first of `values` that is not of its hinted type."""
    if not isinstance(values, dict):
        raise ValueError(f"{where}expected an object, got {values!r:.60}")
    for name, hint in hints.items():
        if name in values and not _conforms(values[name], hint):
            expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.Literal", "one of ")
            raise ValueError(f"{where}{name}: expected {expected}, got {values[name]!r:.60}")
