"""Running a trace's equations."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from jax.extend import core

from ...budget.traced.graph import read_graph
from ...budget.traced.interpreter import MAIN, Interpreter, Lanes, Value
from ...budget.traced.steps import Site, wide
from .tracing import BOUNDARY, Trace

Variable = Any  # one of a jaxpr's variables or literals
AtBoundary = Callable[[int, list[Array]], Sequence[Array]]  # from a boundary's number and operands to its results


def is_float(variable: Variable) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def variables_of(eqn: Any) -> list[Variable]:
    return [x for x in eqn.invars if not isinstance(x, core.Literal)]


def constants_of(trace: Trace) -> dict[Variable, Any]:
    bare = trace.jaxpr if isinstance(trace.jaxpr, core.Jaxpr) else trace.jaxpr.jaxpr
    return dict(zip(bare.constvars, trace.jaxpr.consts, strict=True))


def inputs_of(trace: Trace) -> list[Variable]:
    return list((trace.jaxpr if isinstance(trace.jaxpr, core.Jaxpr) else trace.jaxpr.jaxpr).invars)


def value_of(values: Mapping[Variable, Any], x: Variable) -> Any:
    dtype = x.aval.dtype
    return jnp.asarray(x.val, dtype) if isinstance(x, core.Literal) else values[x]


def run_equation(eqn: Any, operands: Sequence[Array]) -> Sequence[Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def reached_by_gradients(equations: Iterable[Any], start: Collection[Variable]) -> set[Variable]:
    """Return the variables from which a gradient can flow back to one of these."""
    reached = set(start)
    for eqn in equations:
        if eqn.primitive is BOUNDARY:
            pairs = zip(eqn.invars, eqn.outvars, strict=True)
            reached.update(y for x, y in pairs if not isinstance(x, core.Literal) and x in reached)
        elif eqn.primitive.name != "stop_gradient" and reached.intersection(variables_of(eqn)):
            reached.update(filter(is_float, eqn.outvars))
    return reached


def run_in_fp64(jaxpr: Any, inputs: Sequence[Array], at_boundary: AtBoundary | None = None) -> list[Array]:
    """Run a jaxpr as the truth is run, without the roundings of its casts."""

    class Exactly(Interpreter):
        def _step(self, site: Site, operands: list[Value]) -> list[Lanes]:
            if site.eqn.primitive is not BOUNDARY or at_boundary is None:
                return super()._step(site, operands)
            return [{MAIN: x} for x in at_boundary(site.eqn.params["number"], [wide(x(MAIN)) for x in operands])]

    results = Exactly({MAIN: None}, torch.float32, None, {}).run(read_graph(jaxpr), [Value({MAIN: x}) for x in inputs])
    return [wide(x(MAIN)) for x in results]
