"""Running a jaxpr with noise.

Each value is computed in up to three lanes, and XLA drops whatever the results do not need.

- `main` gives the results.
- `lead` makes the choices, which every lane then follows. For the spread it is exact, so that no noise flips a top-k.
  To find near ties it is the other way round: `lead` is noisy, and `main` exact.
- `saved` is a second backward, whose cotangents have the working dtype's noise. Wherever a reduction in the backward is
  spread out again, `main` takes it from there. That is what forming it from a saved, rounded output comes to, as flash
  attention's rowsum(dO * O) does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.extend import core

from . import facts as analysis
from .choices import choose
from .facts import Facts
from .logarithms import kept_as_logarithms
from .rounding import Rounding
from .rules import Jaxpr, Rule, callee, is_float, loop_of, opened, rule_of
from .steps import Site, exactly, is_chunked_product, noisily, platform, wide

MAIN, LEAD, SAVED = "main", "lead", "saved"
Lanes = dict[str, Array]  # A lane that is missing has the value of MAIN.


class Value(NamedTuple):
    lanes: Lanes
    facts: Facts = Facts()

    def __call__(self, lane: str) -> Array:
        return self.lanes.get(lane, self.lanes[MAIN])


def _literal(v: Any) -> Array:
    return jnp.asarray(v.val, v.aval.dtype)


class Interpreter:
    def __init__(
        self, noise: Mapping[str, Rounding | None], working: torch.dtype, saved: Rounding | None, rankings: bool = True
    ) -> None:
        """`noise` has the lanes in use; None is exact. Without `rankings`, LEAD decides thresholds only."""
        self._noise, self._working, self._saved, self._rankings = noise, working, saved, rankings

    def as_cotangent(self, lanes: Lanes) -> Lanes:
        """Start the SAVED lane. Only a cotangent's product with its output matters, so either one may err."""
        return lanes | ({SAVED: self._saved.read_back(lanes[MAIN])} if self._saved else {})

    def _lanes_of(self, facts: Sequence[Facts]) -> list[str]:
        return [lane for lane in self._noise if lane != SAVED or any(x.backward for x in facts)]

    def run(self, jaxpr: Jaxpr, inputs: Sequence[Value], in_recurrence: bool = False) -> list[Value]:
        jaxpr, constants = opened(jaxpr)
        known = dict(zip(jaxpr.constvars, (Value({MAIN: x}) for x in constants), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))
        summed = {id(eqn.invars[0]) for eqn in jaxpr.eqns if eqn.primitive.name == "reduce_sum"}
        logarithms, products = kept_as_logarithms(jaxpr), set[int]()

        def read(v: Any) -> Value:
            return Value({MAIN: _literal(v)}) if isinstance(v, core.Literal) else known[v]

        for eqn in jaxpr.eqns:
            rule = rule_of(eqn)
            if rule is Rule.KINK:  # Its derivative compares these very values, so they are replaced for good.
                known.update({v: self._untied(known[v]) for v in eqn.invars if not isinstance(v, core.Literal)})
            operands = [read(v) for v in eqn.invars]
            facts = analysis.results(eqn, [x.facts for x in operands], self._working)
            if rule is Rule.CALL:
                out = [x.lanes for x in self.run(*callee(eqn, operands), in_recurrence)]
            elif rule is Rule.COND:
                out = self._cond(eqn, operands, facts, in_recurrence)
            elif rule is Rule.LOOP:
                out = self._loop(eqn, operands, facts, in_recurrence)
            elif eqn.outvars:
                is_summed = id(eqn.outvars[0]) in summed
                ends_a_product = eqn.primitive.name == "reduce_sum" and id(eqn.invars[0]) in products
                site = Site(eqn, [x.facts for x in operands], facts[0], in_recurrence, is_summed, ends_a_product)
                if is_chunked_product(site):
                    products.add(id(eqn.outvars[0]))
                out = self._step(site, operands)
            else:
                continue  # a debug print
            known.update(zip(eqn.outvars, map(Value, out, facts), strict=True))
            for v in logarithms.keys() & eqn.outvars:
                known[logarithms[v]] = self._rebuilt(known[logarithms[v]], known[v])
        return [read(v) for v in jaxpr.outvars]

    def _untied(self, x: Value) -> Value:
        noise = self._noise.get(LEAD)
        if noise is None or not is_float(x(LEAD)) or x.facts.dtype is None:
            return x
        return x._replace(lanes=x.lanes | {LEAD: noise.untied(wide(x(LEAD)))})

    def _rebuilt(self, total: Value, logarithm: Value) -> Value:
        """A sum as its later uses see it, if only its rounded logarithm was kept."""

        def in_lane(lane: str, noise: Rounding | None) -> Array:
            kept = logarithm(lane).reshape(total(lane).shape)
            error = jnp.nan_to_num(noise.result(kept, logarithm.facts.dtype) - kept) if noise else 0.0
            return total(lane) * jnp.exp(error)

        return total._replace(lanes={lane: in_lane(lane, self._noise[lane]) for lane in logarithm.lanes})

    def _step(self, site: Site, operands: list[Value]) -> list[Lanes]:
        eqn, rule, lanes = site.eqn, rule_of(site.eqn), self._lanes_of(site.operands)
        operands = [
            x._replace(lanes=x.lanes | {MAIN: x(SAVED)}) if x.facts.reduced and analysis.spreads(eqn, v) else x
            for x, v in zip(operands, eqn.invars, strict=True)
        ]
        if rule is Rule.MOVE:  # It needs no more lanes than its operands have.
            lanes = [lane for lane in lanes if lane == MAIN or any(lane in x.lanes for x in operands)]
        follow = None
        if rule is Rule.RANKING:
            follow = choose(eqn, [self._untied(x)(LEAD) if self._rankings else x(MAIN) for x in operands])
        elif rule is Rule.THRESHOLD and not (is_float(eqn.outvars[0].aval) and site.result.backward):
            follow = choose(eqn, [x(LEAD) for x in operands])

        def in_lane(lane: str) -> list[Array]:
            arrays, noise = [x(lane) for x in operands], self._noise[lane]
            if follow:
                return follow(arrays)
            return noisily(site, noise, arrays) if noise else exactly(eqn, *arrays)

        return [dict(zip(lanes, each, strict=True)) for each in zip(*map(in_lane, lanes), strict=True)]

    def _filled(self, values: Sequence[Value], facts: Sequence[Facts]) -> list[Lanes]:
        """With every lane that their facts call for, in fp64, as both sides of a branch or of a loop's turn must be."""
        pairs = zip(values, facts, strict=True)
        return [{lane: wide(x(lane)) for lane in self._lanes_of([known])} for x, known in pairs]

    def _cond(self, eqn: Any, operands: list[Value], facts: list[Facts], in_recurrence: bool) -> list[Lanes]:
        def branch(jaxpr: Jaxpr) -> Callable[[], list[Lanes]]:
            return lambda: self._filled(self.run(jaxpr, operands[1:], in_recurrence), facts)

        branches = [branch(jaxpr) for jaxpr in eqn.params["branches"]]
        if platforms := eqn.params.get("branches_platforms"):  # The other platforms' branches may not compile here.
            here = platform()
            return next(run for run, names in zip(branches, platforms, strict=True) if names is None or here in names)()
        return lax.switch(operands[0](LEAD), branches)

    def _loop(self, eqn: Any, operands: list[Value], facts: list[Facts], in_recurrence: bool) -> list[Lanes]:
        loop = loop_of(eqn)
        constants, start, scanned = loop.split(operands)
        in_recurrence |= any(x.dtype is not None for x in facts[: loop.carries])
        if in_recurrence and SAVED in self._noise:  # Its products are rounded anyway, and a second backward is dear.
            noise = {lane: each for lane, each in self._noise.items() if lane != SAVED}
            out = Interpreter(noise, self._working, None, self._rankings)._loop(eqn, operands, facts, True)
            return [self.as_cotangent(lanes) if x.backward else lanes for lanes, x in zip(out, facts, strict=True)]

        def turn(carries: list[Lanes], slices: list[Lanes]) -> tuple[list[Lanes], list[Lanes]]:
            inputs = [*constants, *map(Value, carries, facts), *map(Value, slices, (x.facts for x in scanned))]
            out = self._filled(self.run(loop.body, inputs, in_recurrence), facts)
            return out[: loop.carries], out[loop.carries :]

        def goes_on(carries: list[Lanes]) -> Array:
            inputs = [*operands[: loop.test_only], *map(Value, carries, facts)]
            return self.run(eqn.params["cond_jaxpr"], inputs)[0](LEAD).any()

        first, p = self._filled(start, facts[: loop.carries]), eqn.params
        if eqn.primitive.name == "while":
            return lax.while_loop(goes_on, lambda carries: turn(carries, [])[0], first)
        last, stacked = lax.scan(turn, first, [x.lanes for x in scanned], p["length"], p["reverse"])
        return last + stacked
