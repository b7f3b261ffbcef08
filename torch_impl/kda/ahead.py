"""Building ahead of time what other lengths will need.

Which path is fastest depends on the lengths, and each path has kernels of its own. So a job whose lengths change would
stop to compile at some later step. Once a kind of call has come with three lengths, all its paths are built at once.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable

from ..buffers import Buffer
from ..plan import Plan
from .problem import Problem

_ENOUGH = 3
_SEQUENCES, _TOKENS = (1, 2, 3, 4, 6, 8, 16, 32, 1024), (64, 1024, 2048, 8192, 2**20)
_lengths_of_kind: dict[Hashable, set[Hashable]] = {}
_lengths_of_plan: weakref.WeakKeyDictionary[Plan, set[Hashable]] = weakref.WeakKeyDictionary()


def _is_added(seen: set[Hashable], lengths: Hashable) -> bool:
    if len(seen) == _ENOUGH or lengths in seen:
        return False
    seen.add(lengths)
    return True


def lengths_change(planned: Hashable, plan: Plan, p: Problem) -> bool:
    """Return True once for a kind of call: when it comes with its third set of lengths."""
    lengths = (p.q.shape, p.sequences)
    if not _is_added(_lengths_of_plan.setdefault(plan, set()), lengths):  # Most calls end here, at little cost.
        return False
    layouts = tuple(None if x is None else (x.dtype, x.shape[2:]) for x in p.tensors)
    seen = _lengths_of_kind.setdefault((planned, p.options, layouts), set())
    return _is_added(seen, lengths) and len(seen) == _ENOUGH


def routes_at_any_length(p: Problem, route: Callable[[Problem], tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Return the routes that problems like this one take, as the names of their paths."""
    q = Buffer(None, 0, p.q.shape, p.q.stride(), p.q.dtype, p.q.device, p.q.data_ptr() % 16)
    others = (dataclasses.replace(q, shape=(N, T, *q.shape[2:])) for N, T in itertools.product(_SEQUENCES, _TOKENS))
    return list(dict.fromkeys(route(p._replace(q=other, cu_seqlens=None)) for other in others))
