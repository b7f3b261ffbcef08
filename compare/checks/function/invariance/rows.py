"""A row must keep its bits when the batch's size, its place in it and the other rows change."""

import bisect
import math
import random
from collections.abc import Iterator, Sequence

from torch import Tensor

from ....harness.failure import KernelFailure
from ....row import Kind, Row
from ..trial import FunctionTrial
from .batches import Batching, truths_differ
from .bits import Difference, first_difference
from .finding import batchings

# Launchers switch at powers of two, and have paths of their own for whole tiles.
_SIZES: tuple[int, ...] = (1, 2, 3, 8, 17, 33, 64, 129, 256, 513)
_MORE_ON_A_GPU = (1024, 2049, 8193)
_ALWAYS_ROOM_FOR = 8  # rows
# The most elements in a batch's inputs. In the interpreter, a row with more than one axis is slow.
_ELEMENTS_ON_A_GPU, _ELEMENTS_OF_VECTORS, _ELEMENTS_OF_OTHER_ROWS = 2**27, 2**22, 2**17
# Another order of a sum in fp32 changes about one bf16 result in 2,000, so each size is called until enough are seen.
_ENOUGH_NARROW_RESULTS, _ENOUGH_WIDE_RESULTS, _MOST_CALLS = 2**14, 2**8, 32
Batch = Sequence[int]  # its rows, in order


def row_invariance(trial: FunctionTrial, check: str) -> Iterator[Row]:
    found = batchings(trial)
    if not found:
        reason = "no batch was found: an axis that can have another length, and whose rows the reference keeps apart"
        yield trial.row(check, "", "unsupported", kind=Kind.UNAVAILABLE, reason=reason)
    for batching in found:
        row = _Comparison(batching, check).row()
        yield row
        if row.status == "fail":
            return


def _sizes(batching: Batching) -> list[int]:
    trial, count = batching.trial, batching.count
    tensors = [trial.call.tensors[path] for path in batching.inputs]
    if trial.device != "cpu":
        elements, listed = _ELEMENTS_ON_A_GPU, (*_SIZES, *_MORE_ON_A_GPU)
    elif not batching.bounds and all(sum(n > 1 for n in x.shape) <= 2 and x.ndim <= 3 for x in tensors):
        elements, listed = _ELEMENTS_OF_VECTORS, _SIZES
    else:
        elements, listed = _ELEMENTS_OF_OTHER_ROWS, _SIZES[:7]
    most = max(elements * count // max(sum(x.numel() for x in tensors), 1), _ALWAYS_ROOM_FOR, count + 1)
    sizes = {*listed, count, count + 1}
    return sorted(size for size in sizes if size <= (most if batching.may_repeat_rows else count))


class _Comparison:
    """Holds calls of every size to the largest, which has all their rows."""

    def __init__(self, batching: Batching, check: str) -> None:
        self._batching, self._trial, self._check = batching, batching.trial, check
        self._refused: set[int] = set()  # sizes
        self._compared = 0  # elements

    def row(self) -> Row:
        sizes = _sizes(self._batching)
        for largest in reversed([size for size in sizes if size >= self._batching.count]):
            whole = range(largest)
            if (expected := self._call(whole)) is not None:
                break
        else:
            return self._unsupported("the kernel refuses a dense copy of the case's own batch")
        if difference := self._difference(expected, self._call(whole) or expected):
            reason = f"two calls on the same batch of {largest} give other bits in {difference.path}: {difference}"
            return self._trial.row(self._check, difference.path, "fail", kind=Kind.NOT_REPEATABLE, reason=reason)
        sizes = [size for size in sizes if size <= largest]
        for size in sizes:
            for batch in self._batches(size, largest, expected):
                if (results := self._call(batch)) is None:
                    break
                self._compared += sum(x.numel() for x in results.values())
                if difference := self._difference(results, self._batching.rows_of(expected, whole, batch)):
                    along = self._batching.results[difference.path].of_batch(batch)
                    row = batch[bisect.bisect_right(along.bounds, difference.first_along(along.axis)) - 1]
                    return self._failure(row, batch, whole)
        return self._passed([size for size in sizes if size not in self._refused])

    def _batches(self, size: int, largest: int, expected: dict[str, Tensor]) -> Iterator[Batch]:
        """The case's own rows come first. No batch has them in the places that they have in the largest."""
        shuffled = random.Random(f"{self._trial.seed} {size}")
        own, copies = list(range(self._batching.count)), list(range(self._batching.count, largest))
        shuffled.shuffle(own)
        shuffled.shuffle(copies)
        rows = own + copies
        if self._batching.bounds:  # A batch of empty sequences would show nothing.
            along = next(iter(self._batching.bounds.values()))
            rows.sort(key=lambda row: along.lengths([row]) == [0])
        calls = 1
        for x in expected.values():
            enough = _ENOUGH_WIDE_RESULTS if x.itemsize > 2 else _ENOUGH_NARROW_RESULTS
            calls = max(calls, math.ceil(enough * largest / max(x.numel() * size, 1)))
        if size == 1:  # Rows that differ in length or in kind may each take another path.
            calls = max(calls, min(self._batching.count, _ALWAYS_ROOM_FOR))
        for start in range(0, min(calls, _MOST_CALLS, largest // size) * size, size):
            batch = rows[start : start + size]
            yield batch[::-1] if batch == list(range(size)) else batch

    def _call(self, batch: Batch) -> dict[str, Tensor] | None:
        """Give None if someone else's kernel raises, since it then misleads nobody."""
        try:
            return self._batching.of_kernel(batch)
        except KernelFailure as failure:
            if self._trial.op.own_kernel or not failure.is_loud(self._trial.device):
                failure.args = (f"in a batch of {len(batch)} along {self._batching}: {failure}",)
                raise
            self._refused.add(len(batch))
            return None

    def _difference(self, a: dict[str, Tensor], b: dict[str, Tensor]) -> Difference | None:
        return first_difference(a, b, skips_zeros=self._batching.has_mask)

    def _of_row(self, row: int, batch: Batch) -> dict[str, Tensor] | None:
        results = self._call(batch)
        return None if results is None else self._batching.rows_of(results, batch, [row])

    def _failure(self, row: int, small: Batch, large: Batch) -> Row:
        """Shrink the pair: to the row alone, and the smallest batch around it in which it has other bits."""
        results = {tuple(batch): self._of_row(row, batch) for batch in ([row], small, large)}
        base, expected = next((batch, own) for batch, own in results.items() if own is not None)

        def difference_in(batch: Batch) -> Difference | None:
            own = results[tuple(batch)] if tuple(batch) in results else self._of_row(row, batch)
            return None if own is None else self._difference(expected, own)

        other, difference = next(((x, d) for x in (small, large) if (d := difference_in(x))), (small, None))
        if difference is None:
            reason = f"row {self._name(row)} had other bits in a batch of {len(small)}, and that did not repeat"
            return self._trial.row(self._check, "", "fail", kind=Kind.NOT_REPEATABLE, reason=reason)
        agrees, whole_other = len(base), other
        while len(other) - agrees > 1:
            shorter = _shortened(whole_other, row, (agrees + len(other)) // 2)
            if found := difference_in(shorter):
                other, difference = shorter, found
            else:
                agrees = len(shorter)
        if self._maths_differs(row, base, other, difference.path):
            return self._unsupported(f"the reference's own row {self._name(row)} depends on the rest of its batch")
        first = "alone" if len(base) == 1 else f"at place {base.index(row)} of {len(base)}"
        second = f"at place {other.index(row)} in a batch of {len(other)}"
        reason = f"row {self._name(row)} has other bits {second} than {first}: {difference}"
        fields = {"kind": Kind.BROKEN_PROPERTY, "max_error": difference.largest}
        return self._trial.row(
            self._check, difference.path, "fail", reason=f"{reason}. The batch is {self._batching}", **fields
        )

    def _maths_differs(self, row: int, first: Batch, second: Batch, path: str) -> bool:
        batching = self._batching
        a, b = (batching.rows_of(batching.oracle(batch).truths, batch, [row])[path] for batch in (first, second))
        differ = truths_differ(a, b)
        return bool((differ & (a.cpu() != 0) & (b.cpu() != 0) if batching.has_mask else differ).any())

    def _name(self, row: int) -> str:
        count = self._batching.count
        return str(row) if row < count else f"{row % count}, scaled down,"

    def _passed(self, sizes: list[int]) -> Row:
        if len(sizes) < 2:
            return self._unsupported(f"no other size of batch could be tried along {self._batching}")
        reason = f"{self._compared:,} elements kept their bits in batches of {_listed(sizes)} along {self._batching}"
        if self._refused:
            reason += f". The kernel refuses batches of {_listed(sorted(self._refused))}"
        return self._trial.row(self._check, ", ".join(self._batching.results), "pass", reason=reason)

    def _unsupported(self, reason: str) -> Row:
        return self._trial.row(self._check, "", "unsupported", kind=Kind.UNAVAILABLE, reason=reason)


def _shortened(batch: Batch, row: int, size: int) -> list[int]:
    """Keep the row, as near to its place as can be."""
    others = [each for each in batch if each != row][: size - 1]
    others.insert(batch.index(row), row)
    return others


def _listed(sizes: Sequence[int]) -> str:
    return ", ".join(map(str, sizes))
