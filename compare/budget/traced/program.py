"""A reference with its backward as one jaxpr, and the compiled runs of it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import torch
from jax import Array

from ..reference import Arrays
from .facts import Facts
from .graph import read_graph, trace
from .interpreter import LEAD, MAIN, SAVED, Interpreter, Value
from .logarithms import sums_kept_as_logarithms
from .rounding import Level, Rounding
from .rules import Rule, is_float
from .self_test import require_assumptions
from .steps import wide


class Dtypes(NamedTuple):
    """The dtypes that the kernel has, where the reference has fp64. They are pairs, so that this can be hashed."""

    inputs: tuple[tuple[str, torch.dtype], ...]
    results: tuple[tuple[str, torch.dtype], ...]  # A cotangent has its output's.


class Program:
    def __init__(self, function: Callable[..., Arrays], dtypes: Dtypes, *examples: Any) -> None:
        """`function` takes the inputs and the cotangents by name, and perhaps a third argument, as do all the runs."""
        require_assumptions()
        jaxpr, self.shapes = trace(function, *examples)
        self._graph = read_graph(jaxpr)
        cotangents, outputs = examples[1], zip(sorted(self.shapes), self._graph.outputs, strict=True)
        forward = [variable for name, variable in outputs if name in cotangents or not cotangents]
        self._logarithms = sums_kept_as_logarithms(self._graph, forward)
        self._inputs, self._results = dict(dtypes.inputs), dict(dtypes.results)
        rules = [(eqn.rule, eqn.name) for graph in self._graph.with_nested() for eqn in graph.equations]
        self.unmodelled = sorted({name for rule, name in rules if rule is Rule.UNKNOWN})
        self.has_rankings = any(rule is Rule.RANKING for rule, _ in rules)
        self.has_choices = self.has_rankings or any(rule is Rule.THRESHOLD for rule, _ in rules)
        self.has_products = any(rule in (Rule.MATMUL, Rule.SOLVE, Rule.LOOP) for rule, _ in rules)
        self.exact = jax.jit(lambda *args: self._run(Level(torch.float32), {MAIN: None}, args))
        self.noisy = jax.jit(self._noisy, static_argnums=0)
        self.tied = jax.jit(self._tied, static_argnums=(0, 1))
        self.with_saved_outputs = jax.jit(self._with_saved_outputs, static_argnums=0)
        self.noisy_from = jax.jit(functools.partial(self._each, self._noisy), static_argnums=0)
        self.tied_from = jax.jit(
            functools.partial(self._each, lambda level, *args, lead: self._tied(level, True, *args, lead=lead)),
            static_argnums=0,
        )

    @staticmethod
    def _each(run: Callable[..., Arrays], level: Level, *batches: Any) -> Arrays:
        """Make a batch of runs. It has seeds, inputs, the inputs that make the choices, and third arguments."""
        return jax.vmap(lambda seed, arrays, lead, rest: run(level, seed, arrays, {}, rest, lead=lead))(*batches)

    def _noisy(self, level: Level, seed: Array, *args: Any, lead: Arrays | None = None) -> Arrays:
        """Run with noise, and with the choices that the truth makes."""
        main, saved = Rounding(level, seed), Rounding(level, ~seed)
        lanes = {MAIN: main, SAVED: saved} | ({LEAD: None} if self.has_choices else {})
        return self._run(level, lanes, args, saved, lead=lead)

    def _tied(self, level: Level, rankings: bool, seed: Array, *args: Any, lead: Arrays | None = None) -> Arrays:
        """Run without noise, but with the choices that noise would make."""
        lanes = {MAIN: None, LEAD: Rounding(level, seed, seeks_ties=True)}
        return self._run(level, lanes, args, rankings=rankings, lead=lead)

    def _with_saved_outputs(self, level: Level, seed: Array, *args: Any) -> Arrays:
        """Add only the noise of a backward that reads saved outputs. A marked function brings the rest itself."""
        return self._run(level, {MAIN: None, SAVED: None}, args, Rounding(level, seed))

    def _run(
        self,
        level: Level,
        noise: Mapping[str, Rounding | None],
        args: tuple[Any, ...],
        saved: Rounding | None = None,
        rankings: bool = True,
        lead: Arrays | None = None,
    ) -> Arrays:
        def facts(dtype: torch.dtype, backward: bool) -> Facts:
            if not dtype.is_floating_point:
                return Facts()
            dtype = level.working if dtype.itemsize == 1 else dtype  # Nobody does arithmetic in fp8.
            dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
            return Facts(dtype, dtype, backward)

        def value(x: Array, dtype: torch.dtype, backward: bool = False) -> Value:
            lanes = {MAIN: x}
            if level.everything and is_float(x):
                lanes = {lane: each.stored(wide(x), level.working) if each else x for lane, each in noise.items()}
            return Value(interpreter.as_cotangent(lanes) if backward else lanes, facts(dtype, backward))

        interpreter = Interpreter(noise, level.working, saved, self._logarithms, rankings)
        arrays, cotangents, *rest = args
        inputs = [value(arrays[name], self._inputs[name]) for name in sorted(arrays)]
        if lead and LEAD in noise:
            inputs = [x._replace(lanes=x.lanes | {LEAD: lead[n]}) for x, n in zip(inputs, sorted(arrays), strict=True)]
        inputs += [value(cotangents[name], self._results[name], True) for name in sorted(cotangents)]
        inputs += [Value({MAIN: x}) for x in jax.tree.leaves(rest)]
        outputs = interpreter.run(self._graph, inputs)
        return {name: self._final(name, x, noise[MAIN]) for name, x in zip(sorted(self.shapes), outputs, strict=True)}

    def _final(self, name: str, x: Value, noise: Rounding | None) -> Array:
        """Eager code's noise includes the rounding of its results, also of those that it held in a wider dtype."""
        y, dtype = wide(x(MAIN)), self._results[name]
        if noise and noise.level.rounds_results and is_float(y) and dtype.is_floating_point and dtype.itemsize < 4:
            return y if noise.level.held_in(x.facts.dtype) is dtype else noise.stored(y, dtype)
        return y
