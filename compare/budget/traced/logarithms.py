"""Sums that a kernel keeps only as their logarithm.

The backward of logsumexp or of log_softmax rebuilds each probability as exp(x - logsumexp) from the saved result. What
rounding did to that logarithm is then a relative error of the sum, several times larger than the sum's own.
"""

from typing import Any

from jax.extend import core

from .rules import Jaxpr, Rule, rule_of


def _size(v: Any) -> int:
    return getattr(v.aval, "size", 0)


def kept_as_logarithms(jaxpr: Jaxpr) -> dict[Any, Any]:
    """For the logarithm of a sum, and for the first thing that is added to it: the variable that holds that sum."""
    sums: set[Any] = set()
    logarithms: dict[Any, Any] = {}
    found = {}
    for eqn in (eqn for eqn in jaxpr.eqns if len(eqn.outvars) == 1):
        name, (out,) = eqn.primitive.name, eqn.outvars
        alike = [v for v in eqn.invars if not isinstance(v, core.Literal) and _size(v) == _size(out)]
        source = next((logarithms[v] for v in alike if v in logarithms), None)
        passes_on = rule_of(eqn) is Rule.MOVE or name == "abs"
        if name == "reduce_sum" or (passes_on and sums.intersection(alike)):
            sums.add(out)
        elif name == "log" and sums.intersection(alike):
            found[out] = logarithms[out] = alike[0]
        elif source is not None and passes_on:
            logarithms[out] = source
        elif source is not None and name == "add":
            found[out] = source
    return found
