"""Which elements of a result are only copied or selected from the inputs, and so must keep their values exactly."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax

from .graph import Equation, Graph, Variable
from .interpreter import LEAD, MAIN, Interpreter, Lanes, Value
from .rules import Rule, is_float
from .steps import Site

_RANKINGS_THAT_ONLY_SELECT = ("top_k", "approx_top_k", "sort")


def _only_selects(eqn: Equation) -> bool:
    """Whether each float that it gives is one that it was given, but for the sign."""
    if eqn.name == "bitcast_convert_type":
        return False
    if eqn.rule is Rule.CAST:
        return is_float(eqn.inputs[0].aval)
    return eqn.rule in (Rule.MOVE, Rule.KINK) or eqn.name in _RANKINGS_THAT_ONLY_SELECT


def reached_by_copies(graph: Graph, sources: Collection[Variable]) -> set[Variable]:
    """The variables that may hold elements of the sources as they are."""
    reached = {variable for variable in sources if is_float(variable.aval)}
    for eqn in graph.equations:
        if reached.isdisjoint(eqn.inputs):
            continue
        if eqn.bodies:  # Any of a body's inputs may be reached, in some turn of a loop.
            for body in [eqn.loop.body] if eqn.loop else eqn.branches:
                inside = reached_by_copies(body, body.inputs)
                reached |= {outer for outer, inner in zip(eqn.outputs, body.outputs, strict=True) if inner in inside}
        elif _only_selects(eqn):
            reached |= {variable for variable in eqn.outputs if is_float(variable.aval)}
    return reached


def _unless_rounded(eqn: Equation, x: Array) -> Array:
    """A cast to 16 bits copies only the values that this dtype holds."""
    if eqn.name == "reduce_precision":
        bits = eqn.params["exponent_bits"], eqn.params["mantissa_bits"]
    else:
        dtype = str(eqn.params["after"]).removeprefix("torch.") if eqn.name == "held_in" else eqn.outputs[0].aval.dtype
        info = jnp.finfo(dtype)
        bits = info.nexp, info.nmant
    return jnp.where(lax.reduce_precision(x, *bits) == x, x, jnp.nan)


class CopyFinder(Interpreter):
    """Its MAIN lane is NaN wherever a value is computed, and has the value wherever that is copied. LEAD is exact."""

    def _step(self, site: Site, operands: list[Value]) -> list[Lanes]:
        eqn, results = site.eqn, []
        for lanes in super()._step(site, operands):
            exact = lanes.get(LEAD, lanes[MAIN])
            if not is_float(exact):
                copies = exact
            elif not _only_selects(eqn):
                copies = jnp.full_like(exact, jnp.nan)
            elif eqn.rule is Rule.CAST and not jnp.iscomplexobj(exact):
                copies = _unless_rounded(eqn, lanes[MAIN])
            else:
                copies = lanes[MAIN]
            results.append({MAIN: copies, LEAD: exact})
        return results
