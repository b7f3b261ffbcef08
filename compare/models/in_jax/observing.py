"""Running a JAX model one equation at a time, and keeping what each module got and gave."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from ...budget.bridge import to_jax, to_torch
from ..calls import Crossing, ModuleCall, Seen
from ..cotangents import Cotangents
from .equations import Variable, constants_of, inputs_of, reached_by_gradients, run_equation, value_of, variables_of
from .tracing import Trace

_HOST = torch.device("cpu")
Slot = tuple[int, int]  # a boundary's equation, and an operand of it after the first


def _as_calls(trace: Trace) -> tuple[list[ModuleCall], dict[int, Crossing]]:
    """Return the innermost call around each equation, and the crossing of each that is a boundary."""
    stack: list[ModuleCall] = []
    around, crossings = [], {}
    for time, eqn in enumerate(trace.jaxpr.eqns):
        if boundary := trace.boundary(eqn):
            crossings[time] = Crossing(time, plain=boundary.plain)
        if boundary and boundary.is_entry:
            call = ModuleCall(boundary.name, boundary.kind, crossings[time])
            if stack:
                stack[-1].children.append(call)
            stack.append(call)
        around.append(stack[-1])
        if boundary and not boundary.is_entry:
            stack.pop().made = crossings[time]
    return around, crossings


def observe(
    trace: Trace,
    weights: Mapping[str, Array],
    arrays: Mapping[str, Array],
    trained: Collection[str],
    cotangents: Cotangents | None,
) -> ModuleCall:
    """`trained` has the names of the weights and the paths of the arrays whose gradients are asked for."""
    equations, (around, crossings) = trace.jaxpr.eqns, _as_calls(trace)
    given = dict(zip(inputs_of(trace), (*sorted(weights.items()), *sorted(arrays.items())), strict=True))
    starts = [x for x, (name, _) in given.items() if name in trained and cotangents]
    reached, names = reached_by_gradients(equations, starts), {x: given[x][0] for x in starts if given[x][0] in weights}
    slots = {(time, i): x for time in crossings for i, x in enumerate(equations[time].outvars[1:])}
    # A gradient is read off a zero that is added at its place. Each call has weights of its own.
    zeros = {slot: jnp.zeros(x.aval.shape, x.aval.dtype) for slot, x in slots.items() if x in reached}
    own = {
        (call.given.time, names[x]): weights[names[x]]
        for call, eqn in zip(around, equations, strict=True)
        for x in variables_of(eqn)
        if x in names
    }

    def run(zeros: dict[Slot, Array], own: dict[tuple[int, str], Array]) -> tuple[dict[Slot, Array], dict[Slot, Array]]:
        values: dict[Variable, Any] = constants_of(trace) | {x: value for x, (_, value) in given.items()}
        for time, (call, eqn) in enumerate(zip(around, equations, strict=True)):
            values |= {x: own[call.given.time, names[x]] for x in variables_of(eqn) if x in names}
            operands = [value_of(values, x) for x in eqn.invars]
            if time in crossings:
                results = [x + zeros[time, i] if (time, i) in zeros else x for i, x in enumerate(operands, -1)]
            else:
                results = list(run_equation(eqn, operands))
            values.update(zip(eqn.outvars, results, strict=True))
        seen = {slot: values[x] for slot, x in slots.items()}
        return {slot: seen[slot] for slot in zeros if slot[0] == around[0].made.time}, seen

    results, pull_back, values = jax.vjp(run, zeros, own, has_aux=True)
    paths, seen = {slot: trace.boundary(equations[slot[0]]).paths[slot[1]] for slot in slots}, {}  # type: ignore[union-attr]
    for slot, x in values.items():
        seen[slot] = crossings[slot[0]].tensors[paths[slot]] = Seen(
            to_torch(jnp.asarray(x), _HOST), False, slot in zeros
        )
    if cotangents:
        drawn = cotangents.for_results({paths[slot]: to_torch(x) for slot, x in results.items()})
        of_zeros, of_own = pull_back(
            {
                slot: to_jax(drawn[paths[slot]], widen=False) if paths[slot] in drawn else 0 * x
                for slot, x in results.items()
            }
        )
        for slot, x in of_zeros.items():
            seen[slot].gradient = seen[slot].cotangent = to_torch(x, _HOST) if x.any() else None
        calls = {call.given.time: call for call in around}
        for (time, name), x in of_own.items():
            calls[time].weight_gradients[name] = to_torch(x, _HOST)
    return around[0]
