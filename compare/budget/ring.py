"""The level for a sharded kernel that reduces its results in 16 bits, as NCCL and gloo do with 16-bit tensors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import torch

from .models import Problem, RoundingModel
from .reference import Arrays
from .traced.program import Scores
from .traced.rounding import Level, anywhere


class Ring(NamedTuple):
    """Another model, whose 16-bit results are each a sum that goes from rank to rank and is rounded on each.

    After k of n terms, the sum's variance is k / n of the whole. So its roundings add up to (n + 1) / 2 of the last.
    """

    inner: RoundingModel
    problem: Problem
    ranks: int
    name: str = "ring"

    @property
    def level(self) -> Level:
        return self.inner.level._replace(eager=True)

    @property
    def key(self) -> str | None:
        return self.inner.key and repr(("ring", self.inner.key, self.ranks))

    def on(self, problem: Problem) -> "Ring":
        return self._replace(inner=self.inner.on(problem), problem=problem)

    def steady(self) -> Arrays:
        return self.inner.steady()

    def scores(self, count: int) -> Iterator[dict[str, Scores]]:
        return self.inner.scores(count)

    def truth(self) -> Arrays:
        return self.inner.truth()

    def noisy(self, count: int) -> Iterator[Arrays]:
        narrow, times = narrow_results(self.problem).items(), math.sqrt((self.ranks + 1) / 2)
        for run, seed in zip(self.inner.noisy(count), self.problem.seeds(count, purpose=2), strict=True):
            yield run | {
                name: anywhere(run[name], seed, x.eps / 2, x.tiny, times)
                for name, x in narrow
                if jnp.issubdtype(run[name].dtype, jnp.floating)
            }

    def tied(self, count: int, rankings: bool = True) -> Iterator[Arrays]:
        return self.inner.tied(count, rankings)

    def unmodelled(self) -> list[str]:
        return self.inner.unmodelled()


def narrow_results(problem: Problem) -> dict[str, torch.finfo]:
    return {name: torch.finfo(x) for name, x in problem.dtypes.results if x in (torch.bfloat16, torch.float16)}
