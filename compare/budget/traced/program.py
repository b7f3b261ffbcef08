"""A reference with its backward as one graph, and the compiled runs of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array

from ..disk_cache import untuned_jit
from ..noise import ALL_BITS, Bits
from ..reference import Arrays
from .choices import reads_bits
from .constants import NarrowConstants
from .copies import CopyFinder, reached_by_copies
from .facts import Facts, as_torch, is_fp8
from .graph import Variable, read_graph, trace
from .interpreter import LEAD, MAIN, SAVED, Interpreter, Value
from .logarithms import sums_kept_as_logarithms
from .rankings import ranking_of
from .rounding import Level, Rounding
from .rules import Rule, is_float
from .self_test import require_assumptions
from .steps import wide

_EXACT = Level(torch.float32)


class Dtypes(NamedTuple):
    """The dtypes that the kernel has, where the reference has fp64. They are pairs, so that this can be hashed."""

    inputs: tuple[tuple[str, torch.dtype], ...]
    results: tuple[tuple[str, torch.dtype], ...]  # A cotangent has its output's.


class Scores(NamedTuple):
    """What a ranking ranks."""

    exact: Array
    noisy: Array  # with the noise by which near ties are sought
    ids: Array | None  # The id of each score, unless that is its position.
    places: Array  # as `Ranking.places`


class Program:
    """Each run takes the inputs and the cotangents by name, and perhaps a third argument, as `function` does.

    With `orders`, a run ranks as a kernel has done. It maps a result's label to the order for that result's ranking.

    Attributes:
        rankings: Where each result that is the ids of a ranking is decided, by label.
        may_be_copies: The labels of the results that may hold elements of the inputs as they are.
    """

    def __init__(self, function: Callable[..., Arrays], dtypes: Dtypes, *examples: Any) -> None:
        require_assumptions()
        jaxpr, self.shapes = trace(function, *examples)
        self._graph = graph = read_graph(jaxpr)
        self._outputs = dict(zip(sorted(self.shapes), graph.outputs, strict=True))
        cotangents = examples[1]
        self._has_backward = bool(cotangents)
        forward = [variable for label, variable in self._outputs.items() if label in cotangents or not cotangents]
        self._logarithms = sums_kept_as_logarithms(graph, forward)
        self._inputs, self._results = dict(dtypes.inputs), dict(dtypes.results)
        equations = [eqn for each in graph.with_nested() for eqn in each.equations]
        rules = [(eqn.rule, eqn.name) for eqn in equations]
        self.unmodelled = sorted({name for rule, name in rules if rule is Rule.UNKNOWN})
        gives_bytes = any(x.dtype in (jnp.int8, jnp.uint8) for x in self.shapes.values())
        self._rounds_by_bits = gives_bytes and any(map(reads_bits, equations))
        self.has_choices = self._rounds_by_bits or any(rule in (Rule.RANKING, Rule.THRESHOLD) for rule, _ in rules)
        self.has_products = any(rule in (Rule.MATMUL, Rule.SOLVE, Rule.LOOP) for rule, _ in rules)
        self.has_matmuls = any(rule is Rule.MATMUL for rule, _ in rules)
        casts = [eqn for eqn in equations if eqn.name == "convert_element_type"]
        self.has_fp8 = any(map(is_fp8, [*self._inputs.values(), *(as_torch(x.outputs[0].aval.dtype) for x in casts)]))
        self.rankings = {label: found for label, x in self._outputs.items() if (found := ranking_of(graph, x))}
        reached = reached_by_copies(graph, graph.inputs)
        self.may_be_copies = [label for label, variable in self._outputs.items() if variable in reached]

        self.exact = untuned_jit(self._exact)
        self.noisy = untuned_jit(self._noisy, static_argnums=0)
        self.tied = untuned_jit(self._tied, static_argnums=(0, 1))
        self.with_saved_outputs = untuned_jit(self._with_saved_outputs, static_argnums=0)
        self.with_narrow_constants = untuned_jit(self._with_narrow_constants, static_argnums=0)
        self.copies = untuned_jit(self._copies)
        self.scores = untuned_jit(self._scores, static_argnums=0)
        self.noisy_from = untuned_jit(functools.partial(self._each, self._noisy), static_argnums=0)
        self.tied_from = untuned_jit(
            functools.partial(self._each, lambda level, *args, lead: self._tied(level, True, *args, lead=lead)),
            static_argnums=0,
        )

    @staticmethod
    def _each(run: Callable[..., Arrays], level: Level, *batches: Any) -> Arrays:
        """Make a batch of runs. It has seeds, inputs, the inputs that make the choices, and third arguments."""
        return jax.vmap(lambda seed, arrays, lead, rest: run(level, seed, arrays, {}, rest, lead=lead))(*batches)

    def _exact(self, *args: Any, orders: Arrays | None = None) -> Arrays:
        return self._run(_EXACT, self._interpreter(_EXACT, {MAIN: None}, orders), args)

    def _noisy(
        self,
        level: Level,
        seed: Array,
        *args: Any,
        lead: Arrays | None = None,
        orders: Arrays | None = None,
        hashed_bits: Bits = ALL_BITS,
    ) -> Arrays:
        """Run with noise, and with the choices that the truth makes. `hashed_bits` is as in `Noise`."""
        main, saved = (Rounding(level, each, hashed_bits=hashed_bits) for each in (seed, ~seed))
        lanes = {MAIN: main, SAVED: saved} | ({LEAD: None} if self.has_choices else {})
        return self._run(level, self._interpreter(level, lanes, orders, saved=saved), args, lead)

    def _tied(
        self,
        level: Level,
        rankings: bool,
        seed: Array,
        *args: Any,
        lead: Arrays | None = None,
        orders: Arrays | None = None,
    ) -> Arrays:
        """Run without noise, but with the choices that noise would make."""
        lanes = {MAIN: None, LEAD: Rounding(level, seed, seeks_ties=True)}
        kind = functools.partial(Interpreter, follows_bits=self._rounds_by_bits and lead is None)
        return self._run(level, self._interpreter(level, lanes, orders, rankings=rankings, kind=kind), args, lead)

    def _with_saved_outputs(self, level: Level, seed: Array, *args: Any) -> Arrays:
        """Add only the noise of a backward that reads saved outputs. A marked function brings the rest itself."""
        return self._run(level, self._interpreter(level, {MAIN: None, SAVED: None}, saved=Rounding(level, seed)), args)

    def _with_narrow_constants(self, level: Level, scalars: Array, tables: Array, *args: Any) -> Arrays:
        """Run without noise, but with the scalar constants or the tables of constants in the working dtype."""
        kind = functools.partial(NarrowConstants, scalars=scalars, tables=tables)
        return self._run(level, self._interpreter(level, {MAIN: None}, kind=kind), args)

    def _copies(self, *args: Any, orders: Arrays | None = None) -> Arrays:
        """Return a mask of the copied elements, for each result that may have some."""
        results = self._run(_EXACT, self._interpreter(_EXACT, {MAIN: None, LEAD: None}, orders, kind=CopyFinder), args)
        return {label: ~jnp.isnan(results[label]) for label in self.may_be_copies}

    def _scores(self, level: Level, seed: Array, *args: Any) -> dict[str, Scores]:
        """What each of `rankings` ranks."""
        interpreter = self._interpreter(level, {MAIN: Rounding(level, seed, seeks_ties=True), LEAD: None})
        wanted = [x for ranking in self.rankings.values() for x in (ranking.scores, ranking.names) if x is not None]
        values = dict(zip(wanted, self._values(level, interpreter, args, wanted), strict=True))
        return {
            label: Scores(
                wide(values[ranking.scores](LEAD)),
                wide(values[ranking.scores](MAIN)),
                None if ranking.names is None else values[ranking.names](LEAD),
                ranking.places(),
            )
            for label, ranking in self.rankings.items()
        }

    def _interpreter(
        self,
        level: Level,
        noise: Mapping[str, Rounding | None],
        orders: Arrays | None = None,
        *,
        saved: Rounding | None = None,
        rankings: bool = True,
        kind: Callable[..., Interpreter] = Interpreter,
    ) -> Interpreter:
        by_equation = {
            self.rankings[label].eqn: order for label, order in (orders or {}).items() if label in self.rankings
        }
        return kind(noise, level.working, saved, self._logarithms, rankings, by_equation, self._has_backward)

    def _values(
        self,
        level: Level,
        interpreter: Interpreter,
        args: tuple[Any, ...],
        wanted: Sequence[Variable],
        lead: Arrays | None = None,
    ) -> list[Value]:
        """Run the graph, and return these of its variables."""

        def facts(dtype: torch.dtype, backward: bool) -> Facts:
            if not dtype.is_floating_point:
                return Facts()
            held = level.working if dtype.itemsize == 1 else dtype  # Nobody does arithmetic in fp8.
            return Facts(held, held, backward, fp8=is_fp8(dtype))

        def value(x: Array, dtype: torch.dtype, backward: bool = False) -> Value:
            lanes = {MAIN: x}
            if level.everything and is_float(x):
                lanes = {lane: each.stored(wide(x), level.working) if each else x for lane, each in noise.items()}
            return Value(interpreter.as_cotangent(lanes) if backward else lanes, facts(dtype, backward))

        noise, (arrays, cotangents, *rest) = interpreter.noise, args
        inputs = [value(arrays[name], self._inputs[name]) for name in sorted(arrays)]
        if lead and LEAD in noise:
            inputs = [x._replace(lanes=x.lanes | {LEAD: lead[n]}) for x, n in zip(inputs, sorted(arrays), strict=True)]
        inputs += [value(cotangents[name], self._results[name], True) for name in sorted(cotangents)]
        inputs += [Value({MAIN: x}) for x in jax.tree.leaves(rest)]
        return interpreter.run(self._graph._replace(outputs=wanted), inputs)

    def _run(self, level: Level, interpreter: Interpreter, args: tuple[Any, ...], lead: Arrays | None = None) -> Arrays:
        values = self._values(level, interpreter, args, self._graph.outputs, lead)
        noise = interpreter.noise[MAIN]
        return {label: self._final(label, x, noise) for label, x in zip(self._outputs, values, strict=True)}

    def _final(self, label: str, x: Value, noise: Rounding | None) -> Array:
        """Eager code's noise includes the rounding of its results to 16 bits, also of those that it held in more."""
        y, dtype = wide(x(MAIN)), self._results[label]
        if noise and noise.level.rounds_results and is_float(y) and dtype.is_floating_point and dtype.itemsize == 2:
            return y if noise.level.held_in(x.facts.dtype) is dtype else noise.stored(y, dtype)
        return y
