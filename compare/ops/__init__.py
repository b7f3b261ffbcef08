"""The built-in ops, declared as a user's would be. This is the only place that imports both sides."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`OPS` loads on first use. It imports triton, which must wait until the device is chosen."""
    if name != "OPS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .registry import OPS

    return OPS
