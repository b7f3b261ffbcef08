"""Running a graph with noise.

Each value is computed in up to three lanes, and XLA drops whatever the results do not need.

- `main` gives the results.
- `lead` makes the choices, which every lane then follows. For the spread it is exact, so that no noise flips a top-k.
  To find near ties it is the other way round: `lead` is noisy, and `main` exact.
- `saved` is a second backward, whose cotangents have the working dtype's noise. Wherever a reduction in the backward is
  spread out again, `main` takes it from there. That is what forming it from a saved, rounded output comes to, as flash
  attention's rowsum(dO * O) does.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax

from .choices import choose, follow, reads_bits
from .facts import Facts, facts_of_results, spreads
from .graph import Constant, Equation, Graph, Loop, Variable
from .logarithms import SumAndLogarithm
from .rounding import Rounding
from .rules import Rule, is_float
from .steps import Site, exactly, is_chunked_product, noisily, platform, wide

MAIN, LEAD, SAVED = "main", "lead", "saved"
Lanes = dict[str, Array]  # A lane that is missing has the value of MAIN.


class Value(NamedTuple):
    lanes: Lanes
    facts: Facts = Facts()

    def __call__(self, lane: str) -> Array:
        return self.lanes.get(lane, self.lanes[MAIN])


@dataclasses.dataclass(frozen=True)
class Interpreter:
    noise: Mapping[str, Rounding | None]  # for each lane in use; None is exact
    working: torch.dtype
    saved: Rounding | None  # the noise that starts the SAVED lane
    logarithms: Mapping[Variable, Sequence[SumAndLogarithm]]  # as `sums_kept_as_logarithms` gives them
    rankings: bool = True  # whether LEAD decides rankings too, or only thresholds
    # For a ranking whose choice is given: the positions of its scores, first place first
    orders: Mapping[Equation, Array] = dataclasses.field(default_factory=dict)
    has_backward: bool = True  # Without one, a tie at a kink changes nothing, and exact values stay exact.
    follows_bits: bool = False  # Reading a float's bits is a choice too, as in a quantiser that rounds by them.

    def as_cotangent(self, lanes: Lanes) -> Lanes:
        """Start the SAVED lane. Only a cotangent's product with its output matters, so either one may err."""
        return lanes | ({SAVED: self.saved.read_back(lanes[MAIN])} if self.saved else {})

    def _lanes_of(self, facts: Sequence[Facts]) -> list[str]:
        return [lane for lane in self.noise if lane != SAVED or any(x.backward for x in facts)]

    def run(self, graph: Graph, inputs: Sequence[Value], in_recurrence: bool = False) -> list[Value]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        summed = {eqn.inputs[0] for eqn in graph.equations if eqn.name == "reduce_sum"}
        chunked_products: set[Variable] = set()

        def read(variable: Variable) -> Value:
            return Value({MAIN: variable.array()}) if isinstance(variable, Constant) else values[variable]

        for eqn in graph.equations:
            # A kink's derivative compares these very values, so they are replaced for good.
            if eqn.rule is Rule.KINK and self.has_backward:
                values.update({x: self._untied(values[x]) for x in eqn.inputs if x in values})
            operands = [read(variable) for variable in eqn.inputs]
            of_operands = [x.facts for x in operands]
            facts = facts_of_results(eqn, of_operands, self.working)
            if eqn.branches:
                results = self._cond(eqn, operands, facts, in_recurrence)
            elif eqn.loop:
                results = self._loop(eqn, eqn.loop, operands, facts, in_recurrence)
            else:
                ends_a_product = eqn.name == "reduce_sum" and eqn.inputs[0] in chunked_products
                site = Site(eqn, of_operands, facts[0], in_recurrence, eqn.outputs[0] in summed, ends_a_product)
                if is_chunked_product(site):
                    chunked_products.add(eqn.outputs[0])
                results = self._step(site, operands)
            values.update(zip(eqn.outputs, map(Value, results, facts), strict=True))
            for total, logarithm in self.logarithms.get(eqn.outputs[0], ()):
                values[total] = self._rebuilt(values[total], values[logarithm])
        return [read(variable) for variable in graph.outputs]

    def _untied(self, x: Value) -> Value:
        noise = self.noise.get(LEAD)
        if noise is None or not is_float(x(LEAD)) or x.facts.dtype is None:
            return x
        return x._replace(lanes=x.lanes | {LEAD: noise.untied(wide(x(LEAD)))})

    def _rebuilt(self, total: Value, logarithm: Value) -> Value:
        """A sum as its later uses see it, if only its rounded logarithm was kept."""

        def in_lane(lane: str, noise: Rounding | None) -> Array:
            kept = logarithm(lane).reshape(total(lane).shape)
            error = jnp.nan_to_num(noise.result(kept, logarithm.facts.dtype) - kept) if noise else 0.0
            return total(lane) * jnp.exp(error)

        return total._replace(lanes={lane: in_lane(lane, self.noise[lane]) for lane in logarithm.lanes})

    def _step(self, site: Site, operands: list[Value]) -> list[Lanes]:
        eqn, lanes = site.eqn, self._lanes_of(site.operands)
        operands = [
            x._replace(lanes=x.lanes | {MAIN: x(SAVED)}) if x.facts.reduced and spreads(eqn, variable) else x
            for x, variable in zip(operands, eqn.inputs, strict=True)
        ]
        if eqn.rule is Rule.MOVE:  # It needs no more lanes than its operands have.
            lanes = [lane for lane in lanes if lane == MAIN or any(lane in x.lanes for x in operands)]
        chosen = None
        if eqn in self.orders:
            chosen = follow(eqn, self.orders[eqn])
        elif eqn.rule is Rule.RANKING:
            chosen = choose(eqn, [self._untied(x)(LEAD) if self.rankings else x(MAIN) for x in operands])
        elif eqn.rule is Rule.THRESHOLD and not (is_float(eqn.outputs[0].aval) and site.result.backward):
            chosen = choose(eqn, [x(LEAD) for x in operands])
        elif self.follows_bits and reads_bits(eqn):
            chosen = choose(eqn, [operands[0](LEAD)])

        def in_lane(lane: str) -> list[Array]:
            arrays, noise = [x(lane) for x in operands], self.noise[lane]
            if chosen:
                return chosen(arrays)
            return noisily(site, noise, arrays) if noise else exactly(eqn, *arrays)

        return [dict(zip(lanes, each, strict=True)) for each in zip(*map(in_lane, lanes), strict=True)]

    def _filled(self, values: Sequence[Value], facts: Sequence[Facts]) -> list[Lanes]:
        """Give the values every lane that their facts call for, in fp64. Branches, and a loop's turns, must agree."""
        pairs = zip(values, facts, strict=True)
        return [{lane: wide(x(lane)) for lane in self._lanes_of([known])} for x, known in pairs]

    def _cond(self, eqn: Equation, operands: list[Value], facts: list[Facts], in_recurrence: bool) -> list[Lanes]:
        def branch(graph: Graph) -> Callable[[], list[Lanes]]:
            return lambda: self._filled(self.run(graph, operands[1:], in_recurrence), facts)

        branches = [branch(graph) for graph in eqn.branches]
        if platforms := eqn.params.get("branches_platforms"):  # The other platforms' branches may not compile here.
            here = platform()
            return next(run for run, names in zip(branches, platforms, strict=True) if names is None or here in names)()
        return lax.switch(operands[0](LEAD), branches)

    def _loop(
        self, eqn: Equation, loop: Loop, operands: list[Value], facts: list[Facts], in_recurrence: bool
    ) -> list[Lanes]:
        constants, start, scanned = loop.split(operands)
        in_recurrence |= any(x.dtype is not None for x in facts[: loop.carries])
        if in_recurrence and SAVED in self.noise:  # Its products are rounded anyway, and a second backward is dear.
            noise = {lane: each for lane, each in self.noise.items() if lane != SAVED}
            results = dataclasses.replace(self, noise=noise, saved=None)._loop(eqn, loop, operands, facts, True)
            return [self.as_cotangent(lanes) if x.backward else lanes for lanes, x in zip(results, facts, strict=True)]

        def turn(carries: list[Lanes], slices: list[Lanes]) -> tuple[list[Lanes], list[Lanes]]:
            inputs = [*constants, *map(Value, carries, facts), *map(Value, slices, (x.facts for x in scanned))]
            results = self._filled(self.run(loop.body, inputs, in_recurrence), facts)
            return results[: loop.carries], results[loop.carries :]

        first = self._filled(start, facts[: loop.carries])
        if (test := loop.test) is None:
            last, stacked = lax.scan(
                turn, first, [x.lanes for x in scanned], eqn.params["length"], eqn.params["reverse"]
            )
            return last + stacked

        def goes_on(carries: list[Lanes]) -> Array:
            inputs = [*operands[: loop.test_constants], *map(Value, carries, facts)]
            return self.run(test, inputs)[0](LEAD).any()

        return lax.while_loop(goes_on, lambda carries: turn(carries, [])[0], first)
