"""From a dump's entries to an op's arguments, with a note of each interpretation and errors that say what to pass."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..declare.tree import branches
from ..errors import BadInput
from .index import Index
from .paths import Values, members
from .pickles import Skipped
from .scales import SCALE_SUFFIXES, dequantised

Reshape = Callable[[Tensor], Tensor]
AUTOCAST_DTYPES = {"torch.bfloat16": torch.bfloat16, "torch.float16": torch.float16}  # by a dump's `autocast` entry


class Entries:
    """A dump's entries, by the names that an op gives them. It keeps track of which have been read.

    Attributes:
        used: The paths that have been read. A group's path stands for all that it holds.
        unscaled: The paths of the fp8 tensors that were read with no scale.
        widened: The inputs that the op gets broadcast, whose recorded gradients are therefore sums.
        notes: What was done to the data, for the report.
    """

    def __init__(
        self, values: Values, spellings: Mapping[str, Sequence[str]] | None = None, needs: Collection[str] = ()
    ) -> None:
        self._values, self._names = values, set(spellings or ())
        self._reshapes: dict[str, list[Reshape]] = {}
        self.index = Index(values, spellings or {}, needs)
        self.used: set[str] = set()
        self.unscaled: list[str] = []
        self.widened: set[str] = set()
        self.notes: list[str] = []

    def __contains__(self, name: str) -> bool:
        return any(self._values[path] is not None for path in self.index.candidates(name))

    def is_none(self, name: str) -> bool:
        """Tell whether the dump says None, which for some options differs from saying nothing."""
        return name not in self and bool(self.index.candidates(name))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def raw(self, name: str) -> Any:
        """Read an entry as it was saved, or give None if there is none."""
        return next((self._values[path] for path in self._use(name)), None)

    def tensor(self, name: str, dtype: torch.dtype | None = None, stacked: bool = False) -> Tensor:
        """Read a tensor, in `dtype` if one is given. fp64, which no kernel takes, becomes fp32.

        With `stacked`, a list or a numbered series of tensors will do too.
        """
        if name not in self:
            raise BadInput(f"the dump has no {name}. If it has another name, use --rename THAT={name}.")
        parts = [self._scaled_tensor(name, path, stacked) for path in self._use(name, stacked)]
        x = self.lay_out(name, _stack(name, parts) if len(parts) > 1 else parts[0])
        dtype = dtype or (torch.float32 if x.dtype == torch.float64 else x.dtype)
        if x.dtype == dtype or x.is_floating_point() != dtype.is_floating_point:
            return x
        converted = x.to(dtype)
        if x.element_size() > 1 and x.is_floating_point() and not torch.equal(converted.isfinite(), x.isfinite()):
            raise BadInput(f"{name}: its {x.dtype} values do not fit {dtype}, which the op works in")
        self.note(f"{name} was converted from {x.dtype} to {dtype}")
        return converted

    def scalars(self, names: Iterable[str], kind: type[float] | type[bool]) -> dict[str, Any]:
        """Read those of the names that the dump has, each as a float or each as a bool."""
        found = {}
        for name in names:
            x = self.raw(name)
            if isinstance(x, Tensor) and x.numel() == 1:
                x = x.item()
            if x is None:
                continue
            if not isinstance(x, int | float) or x != x or (kind is bool and x not in (0, 1)):
                got = f"a tensor {list(x.shape)}" if isinstance(x, Tensor) else repr(x)[:100]
                raise BadInput(f"{name}: expected {'true or false' if kind is bool else 'a number'}, got {got}")
            found[name] = kind(x)
        return found

    def dtype(self, name: str) -> torch.dtype | None:
        """Give a tensor's dtype as it was saved. That of a list is its first tensor's."""
        x = next((self._values[path] for path in self.index.candidates(name)), None)
        return getattr(x[0] if isinstance(x, list | tuple) and x else x, "dtype", None)

    def working_dtype(self, name: str) -> torch.dtype:
        """Give the dtype that the call ran in: that of the named tensor, unless it was captured under autocast."""
        x, autocast = self.raw(name), AUTOCAST_DTYPES.get(str(self.raw("autocast")))
        if autocast is not None:
            return autocast
        if _is_fp8(x):
            return torch.bfloat16  # It holds every fp8 value.
        return x.dtype if isinstance(x, Tensor) and x.dtype != torch.float64 else torch.float32

    def reshape(self, names: Iterable[str], change: Reshape, note: str) -> None:
        """From now on, give these tensors and their gradients in another layout."""
        for name in names:
            for each in (name, f"d{name}"):
                self._reshapes.setdefault(each, []).append(change)
        self.note(note)

    def lay_out(self, name: str, x: Tensor) -> Tensor:
        """Take x from the dump's layout of the named tensor to the op's."""
        for change in self._reshapes.get(name, ()):
            x = change(x)
        return x

    def unused(self) -> dict[str, object]:
        """Give the entries that have not been read, by path. Groups, and entries that say None, are left out."""
        values = {path: x for path, x in self._values.items() if x is not None and not members(x)}
        return {path: x for path, x in values.items() if self.used.isdisjoint(branches(path))}

    def _use(self, name: str, stacked: bool = False) -> list[str]:
        """Find a name's paths, and count them as used."""
        paths = self.index.paths(name, stacked)
        self.used.update(paths)
        if paths and paths[0] not in (name, "output") and self._values[paths[0]] is not None:
            read = f"{paths[0]} to {paths[-1]}" if len(paths) > 1 else paths[0]
            self.note(f"{read} was read as {name}")
        return paths

    def _scaled_tensor(self, name: str, path: str, stacked: bool) -> Tensor:
        """Read one entry as a tensor, with its scales applied, unless the op takes those as an argument."""
        x = self._values[path]
        if stacked and isinstance(x, list | tuple) and members(x):
            self.note(f"{path} is a list, which was stacked")
            x = _stack(name, [self._scaled_tensor(name, f"{path}.{i}", False) for i in range(len(x))])
        x = _as_dense(name, x)
        scales = [stem + suffix for stem in (path, path.removesuffix(".weight")) for suffix in SCALE_SUFFIXES]
        scale = next((each for each in scales if each in self._values and each not in self._names), None)
        if scale and x.itemsize == 1:
            self.used.add(scale)
            self.note(f"{name} was multiplied by its scales, {scale.rpartition('.')[2]}")
            return dequantised(name, x, _as_dense(scale, self._values[scale]))
        if _is_fp8(x):
            self.unscaled.append(path)
        return x


def is_dense(x: object) -> TypeGuard[Tensor]:
    """Tell whether x is a tensor of real numbers in the ordinary layout."""
    return isinstance(x, Tensor) and x.layout == torch.strided and not (x.is_meta or x.is_complex() or x.is_quantized)


def _is_fp8(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize == 1


def _as_dense(name: str, x: object) -> Tensor:
    if isinstance(x, list | tuple | int | float) and not isinstance(x, bool):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            x = torch.tensor(x)
    if is_dense(x):
        return x
    got = x.type() if isinstance(x, Tensor) else repr(x) if isinstance(x, Skipped) else type(x).__name__
    raise BadInput(f"{name}: expected a dense real tensor, got {got}")


def _stack(name: str, parts: list[Tensor]) -> Tensor:
    if len(kinds := {(tuple(x.shape), x.dtype) for x in parts}) > 1:
        raise BadInput(f"{name}: expected its parts to be alike, got {', '.join(sorted(map(str, kinds))[:2])}")
    return torch.stack(parts)
