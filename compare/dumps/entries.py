"""From a dump's entries to an op's arguments, with a note of each interpretation and errors that say what to pass."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import BadInput
from .index import Index
from .pickles import Skipped
from .scales import MULTIPLIED, dequantised
from .tree import children

Reshape = Callable[[Tensor], Tensor]


def _is_fp8(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize == 1


def is_dense(x: object) -> bool:
    """Tell whether x is a tensor of real numbers in the ordinary layout."""
    return isinstance(x, Tensor) and x.layout == torch.strided and not (x.is_meta or x.is_complex() or x.is_quantized)


def _dense(name: str, x: Any) -> Tensor:
    if isinstance(x, list | tuple | int | float) and not isinstance(x, bool):
        try:
            x = torch.tensor(x)
        except (TypeError, ValueError, RuntimeError):
            pass
    if not is_dense(x):
        got = x.type() if isinstance(x, Tensor) else repr(x) if isinstance(x, Skipped) else type(x).__name__
        raise BadInput(f"{name}: expected a dense real tensor, got {got}")
    return x


class Entries:
    def __init__(
        self,
        entries: Mapping[str, Any],
        spellings: Mapping[str, Sequence[str]] | None = None,
        needs: Collection[str] = (),
    ) -> None:
        """`entries` are by path."""
        self._entries, self._index = entries, Index(entries, spellings or {}, needs)
        self._reshapes: dict[str, list[Reshape]] = {}
        self.used: set[str] = set()  # paths
        self.unscaled: list[str] = []  # the fp8 tensors that were read with no scale
        self.widened: set[str] = set()  # inputs that the op gets broadcast, whose recorded gradients are thus sums
        self.notes: list[str] = []  # what was done to the data, for the report

    def __contains__(self, name: str) -> bool:
        return any(self._entries[path] is not None for path in self._index.candidates(name))

    def is_none(self, name: str) -> bool:
        """Whether the dump says None, which for some options differs from saying nothing."""
        return name not in self and bool(self._index.candidates(name))

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _take(self, name: str, stacked: bool = False) -> list[str]:
        paths = self._index.paths(name, stacked)
        self.used.update(paths)
        if paths and paths[0] not in (name, "output") and self._entries[paths[0]] is not None:
            self.note(f"{paths[0]}{f' to {paths[-1]}' * (len(paths) > 1)} was read as {name}")
        return paths

    def raw(self, name: str) -> Any:
        return next((self._entries[path] for path in self._take(name)), None)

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

    def _at(self, name: str, path: str, stacked: bool) -> Tensor:
        """One entry as a tensor, with its scales applied."""
        x = self._entries[path]
        if stacked and isinstance(x, list | tuple) and children(x):
            self.note(f"{path} is a list, which was stacked")
            x = _stack(name, [self._at(name, f"{path}.{i}", False) for i in range(len(x))])
        x = _dense(name, x)
        stems = (path, path.removesuffix(".weight"))
        scale = next((stem + end for stem in stems for end in MULTIPLIED if stem + end in self._entries), None)
        if scale and x.itemsize == 1:
            self.used.add(scale)
            self.note(f"{name} was multiplied by its scales, {scale.rpartition('.')[2]}")
            return dequantised(name, x, _dense(scale, self._entries[scale]))
        self.unscaled += [path] * _is_fp8(x)
        return x

    def tensor(self, name: str, dtype: torch.dtype | None = None, stacked: bool = False) -> Tensor:
        """In `dtype` if one is given; fp64, which no kernel takes, becomes fp32. With `stacked`, a list will do."""
        if name not in self:
            raise BadInput(f"the dump has no {name}. If it has another name, use --rename THAT={name}.")
        parts = [self._at(name, path, stacked) for path in self._take(name, stacked)]
        x = self.lay_out(name, _stack(name, parts) if len(parts) > 1 else parts[0])
        dtype = dtype or (torch.float32 if x.dtype == torch.float64 else x.dtype)
        if x.dtype == dtype or x.is_floating_point() != dtype.is_floating_point:
            return x
        converted = x.to(dtype)
        if x.element_size() > 1 and x.is_floating_point() and not torch.equal(converted.isfinite(), x.isfinite()):
            raise BadInput(f"{name}: its {x.dtype} values do not fit {dtype}, which the op works in")
        self.note(f"{name} was converted from {x.dtype} to {dtype}")
        return converted

    def dtype(self, name: str) -> torch.dtype | None:
        """As it was saved. That of a list is its first tensor's."""
        x = next((self._entries[path] for path in self._index.candidates(name)), None)
        return getattr(x[0] if isinstance(x, list | tuple) and x else x, "dtype", None)

    def working_dtype(self, name: str) -> torch.dtype:
        """That of the named tensor, unless the call was captured under autocast. bf16 holds every fp8 value."""
        x = self.raw(name)
        dtype = x.dtype if isinstance(x, Tensor) and x.dtype != torch.float64 else torch.float32
        dtype = torch.bfloat16 if _is_fp8(x) else dtype
        return {"torch.bfloat16": torch.bfloat16, "torch.float16": torch.float16}.get(str(self.raw("autocast")), dtype)

    def scalars(self, names: Iterable[str], kind: type) -> dict[str, Any]:
        """Those of the names that the dump has, as `float` or `bool`."""
        found = {}
        for name in names:
            x = self.raw(name)
            x = x.item() if isinstance(x, Tensor) and x.numel() == 1 else x
            if x is None:
                continue
            if not isinstance(x, int | float) or x != x or (kind is bool and x not in (0, 1)):
                got = f"a tensor {list(x.shape)}" if isinstance(x, Tensor) else repr(x)[:100]
                raise BadInput(f"{name}: expected {'true or false' if kind is bool else 'a number'}, got {got}")
            found[name] = kind(x)
        return found

    def unused(self) -> dict[str, Any]:
        """By path, without the containers, and without what says None."""

        def is_used(parts: list[str]) -> bool:
            return any(".".join(parts[:n]) in self.used for n in range(1, len(parts) + 1))

        values = ((path, x) for path, x in self._entries.items() if x is not None and not children(x))
        return {path: x for path, x in values if not is_used(path.split("."))}


def _stack(name: str, parts: list[Tensor]) -> Tensor:
    if len(kinds := {(tuple(x.shape), x.dtype) for x in parts}) > 1:
        raise BadInput(f"{name}: expected its parts to be alike, got {', '.join(sorted(map(str, kinds))[:2])}")
    return torch.stack(parts)
