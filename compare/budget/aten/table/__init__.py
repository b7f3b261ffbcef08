"""The ATen ops that have a translation into JAX. Torch's decompositions reduce all the others to these."""

from typing import Any

from torch._ops import OpOverload

from ..nodes import Node
from . import elementwise, layers, moves, products, reductions  # noqa: F401 (Importing them fills the table.)
from .entries import ENTRIES, Entry, as_held

__all__ = ["ENTRIES", "Entry", "as_held", "entry_for", "run"]


def entry_for(op: OpOverload) -> Entry | None:
    return ENTRIES.get(op.__name__) or ENTRIES.get(op.overloadpacket.__name__)


def run(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Compute one step from the values of its arguments."""
    entry = ENTRIES[node.op]
    result = entry.in_jax(node, *args, **kwargs) if entry.sees_node else entry.in_jax(*args, **kwargs)
    return tuple(result) if node.shape is None else as_held(result, node).reshape(node.shape)
