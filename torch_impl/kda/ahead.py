"""When to build the paths that other lengths will need, and which those are. ../ahead.py has the reason."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable

from ..ahead import is_third_length
from ..buffers import Buffer
from ..plan import Plan
from .problem import Problem

_SEQUENCES, _TOKENS = (1, 2, 3, 4, 6, 8, 16, 32, 1024), (64, 1024, 2048, 8192, 2**20)


def lengths_change(planned: Hashable, plan: Plan, p: Problem) -> bool:
    def kind() -> Hashable:
        return planned, p.options, tuple(None if x is None else (x.dtype, x.shape[2:]) for x in p.tensors)

    return is_third_length(plan, (p.q.shape, p.sequences), kind)


def routes_at_any_length(p: Problem, route: Callable[[Problem], tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Return the routes that problems like this one take, as the names of their paths."""
    q = Buffer(None, 0, p.q.shape, p.q.stride(), p.q.dtype, p.q.device, p.q.data_ptr() % 16)
    others = (dataclasses.replace(q, shape=(N, T, *q.shape[2:])) for N, T in itertools.product(_SEQUENCES, _TOKENS))
    return list(dict.fromkeys(route(p._replace(q=other, cu_seqlens=None)) for other in others))
