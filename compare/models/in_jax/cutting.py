"""Cutting a JAX reference's equations into parts. What the model does not share is computed where it is needed."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core

from ...budget.traced.graph import trace as trace_function
from ...budget.traced.steps import wide
from ..calls import Crossing, ModuleCall
from ..masks import is_mask
from ..parts import Function, Part, Port
from ..sharing import Form, Sharing, carries_more, paired
from .equations import (
    Variable,
    constants_of,
    is_float,
    reached_by_gradients,
    run_equation,
    run_in_fp64,
    value_of,
    variables_of,
)
from .tracing import BOUNDARY, Trace


class Shared(NamedTuple):
    """A boundary that the model has too."""

    eqn: Any
    call: ModuleCall
    crossing: Crossing
    pairs: dict[int, str]  # The model's path for some of the equation's operands.


def shared_boundaries(trace: Trace, sharing: Sharing) -> Iterator[Shared]:
    entered: list[ModuleCall | None] = []
    for eqn in trace.jaxpr.eqns:
        if (boundary := trace.boundary(eqn)) is None:
            continue
        if boundary.is_entry:
            entered.append(sharing.enter(boundary.name))
        if (call := entered[-1] if boundary.is_entry else entered.pop()) is None:
            continue
        if not boundary.is_entry:
            sharing.leave()
        crossing = call.given if boundary.is_entry else call.made
        forms = {path: Form(x.aval.shape, is_float(x)) for path, x in zip(boundary.paths, eqn.outvars[1:], strict=True)}
        pairs = paired(crossing, forms, boundary.plain)
        if carries_more(crossing, pairs.values(), boundary.plain):
            sharing.refuse(call)
        values = {path: crossing.tensors[ours].value for path, ours in pairs.items()}
        additive_masks = {path for path, x in values.items() if x.is_floating_point() and is_mask(x) and x.any()}
        kept = {boundary.paths.index(path) + 1: ours for path, ours in pairs.items() if path not in additive_masks}
        yield Shared(eqn, call, crossing, kept)


def _as_function(
    equations: Sequence[Any], constants: Mapping[Variable, Any], inputs: Sequence[Variable], results: Sequence[Variable]
) -> Function:
    def function(given: Mapping[str, Array]) -> dict[str, Array]:
        values = dict(constants) | {x: given[str(number)].astype(x.aval.dtype) for number, x in enumerate(inputs)}
        for eqn in equations:
            if eqn.primitive is BOUNDARY:
                pairs = zip(eqn.invars, eqn.outvars, strict=True)
                values |= {
                    y: value_of(values, x)
                    for x, y in pairs
                    if y not in values and (isinstance(x, core.Literal) or x in values)
                }
            else:
                values.update(
                    zip(eqn.outvars, run_equation(eqn, [value_of(values, x) for x in eqn.invars]), strict=True)
                )
        return {str(number): wide(value_of(values, x)) for number, x in enumerate(results)}

    return function


@functools.lru_cache(64)
def _without_casts(function: Function) -> Function:
    def exact(given: Mapping[str, Array]) -> dict[str, Array]:
        jaxpr, shapes = trace_function(function, given)
        return dict(zip(sorted(shapes), run_in_fp64(jaxpr, jax.tree.leaves(given)), strict=True))

    return exact


class Cutter:
    """It makes the parts of one trace.

    Args:
        outside: For each of the trace's inputs, a function from a part's call to that input's port.
        functions: The function of each part so far, by its digest.
    """

    def __init__(
        self,
        trace: Trace,
        sharing: Sharing,
        outside: Mapping[Variable, Callable[[ModuleCall], Port]],
        functions: dict[str, Function],
    ) -> None:
        self._trace, self._sharing, self._outside, self._functions = trace, sharing, outside, functions
        self._constants = constants_of(trace)
        self._makers = {x: (time, eqn) for time, eqn in enumerate(trace.jaxpr.eqns) for x in eqn.outvars}
        self.shared = list(shared_boundaries(trace, sharing))
        self._cuts = {each.eqn.outvars[i]: (each, i) for each in self.shared for i in each.pairs}
        self._calls = {id(each.eqn): each.call for each in self.shared}
        self._from_weights = reached_by_gradients(trace.jaxpr.eqns, [x for x in outside if is_float(x)])

    @staticmethod
    def _port(part: ModuleCall, at: Shared, operand: int) -> Port:
        seen = at.crossing.tensors[at.pairs[operand]]
        value = seen.value.reshape(at.eqn.outvars[operand].aval.shape)
        return Port.at(part, at.call, at.crossing, at.pairs[operand], value, seen)

    def _behind(self, results: Sequence[Variable]) -> tuple[list[Any], list[Variable]]:
        """Return the equations that the results need, and the variables at which those start."""
        equations, inputs, met, pending = {}, [], set(), list(results)
        while pending:
            if isinstance(x := pending.pop(), core.Literal) or x in met or x in self._constants:
                continue
            met.add(x)
            if x in self._cuts or x in self._outside:
                inputs.append(x)
                continue
            time, eqn = self._makers[x]
            equations[time] = eqn
            pending += [eqn.invars[eqn.outvars.index(x)]] if eqn.primitive is BOUNDARY else eqn.invars
            if id(eqn) in self._calls and x in self._from_weights:  # It would take another part's code along.
                self._sharing.refuse(self._calls[id(eqn)])
        return [equations[time] for time in sorted(equations)], inputs

    def _shared_function(self, call: ModuleCall, function: Function, inputs: Sequence[Variable]) -> Function:
        examples = {str(n): jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for n, x in enumerate(inputs)}
        jaxpr = jax.make_jaxpr(function)(examples)
        constants = [
            hashlib.sha256(np.asarray(x).tobytes()).hexdigest()
            for x in jaxpr.consts
            if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        ]
        return self._functions.setdefault(f"{call.kind} {jaxpr} {constants}", function)

    def _tables(self, equations: Sequence[Any]) -> frozenset[str]:
        operands = [x for eqn in equations for x in eqn.invars if isinstance(x, core.Literal) or x in self._constants]
        narrow = [
            np.asarray(value_of(self._constants, x), float)
            for x in operands
            if is_float(x) and x.aval.dtype.itemsize == 2
        ]
        return frozenset(repr(float(x.sum())) for x in narrow if (np.isfinite(x) & (x != np.round(x))).any())

    def part(self, call: ModuleCall) -> Part:
        made = [
            (each, operand)
            for each in self.shared
            for operand in each.pairs
            if each.crossing is call.made
            or (each.crossing is each.call.given and self._sharing.parents[each.call] is call)
        ]
        results = [each.eqn.invars[operand] for each, operand in made]
        equations, inputs = self._behind(results)
        part = Part(self._sharing.members(call), tables=self._tables(equations))
        for x in inputs:
            port = self._outside[x](call) if x in self._outside else self._port(call, *self._cuts[x])
            port.is_trained |= bool(port.seen and port.seen.requires_grad)
            part.inputs.append(port)
        reached = reached_by_gradients(
            equations, [x for x, port in zip(inputs, part.inputs, strict=True) if port.is_trained]
        )
        for x, (each, operand) in zip(results, made, strict=True):
            port = self._port(call, each, operand)
            if not isinstance(x, core.Literal):
                port.is_trained = x in reached
                port.is_a_set = x in self._makers and self._makers[x][1].primitive.name == "top_k" and not is_float(x)
            part.results.append(port)
        used = {x for eqn in equations for x in variables_of(eqn)} | {
            x for x in results if not isinstance(x, core.Literal)
        }
        constants = {x: value for x, value in self._constants.items() if x in used}
        part.function = function = self._shared_function(
            call, _as_function(equations, constants, inputs, results), inputs
        )
        part.without_casts = functools.partial(_without_casts, function)
        part.uses = [port.seen for port in part.inputs if port.seen]
        part.is_random = any(eqn.primitive.name == "random_bits" for eqn in equations)
        part.has_convolutions = any(eqn.primitive.name == "conv_general_dilated" for eqn in equations)
        return part
