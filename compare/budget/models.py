"""Where the noise goes: at the points that a reference marks, or at those that its jaxpr shows."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import torch

from . import disk_cache
from .bridge import lent
from .noise import ALL_BITS, Noise, bits_lacking_in, noise_draws
from .reference import Arrays, Reference, epoch
from .traced.program import Dtypes, Program, Scores
from .traced.rounding import Level

_COMPILED_KEPT = 32
_MOST_HASHED = 2**31  # bytes


class Problem(NamedTuple):
    """What a model is run on."""

    reference: Reference
    arrays: Arrays
    cotangents: Arrays  # by output
    wanted: tuple[str, ...]  # the inputs whose gradients are results too
    dtypes: Dtypes
    seed: int
    orders: Arrays | None = None  # How the kernel has ranked, where that is not as the truth does: see `Program`.

    def seeds(self, count: int, purpose: int = 0) -> list[np.uint32]:
        return list(np.random.SeedSequence([self.seed, purpose]).generate_state(count))

    def digest(self) -> str | None:
        """A hash of everything but the reference. None if the inputs are so large that it would take seconds."""
        if self.orders:
            return None
        dtypes, hashed = (dict(self.dtypes.inputs), dict(self.dtypes.results)), hashlib.sha256()
        groups = list(zip((self.arrays, self.cotangents), dtypes, strict=True))
        if sum(x.size * own[name].itemsize for arrays, own in groups for name, x in arrays.items()) > _MOST_HASHED:
            return None
        for arrays, own in groups:
            with lent(arrays) as tensors:
                for name, x in tensors.items():  # Each was widened from its own dtype, so this loses nothing.
                    hashed.update(x.to(own[name]).cpu().flatten().view(torch.uint8).numpy().data)
        names, shapes = [list(arrays) for arrays, _ in groups], disk_cache.signature((self.arrays, self.cotangents))
        return repr((hashed.hexdigest(), names, shapes, self.wanted, self.dtypes, self.seed))

    def program(self, function: Callable[..., Any], *marks: Noise) -> Program:
        examples = jax.tree.map(jax.typeof, (self.arrays, self.cotangents, *marks))
        leaves, tree = jax.tree.flatten(examples)
        return _program(self.reference, function, self.wanted, self.dtypes, tree, tuple(leaves), epoch(function))


@functools.lru_cache(_COMPILED_KEPT)
def _program(
    reference: Reference, function: Any, wanted: tuple[str, ...], dtypes: Dtypes, tree: Any, leaves: Any, epoch: int
) -> Program:
    examples = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves])
    return Program(functools.partial(reference.results, function, wanted), dtypes, *examples)


@functools.lru_cache(_COMPILED_KEPT)
def _compiled(reference: Reference, function: Any, wanted: tuple[str, ...]) -> Callable[..., Arrays]:
    return disk_cache.jit(
        functools.partial(reference.results, function, wanted), "results", reference.named(function), wanted
    )


class RoundingModel(Protocol):
    @property
    def problem(self) -> Problem: ...

    @property
    def level(self) -> Level: ...

    @property
    def key(self) -> str | None:
        """With the problem's digest, it identifies the noisy runs in any process. None for a user's reference."""

    @property
    def name(self) -> str | None:
        """The name of the level of precision that it stands for, if it has levels."""

    def on(self, problem: Problem) -> "RoundingModel":
        """The same model on other inputs."""

    def truth(self) -> Arrays:
        """The outputs and the gradients, by label."""

    def noisy(self, count: int) -> Iterator[Arrays]:
        """The results, each time with other noise wherever an honest kernel must round."""

    def steady(self) -> Arrays:
        """One noisy run, in which a value that moves by less than an ulp on other inputs keeps its noise."""

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        """The results without noise, each time with near ties falling another way. Empty if `noisy` covers those."""

    def scores(self, count: int) -> Iterator[dict[str, Scores]]:
        """For each result that is the ids of a ranking: what is ranked, each time with other noise."""

    def unmodelled(self) -> list[str]:
        """The primitives whose rounding it can only guess at."""


class Marked(NamedTuple):
    """The marks say where a kernel rounds. The trace adds the one thing that they cannot say: see `interpreter`."""

    problem: Problem
    level: Level
    name: None = None

    @property
    def key(self) -> str | None:
        reference = self.problem.reference
        named = reference.named(reference.kernel_form)
        return named and repr(("marked", named, self.level, reference.op.fully_marked))

    def on(self, problem: Problem) -> "Marked":
        return self._replace(problem=problem)

    def truth(self) -> Arrays:
        problem = self.problem
        run = _compiled(problem.reference, problem.reference.op.reference, problem.wanted)
        return run(problem.arrays, problem.cotangents)

    def _with_marks(self, marks: Noise, seed: np.uint32) -> Arrays:
        problem, form = self.problem, self.problem.reference.kernel_form
        args = (problem.arrays, problem.cotangents, marks)
        if problem.reference.op.fully_marked or not problem.wanted:
            return _compiled(problem.reference, form, problem.wanted)(*args)
        return problem.program(form, marks).with_saved_outputs(self.level, seed, *args)

    def noisy(self, count: int) -> Iterator[Arrays]:
        marks = noise_draws(self.problem.seed, count, self.level.working, self.level.tf32)
        return map(self._with_marks, marks, self.problem.seeds(count))

    def steady(self) -> Arrays:
        (marks,) = noise_draws(self.problem.seed, 1, self.level.working, self.level.tf32)
        return self._with_marks(dataclasses.replace(marks, hashed_bits=~marks.low_bits), *self.problem.seeds(1))

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        return iter(())

    def scores(self, count: int) -> Iterator[dict[str, Scores]]:
        return iter(())

    def unmodelled(self) -> list[str]:
        return []


class Traced(NamedTuple):
    """The rules of `traced/` say where a kernel rounds. With `chunked`, they are applied to the op's chunked form."""

    problem: Problem
    level: Level
    chunked: bool = False

    @property
    def name(self) -> str:
        return "chunked" if self.chunked else self.level.name

    @property
    def _form(self) -> Callable[..., Any]:
        reference = self.problem.reference
        return (self.chunked and reference.op.chunked) or reference.kernel_form

    @property
    def key(self) -> str | None:
        named = self.problem.reference.named(self._form)
        return named and repr(("traced", named, self.level))

    @property
    def program(self) -> Program:
        return self.problem.program(self._form)

    @property
    def _args(self) -> tuple[Arrays, Arrays]:
        return self.problem.arrays, self.problem.cotangents

    def on(self, problem: Problem) -> "Traced":
        return self._replace(problem=problem)

    def truth(self) -> Arrays:
        return self.problem.program(self.problem.reference.op.reference).exact(*self._args, orders=self.problem.orders)

    def copies(self) -> Arrays:
        """Return a mask of the elements that are plain copies of the inputs, for each result that may have some."""
        program = self.program
        return program.copies(*self._args, orders=self.problem.orders) if program.may_be_copies else {}

    def noisy(self, count: int) -> Iterator[Arrays]:
        run = functools.partial(self.program.noisy, orders=self.problem.orders, hashed_bits=ALL_BITS)
        return (run(self.level, seed, *self._args) for seed in self.problem.seeds(count))

    def steady(self) -> Arrays:
        (seed,), hashed_bits = self.problem.seeds(1), ~bits_lacking_in(self.level.working, self.level.tf32)
        return self.program.noisy(self.level, seed, *self._args, orders=self.problem.orders, hashed_bits=hashed_bits)

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        program, orders = self.program, self.problem.orders
        seeds = self.problem.seeds(count, purpose=1) if program.has_choices else []
        return (program.tied(self.level, rankings, seed, *self._args, orders=orders) for seed in seeds)

    def scores(self, count: int) -> Iterator[dict[str, Scores]]:
        run = self.program.scores
        return (run(self.level, seed, *self._args) for seed in self.problem.seeds(count, purpose=1))

    def with_narrow_constants(self, scalars: bool, tables: bool) -> Arrays:
        """The results without noise, but with the scalar constants or the tables of them in the working dtype."""
        return self.program.with_narrow_constants(self.level, scalars, tables, *self._args)

    def unmodelled(self) -> list[str]:
        return self.program.unmodelled


def models_for(problem: Problem, fused: Level, precision: str | None) -> list[RoundingModel]:
    """The models that a kernel may meet, the strictest first. Unless it is declared, the eager one must be earned."""
    if problem.reference.op.has_marks:
        return [Marked(problem, fused)]
    dtypes = (fused.working, *(dtype for _, dtype in problem.dtypes.inputs))
    levels_differ = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
    if precision == "fp8":  # fp8 attention never promotes its sums.
        fused = fused._replace(fp8_operands=True, fast_accum=fused.tensor_cores)
    elif precision == "fast_accum":
        fused = fused._replace(fast_accum=True)
    eager = Traced(problem, fused._replace(eager=True))
    first = eager if precision == "eager" else Traced(problem, fused)
    models: list[RoundingModel] = [first]
    if problem.reference.op.chunked:
        models.append(first._replace(chunked=True))
    if levels_differ and precision not in ("fused", "eager"):
        models.append(eager)
    return models
