"""The judge: a torch kernel against a JAX fp64 reference, with a budget that nobody types.

Names load on first use, so that importing this package imports neither torch nor JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "Benchmark": "declare",
    "Carry": "declare",
    "Case": "declare",
    "Draw": "declare",
    "Groups": "declare",
    "Op": "declare",
    "OptimizerOp": "declare",
    "Peer": "declare",
    "QuantizedState": "declare",
    "Sharding": "declare",
    "Space": "declare",
    "Stages": "declare",
    "edges": "declare",
    "optimizer_op": "declare",
    "Normal": "declare",
    "Uniform": "declare",
    "Randomness": "declare",
    "TrainingPlan": "declare",
    "Report": "result",
    "Row": "row",
    "assert_matches": "api",
    "verify": "api",
    "assert_close": "api",
    "verify_call": "api",
    "verify_model": "api",
    "from_jax": "harness.jax_kernels",
    "pads_with_slot_0": "ops.kda.null_slot",
    "capture": "dumps.capturing",
    "watch": "dumps.watching",
    "WatchCallback": "dumps.watching",
    "load_dump": "dumps.reading",
    "replay_dump": "commands.replay.session",
    "check_shards": "ops.moe_lora.shards",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
