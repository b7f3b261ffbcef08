"""Rewrites of a recording, by which two spellings of the same maths get the same budget."""

from collections.abc import Sequence

from .nodes import Node

_ONLY_MOVE = ("read", "write", "cat", "stack", "clone", "stop_gradient")


def _as_product(node: Node) -> None:
    """Turn a sum of products into a matmul if one operand serves several sums, as in `(S * q[:, None]).sum(0)`."""
    product, axes = node.args[0], node.args[1] if len(node.args) > 1 else None
    operands = list(product.arguments(Node))
    if product.op != "mul" or len(operands) != 2 or not axes or node.kwargs.get("dtype"):
        return
    if not product.dtype.is_floating_point or product.dtype.itemsize < 4:  # In 16 bits, each term is rounded.
        return
    ndim = len(product.shape)
    left, right = ((1,) * (ndim - len(x.shape)) + x.shape for x in operands)
    summed = {axis % max(ndim, 1) for axis in axes}
    if left != right and all(left[axis] == right[axis] > 1 for axis in summed):
        node.op, node.args, node.kwargs = "sum_of_products", (*operands, left, right, tuple(sorted(summed))), {}


def respell(nodes: Sequence[Node]) -> None:
    """Rewrite the nodes in place. Some may no longer be needed afterwards."""
    computed_with: set[Node] = set()
    for node in reversed(nodes):
        if node.op == "cast" and node not in computed_with:  # A result's own rounding is in every budget already.
            node.args = (*node.args[:2], False)
        if node.op not in _ONLY_MOVE or node in computed_with:
            computed_with.update(node.arguments(Node))
        if node.op == "sum":
            _as_product(node)
