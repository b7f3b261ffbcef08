"""Building ahead of time what other lengths will need.

Which path is fastest depends on the lengths, and each path has kernels of its own. So a job whose lengths change would
stop to compile at some later step. Once a kind of call has come with three lengths, all its paths are built at once.
"""

import weakref
from collections.abc import Callable, Hashable

from .plan import Plan

_ENOUGH = 3
_lengths_of_kind: dict[Hashable, set[Hashable]] = {}
_lengths_of_plan: weakref.WeakKeyDictionary[Plan, set[Hashable]] = weakref.WeakKeyDictionary()


def _is_added(seen: set[Hashable], lengths: Hashable) -> bool:
    if len(seen) == _ENOUGH or lengths in seen:
        return False
    seen.add(lengths)
    return True


def is_third_length(plan: Plan, lengths: Hashable, kind: Callable[[], Hashable]) -> bool:
    """Return True once for a kind of call: when it comes with its third set of lengths."""
    if not _is_added(_lengths_of_plan.setdefault(plan, set()), lengths):  # Most calls end here, at little cost.
        return False
    seen = _lengths_of_kind.setdefault(kind(), set())
    return _is_added(seen, lengths) and len(seen) == _ENOUGH
