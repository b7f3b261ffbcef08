"""The results of a kernel that holds its constants in the working dtype, and rounds nothing else.

Such an error stays when the inputs move, as one of the maths does. But it is one particular error, so it can be allowed
without allowing any other of its size.
"""

import dataclasses

import jax.numpy as jnp
import torch
from jax import Array, lax

from .graph import size_of
from .interpreter import MAIN, Interpreter, Lanes, Value
from .rules import Rule, is_float
from .steps import Site, wide

_FORMATS = {torch.bfloat16: (8, 7), torch.float16: (5, 10)}  # bits of the exponent and of the mantissa


@dataclasses.dataclass(frozen=True)
class NarrowConstants(Interpreter):
    """It rounds a constant where that meets a value which comes from the inputs."""

    scalars: Array | bool = True  # such as attention's scale
    tables: Array | bool = True  # such as RoPE's cosines

    def _step(self, site: Site, operands: list[Value]) -> list[Lanes]:
        if site.eqn.rule in (Rule.ARITHMETIC, Rule.MATMUL) and site.result.dtype is not None:
            sizes = [size_of(variable) for variable in site.eqn.inputs]
            operands = [self._rounded(x, size) for x, size in zip(operands, sizes, strict=True)]
        return super()._step(site, operands)

    def _rounded(self, x: Value, size: int) -> Value:
        if x.facts.dtype is not None or not is_float(x(MAIN)) or jnp.iscomplexobj(x(MAIN)):
            return x
        exact = wide(x(MAIN))
        rounded = lax.reduce_precision(exact, *_FORMATS[self.working])
        return x._replace(lanes={MAIN: jnp.where(self.scalars if size == 1 else self.tables, rounded, exact)})
