"""The judge: a torch kernel against a JAX fp64 reference, with a budget that nobody types.

Names load on first use, so that importing this package imports neither torch nor JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "Benchmark": "op",
    "Carry": "op",
    "Case": "op",
    "Draw": "op",
    "Groups": "op",
    "Op": "op",
    "Peer": "op",
    "Sharding": "op",
    "Space": "op",
    "Stages": "op",
    "edges": "op",
    "optimizer_op": "op.courses",
    "Report": "result",
    "Row": "row",
    "assert_matches": "api",
    "verify": "api",
    "from_jax": "harness.jax_kernels",
    "capture": "dumps.capturing",
    "watch": "dumps.watching",
    "load_dump": "dumps.reading",
    "replay_dump": "commands.replay.session",
    "check_shards": "ops.moe_lora.shards",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
