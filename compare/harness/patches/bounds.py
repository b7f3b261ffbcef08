"""Bounds checks on every load, store and atomic in Triton's interpreter, which has none of its own."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from torch_impl.interpreter.patches import Original, Patches

from ...errors import causes
from .proof import Patch, proven

AddressRange = tuple[int, int]  # the first address, and the one past the last


class OutOfBounds(IndexError):
    """A kernel has touched memory outside its arguments."""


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


def _tensors(arguments: Iterable[object]) -> Iterator[Tensor]:
    for x in arguments:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, tuple):
            yield from _tensors(x)
        elif isinstance(base := getattr(x, "base", None), Tensor):  # a tensor descriptor
            yield base


class _Bounds:
    """The addresses that the present launch may touch, and the wrappers of Triton's methods that check them."""

    def __init__(self, allowed: Mapping[int, AddressRange]) -> None:
        self._allowed, self._kernel = allowed, ""
        self._ranges: set[AddressRange] | None = None  # With None, nothing is checked.

    def launch(self, original: Original, executor: GridExecutor, /, *args: object, **kwargs: object) -> None:
        storages = [x.untyped_storage() for x in _tensors([*args, *kwargs.values()])]
        self._kernel = executor.fn.__name__
        self._ranges = {self._allowed.get(x.data_ptr(), (x.data_ptr(), x.data_ptr() + x.nbytes())) for x in storages}
        original(executor, *args, **kwargs)

    def from_integer(self, original: Original, *args: object) -> TensorHandle:
        self._ranges = None  # A pointer from a table can rightly lead anywhere.
        return original(*args)

    def checking(self, verb: str, pointers_at: int, mask_at: int | None) -> Original:
        """A wrapper for a method of the builder that has its pointers and its mask at these positions."""

        def access(original: Original, builder: InterpreterBuilder, *args: TensorHandle, **kwargs: object) -> object:
            self._check(verb, args[pointers_at], None if mask_at is None else args[mask_at])
            return original(builder, *args, **kwargs)

        return access

    def _check(self, verb: str, pointers: TensorHandle, mask: TensorHandle | None) -> None:
        addresses = pointers.data
        if mask is not None:
            addresses = addresses[np.broadcast_to(mask.data, addresses.shape).astype(bool)]
        if not addresses.size or self._ranges is None:
            return
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        low, high = int(addresses.min()), int(addresses.max()) + width
        if any(first <= low and high <= end for first, end in self._ranges):
            return
        inside = np.zeros(addresses.shape, bool)  # One access may pick among several tensors.
        for first, end in self._ranges:
            inside |= (addresses >= first) & (addresses + width <= end)
        if not inside.all():
            program = tuple(stock.interpreter_builder.grid_idx)
            raise OutOfBounds(
                f"{self._kernel}, program {program}: {verb} {(~inside).sum()} element(s) outside its tensors"
            )


@proven("check the interpreter's memory accesses", _holds)
def checked_accesses(allowed: Mapping[int, AddressRange]) -> Iterator[None]:
    """Raise on any access outside the storages of a launch's arguments.

    `allowed` maps a storage's address to the range in it that may be touched: an input without its guard bands.
    """
    bounds = _Bounds(allowed)
    with Patches() as patches:
        patches.wrap(GridExecutor, "__call__", bounds.launch)
        patches.wrap(InterpreterBuilder, "create_masked_load", bounds.checking("loads", pointers_at=0, mask_at=1))
        patches.wrap(InterpreterBuilder, "create_masked_store", bounds.checking("stores", pointers_at=0, mask_at=2))
        patches.wrap(InterpreterBuilder, "create_atomic_rmw", bounds.checking("updates", pointers_at=1, mask_at=3))
        patches.wrap(InterpreterBuilder, "create_atomic_cas", bounds.checking("updates", pointers_at=0, mask_at=None))
        patches.wrap(InterpreterBuilder, "create_int_to_ptr", bounds.from_integer)
        yield
