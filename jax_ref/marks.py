"""Marks at the points where any honest kernel must round. Here they do nothing; a judge passes ones that add noise."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_static
class Marks:
    """What a reference calls at each point where a kernel rounds. These methods are exact, and `EXACT` is an instance.

    Example:
        >>> def linear(x, weight, *, marks=EXACT):
        ...     return marks.stored(marks.dot("td,nd->tn", x, weight))
    """

    def stored(self, x: Array, terms: int = 1) -> Array:
        """Mark a value that a kernel holds in its working dtype, or feeds to a sum of `terms` products."""
        return x

    def alike(self, x: Array) -> Array:
        """Mark stored values that can stay so close together that they all round the same way, at every step."""
        return self.stored(x)

    def single(self, x: Array, terms: int = 1) -> Array:
        """Mark a value that a kernel holds in fp32, or feeds to a sum of `terms` products."""
        return x

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        """Take an einsum that a kernel runs on tensor cores, with operands in its working dtype and sums in fp32."""
        return jnp.einsum(spec, a, b)

    def argmax(self, x: Array) -> Array:
        """Take an argmax that rounding can change when there is a near tie."""
        return jnp.argmax(x)

    def sign(self, x: Array, scale: Array) -> Array:
        """Take a sign that rounding can change when x is small beside `scale`."""
        return jnp.sign(x)


EXACT = Marks()
