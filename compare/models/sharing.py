"""Which of the reference's calls, and which of their tensors, are the same as the model's."""

import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .calls import Crossing, ModuleCall
from .masks import is_mask


class Form(NamedTuple):
    """What pairing needs to know of one of the reference's tensors."""

    shape: tuple[int, ...]
    is_float: bool
    in_object: bool = False


def _is_a_reshape(some: Sequence[int], other: Sequence[int]) -> bool:
    """Return whether one shape only merges neighbouring axes of the other, as [B, T, D] and [B * T, D] do."""
    cuts, other_cuts = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (some, other))
    return max(cuts) == max(other_cuts) and (cuts <= other_cuts or other_cuts <= cuts)


def paired(ours: Crossing, theirs: Mapping[str, Form], their_plain: Collection[str]) -> dict[str, str]:
    """Map the paths of the reference's tensors to the model's. Equal paths come first, and then the rest in order."""

    def fit(their_path: str, path: str) -> bool:
        seen, form = ours.tensors[path], theirs[their_path]
        kinds_agree = (seen.value.is_floating_point(), seen.in_object) == (form.is_float, form.in_object)
        return kinds_agree and _is_a_reshape(seen.value.shape, form.shape)

    pairs = {path: path for path in theirs if path in ours.tensors and fit(path, path)}
    left = [path for path in ours.tensors if path not in theirs and path not in their_plain]
    for their_path in theirs:
        if their_path not in ours.tensors and their_path not in ours.plain:
            if found := next((path for path in left if fit(their_path, path)), None):
                pairs[their_path] = found
                left.remove(found)
    return pairs


def carries_more(ours: Crossing, used: Collection[str], their_plain: Collection[str]) -> bool:
    """Return whether the model passes numbers here that the reference does not, as a fused residual is passed."""
    for path, seen in ours.tensors.items():
        if path not in used and seen.value.is_floating_point():
            is_aside = seen.in_object or path in their_plain or path.startswith("written.") or is_mask(seen.value)
            if seen.gradient is not None or not is_aside:
                return True
    return False


class _Open(NamedTuple):
    call: ModuleCall
    waiting: dict[str, deque[ModuleCall]]  # The calls within it that have no partner yet, by the reference's name.
    met: set[str]


class Sharing:
    """It finds the model's call for each of the reference's, while the reference runs.

    Args:
        root: The model's own call.
        rename: A function from the model's names to the reference's.
        apart: The model's names of the modules that are known to differ in form. They count as their parent's code.

    Attributes:
        parents: For each shared call, the shared call that it lies in.
        refused: The modules that turned out to differ in form. The run must then be made again without them.
    """

    def __init__(self, root: ModuleCall, rename: Callable[[str], str], apart: Collection[str]) -> None:
        self._root, self._rename, self._apart = root, rename, apart
        self.begin_again()

    def begin_again(self) -> None:
        self._latest = self._root
        self._open: list[_Open] = []
        self.parents: dict[ModuleCall, ModuleCall | None] = {}
        self.refused: set[str] = set()

    def refuse(self, call: ModuleCall) -> None:
        if call is not self._root:
            self.refused.add(call.name)

    def refuse_the_latest(self) -> bool:
        """Refuse the call whose boundary was crossed last, unless that is the model's own. Return whether it did."""
        self.refuse(self._latest)
        return self._latest is not self._root

    def enter(self, their_name: str) -> ModuleCall | None:
        """Return the model's call that the reference's is, or None. Only a call that is returned is to be left."""
        call = self._next(their_name) if self._open else self._root
        if call is not None:
            self.parents[call], self._latest = self._open[-1].call if self._open else None, call
            waiting: dict[str, deque[ModuleCall]] = defaultdict(deque)
            for inner in itertools.islice(call.with_descendants(), 1, None):
                if inner.name not in self._apart:
                    waiting[self._rename(inner.name)].append(inner)
            self._open.append(_Open(call, dict(waiting), set()))
        return call

    def _next(self, their_name: str) -> ModuleCall | None:
        outer = self._open[-1]
        waiting = outer.waiting.get(their_name, deque())
        while waiting and waiting[0] in self.parents:
            waiting.popleft()
        if waiting:
            outer.met.add(their_name)
            return waiting.popleft()
        if their_name in outer.met:  # The reference calls it more often than the model does.
            self._refuse_all(outer.call, their_name)
        return None

    def _refuse_all(self, within: ModuleCall, their_name: str) -> None:
        self.refused |= {call.name for call in within.with_descendants() if self._rename(call.name) == their_name}

    def leave(self) -> None:
        call, waiting, met = self._open.pop()
        self._latest = call
        for their_name in met:
            if any(inner not in self.parents for inner in waiting[their_name]):
                self._refuse_all(call, their_name)
        for member in self.members(call):  # The reference may call a module at another depth.
            self.refused |= {x.name for x in member.children if self.parents.get(x, call) is not call}
        direct = {inner for member in self.members(call) for inner in member.children}
        self.refused |= {x.name for x in call.with_descendants() if self.parents.get(x) is call and x not in direct}

    def members(self, call: ModuleCall) -> list[ModuleCall]:
        """Return a shared call, and those within it that count as its own code."""
        return [call, *(x for child in call.children if child not in self.parents for x in self.members(child))]
