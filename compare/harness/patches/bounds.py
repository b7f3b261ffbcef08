"""Bounds checks on every load, store and atomic in Triton's interpreter, which has none of its own."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor


class OutOfBounds(MemoryError):
    pass


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for x in arguments:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, tuple):
            yield from _tensors(x)
        elif isinstance(getattr(x, "base", None), Tensor):  # a tensor descriptor
            yield x.base


@contextlib.contextmanager
def checked_accesses(narrowed: Mapping[int, tuple[int, int]]) -> Iterator[None]:
    """Raise on any access outside the storages of a launch's arguments.

    `narrowed` maps a storage's address to the range in it that may be touched: an input without its guard bands.
    """
    from triton.runtime import interpreter as stock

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

    def method(new: Any, original: Any) -> Any:
        return lambda *args, **kwargs: new(original, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, new in (
            (executor, "__call__", start),
            (builder, "create_masked_load", load),
            (builder, "create_masked_store", store),
            (builder, "create_atomic_rmw", atomic),
            (builder, "create_atomic_cas", swap),
            (builder, "create_int_to_ptr", from_integer),
        ):
            stack.enter_context(mock.patch.object(owner, name, method(new, getattr(owner, name))))
        yield
