"""Bounds checks on every load, store and atomic in Triton's interpreter, which has none of its own."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter as stock

from torch_impl.interpreter.patches import Patches

from ...errors import causes
from .proof import Patch, proven


class OutOfBounds(IndexError):
    pass


def _probe(x: tl.tensor, at: tl.tensor, ACCESS: tl.constexpr) -> None:
    if ACCESS == 0:
        tl.load(x + at)
    elif ACCESS == 1:
        tl.store(x + at, 0)
    elif ACCESS == 2:
        tl.atomic_add(x + at, 0)
    elif ACCESS == 3:
        tl.atomic_cas(x + at, 0, 0)
    else:
        tl.load((x + at).to(tl.int64).to(tl.pointer_type(tl.int32)))


def _holds(patch: Patch) -> bool:
    """Each kind of access is let through inside a tensor and stopped outside it, but for one through a table."""
    x = torch.zeros(2, dtype=torch.int32, device="cpu")

    def stopped(at: int, access: int) -> bool:
        try:
            with patch({x.data_ptr(): (x.data_ptr(), x.data_ptr() + 4)}):
                stock.InterpretedFunction(_probe)[(1,)](x, at, access)
        except Exception as error:
            if not any(isinstance(cause, OutOfBounds) for cause in causes(error)):
                raise
            return True
        return False

    return [stopped(at, access) for at in (0, 1) for access in range(5)] == [False] * 5 + [True] * 4 + [False]


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for x in arguments:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, tuple):
            yield from _tensors(x)
        elif isinstance(getattr(x, "base", None), Tensor):  # a tensor descriptor
            yield x.base


@proven("check the interpreter's memory accesses", _holds)
def checked_accesses(narrowed: Mapping[int, tuple[int, int]]) -> Iterator[None]:
    """Raise on any access outside the storages of a launch's arguments.

    `narrowed` maps a storage's address to the range in it that may be touched: an input without its guard bands.
    """
    builder, executor = stock.InterpreterBuilder, stock.GridExecutor
    launch: dict[str, Any] = {}

    def start(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        storages = [x.untyped_storage() for x in _tensors([*args, *kwargs.values()])]
        ranges = {narrowed.get(s.data_ptr(), (s.data_ptr(), s.data_ptr() + s.nbytes())) for s in storages}
        launch.update(name=self.fn.__name__, ranges=ranges)
        return original(self, *args, **kwargs)

    def check(verb: str, pointers: Any, mask: Any) -> None:
        addresses = (
            pointers.data
            if mask is None
            else pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        )
        if not addresses.size or launch["ranges"] is None:
            return
        item = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        low, high = int(addresses.min()), int(addresses.max()) + item
        if any(first <= low and high <= end for first, end in launch["ranges"]):
            return
        allowed = np.zeros(addresses.shape, bool)  # One access may pick among several tensors.
        for first, end in launch["ranges"]:
            allowed |= (addresses >= first) & (addresses + item <= end)
        if not allowed.all():
            program = tuple(stock.interpreter_builder.grid_idx)
            raise OutOfBounds(
                f"{launch['name']}, program {program}: {verb} {(~allowed).sum()} element(s) outside its tensors"
            )

    def load(original: Any, self: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        check("loads", pointers, mask)
        return original(self, pointers, mask, *rest, **named)

    def store(original: Any, self: Any, pointers: Any, value: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        check("stores", pointers, mask)
        return original(self, pointers, value, mask, *rest, **named)

    def atomic(original: Any, self: Any, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check("updates", pointers, mask)
        return original(self, op, pointers, value, mask, *rest)

    def swap(original: Any, self: Any, pointers: Any, *rest: Any) -> Any:
        check("updates", pointers, None)
        return original(self, pointers, *rest)

    def from_integer(original: Any, *args: Any) -> Any:
        launch["ranges"] = None  # A pointer from a table can rightly lead anywhere.
        return original(*args)

    with Patches() as patches:
        patches.wrap(executor, "__call__", start)
        patches.wrap(builder, "create_masked_load", load)
        patches.wrap(builder, "create_masked_store", store)
        patches.wrap(builder, "create_atomic_rmw", atomic)
        patches.wrap(builder, "create_atomic_cas", swap)
        patches.wrap(builder, "create_int_to_ptr", from_integer)
        yield
