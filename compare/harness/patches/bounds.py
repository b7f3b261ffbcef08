"""Bounds checks on every load, store and atomic in Triton's interpreter, which has none of its own."""

import weakref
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
        tl.load(x.to(tl.int64).to(tl.pointer_type(tl.int32)) + at)


def _holds(patch: Patch) -> bool:
    """Each kind of access is let through inside a tensor and stopped outside it."""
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

    return [stopped(at, access) for at in (0, 1) for access in range(5)] == [False] * 5 + [True] * 5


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
        self._addressed = weakref.WeakSet[torch.UntypedStorage]()  # those whose address may be in a table
        self._has_read_a_table = False

    def _ranges_of(self, storages: Iterable[torch.UntypedStorage]) -> set[AddressRange]:
        return {self._allowed.get(x.data_ptr(), (x.data_ptr(), x.data_ptr() + x.nbytes())) for x in storages}

    def address_of(self, original: Original, x: Tensor) -> int:
        if address := original(x):
            self._addressed.add(x.untyped_storage())
        return address

    def launch(self, original: Original, executor: GridExecutor, /, *args: object, **kwargs: object) -> None:
        self._kernel, self._has_read_a_table = executor.fn.__name__, False
        self._ranges = self._ranges_of(x.untyped_storage() for x in _tensors([*args, *kwargs.values()]))
        original(executor, *args, **kwargs)

    def from_integer(self, original: Original, *args: object) -> TensorHandle:
        """A pointer from a table may lead to any tensor whose address was taken.

        One that leads elsewhere may be right too, as from a table that an earlier call made. That ends the checks.
        """
        pointers = original(*args)
        if self._ranges is not None and not self._has_read_a_table:
            self._ranges |= self._ranges_of(self._addressed)
            self._has_read_a_table = True
        if self._count_outside(pointers.data[pointers.data != 0], width=1):
            self._ranges = None
        return pointers

    def _count_outside(self, addresses: np.ndarray, width: int) -> int:
        if not addresses.size or self._ranges is None:
            return 0
        low, high = int(addresses.min()), int(addresses.max()) + width
        if any(first <= low and high <= end for first, end in self._ranges):
            return 0
        inside = np.zeros(addresses.shape, bool)  # One access may pick among several tensors.
        for first, end in self._ranges:
            inside |= (addresses >= first) & (addresses + width <= end)
        return int((~inside).sum())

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
        if count := self._count_outside(addresses, width=max(1, pointers.get_element_ty().primitive_bitwidth // 8)):
            program = tuple(stock.interpreter_builder.grid_idx)
            raise OutOfBounds(f"{self._kernel}, program {program}: {verb} {count} element(s) outside its tensors")


@proven("check the interpreter's memory accesses", _holds)
def checked_accesses(allowed: Mapping[int, AddressRange]) -> Iterator[None]:
    """Raise on any access outside the storages of a launch's arguments, and of the tensors that its tables name.

    `allowed` maps a storage's address to the range in it that may be touched: an input without its guard bands.
    """
    bounds = _Bounds(allowed)
    with Patches() as patches:
        patches.wrap(Tensor, "data_ptr", bounds.address_of)
        patches.wrap(GridExecutor, "__call__", bounds.launch)
        patches.wrap(InterpreterBuilder, "create_masked_load", bounds.checking("loads", pointers_at=0, mask_at=1))
        patches.wrap(InterpreterBuilder, "create_masked_store", bounds.checking("stores", pointers_at=0, mask_at=2))
        patches.wrap(InterpreterBuilder, "create_atomic_rmw", bounds.checking("updates", pointers_at=1, mask_at=3))
        patches.wrap(InterpreterBuilder, "create_atomic_cas", bounds.checking("updates", pointers_at=0, mask_at=None))
        patches.wrap(InterpreterBuilder, "create_int_to_ptr", bounds.from_integer)
        yield
