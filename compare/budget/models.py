"""Where the noise goes: at the points that a reference marks, or at those that its jaxpr shows."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import torch

from . import disk_cache
from .bridge import lent
from .noise import Noise, noise_draws
from .reference import Arrays, Reference, epoch
from .traced.program import Dtypes, Program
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

    def seeds(self, count: int, purpose: int = 0) -> list[np.uint32]:
        return list(np.random.SeedSequence([self.seed, purpose]).generate_state(count))

    def digest(self) -> str | None:
        """Of all but the reference. None if the inputs are so large that hashing them would take seconds."""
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
        """That of the level of precision which it stands for, if it has levels."""

    def truth(self) -> Arrays:
        """The outputs, and the gradient of x as "dx"."""

    def noisy(self, count: int) -> Iterator[Arrays]:
        """The same, each time with other noise wherever an honest kernel must round."""

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        """The same without noise, each time with near ties falling another way. Empty if `noisy` covers those."""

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

    def truth(self) -> Arrays:
        p = self.problem
        return _compiled(p.reference, p.reference.op.reference, p.wanted)(p.arrays, p.cotangents)

    def noisy(self, count: int) -> Iterator[Arrays]:
        p, form = self.problem, self.problem.reference.kernel_form
        for marks, seed in zip(
            noise_draws(p.seed, count, self.level.working, self.level.tf32), p.seeds(count), strict=True
        ):
            if p.reference.op.fully_marked or not p.wanted:
                yield _compiled(p.reference, form, p.wanted)(p.arrays, p.cotangents, marks)
            else:
                yield p.program(form, marks).with_saved_outputs(self.level, seed, p.arrays, p.cotangents, marks)

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        return iter(())

    def unmodelled(self) -> list[str]:
        return []


class Traced(NamedTuple):
    problem: Problem
    level: Level
    chunked: bool = False

    @property
    def name(self) -> str:
        return "chunked" if self.chunked else "eager" if self.level.eager else "fused"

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

    def truth(self) -> Arrays:
        p = self.problem
        return p.program(p.reference.op.reference).exact(p.arrays, p.cotangents)

    def noisy(self, count: int) -> Iterator[Arrays]:
        p, run = self.problem, self.program.noisy
        return (run(self.level, seed, p.arrays, p.cotangents) for seed in p.seeds(count))

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        p, program = self.problem, self.program
        seeds = p.seeds(count * program.has_choices, purpose=1)
        return (program.tied(self.level, rankings, seed, p.arrays, p.cotangents) for seed in seeds)

    def unmodelled(self) -> list[str]:
        return self.program.unmodelled


def models_for(problem: Problem, fused: Level, precision: str | None) -> list[RoundingModel]:
    """Those that a kernel may meet, the strictest first."""
    if problem.reference.op.has_marks:
        return [Marked(problem, fused)]
    dtypes = (fused.working, *(dtype for _, dtype in problem.dtypes.inputs))
    differ = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
    eager = Traced(problem, fused._replace(eager=True))
    first = eager if precision == "eager" else Traced(problem, fused)
    chunked = [first._replace(chunked=True)] if problem.reference.op.chunked else []
    return [first, *chunked, *([eager] if differ and not precision else [])]
