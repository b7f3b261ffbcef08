"""Results that are the ids of a top-k, an argmax or a sort, and where in the graph each is decided."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .graph import Equation, Graph, Variable
from .rules import Rule, is_float
from .steps import bind

# These rearrange one array, or leave some of it out.
_REARRANGEMENTS = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "reshape",
    "rev",
    "slice",
    "squeeze",
    "transpose",
)


class Ranking(NamedTuple):
    """The primitive that ranks, and the steps from its ids to a result."""

    eqn: Equation
    ids: Variable  # the one of its outputs that becomes the result
    steps: list[Equation]

    @property
    def scores(self) -> Variable:
        return self.eqn.inputs[0]

    @property
    def axis(self) -> int:
        """The axis of the scores along which it ranks."""
        params = self.eqn.params
        axis = params["axes"][0] if "axes" in params else params.get("dimension", params.get("axis", -1))
        return axis % len(self.scores.aval.shape)

    @property
    def place_count(self) -> int:
        """How many ids it gives for each set of scores."""
        return 1 if "axes" in self.eqn.params else self.ids.aval.shape[self.axis]

    @property
    def largest_first(self) -> bool:
        return self.eqn.name in ("top_k", "argmax")

    @property
    def names(self) -> Variable | None:
        """For a sort: the id of each score, which is sorted along with it. Otherwise a score's id is its position."""
        if self.eqn.name != "sort":
            return None
        return self.eqn.inputs[list(self.eqn.outputs).index(self.ids)]

    def places(self) -> Array:
        """Return the flat index that each element of the result has among the primitive's ids."""
        shape = self.ids.aval.shape
        places = jnp.arange(np.prod(shape, dtype=int)).reshape(shape)
        for step in self.steps:
            if step.name != "convert_element_type":
                (places,) = bind(step, places)
        return places


def ranking_of(graph: Graph, result: Variable) -> Ranking | None:
    """The ranking whose ids this result is, if it is that and nothing more."""
    makers = {output: eqn for eqn in graph.equations for output in eqn.outputs}
    variable, steps = result, list[Equation]()
    while (eqn := makers.get(variable)) and not is_float(variable.aval):
        if eqn.rule is Rule.RANKING and eqn.name in ("top_k", "argmax", "argmin", "sort"):
            return Ranking(eqn, variable, steps[::-1]) if is_float(eqn.inputs[0].aval) else None
        if eqn.name not in _REARRANGEMENTS or variable.aval.size > eqn.inputs[0].aval.size:
            return None
        steps.append(eqn)
        variable = eqn.inputs[0]
    return None
