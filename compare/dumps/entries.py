"""From a dump's entries to an op's arguments, with errors that say what to pass."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import BadInput
from .reading import Ambiguous


class Entries:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self.used: set[str] = set()
        self.notes: list[str] = []  # what was done to the data, for the report

    def __contains__(self, name: str) -> bool:
        return self._entries.get(name) is not None

    def is_none(self, name: str) -> bool:
        """Whether the dump says None, which for some options differs from saying nothing."""
        return self._entries.get(name, ...) is None

    def raw(self, name: str) -> Any:
        self.used.add(name)
        x = self._entries.get(name)
        if isinstance(x, Ambiguous):
            raise BadInput(f"{name} could be {' or '.join(x)}: choose one with --rename {x[0]}={name}")
        return x

    def tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """In `dtype` if one is given. fp64, which no kernel takes, becomes fp32."""
        x = self.raw(name)
        if x is None:
            raise BadInput(f"the dump has no {name}. If it has another name, use --rename THAT={name}.")
        if isinstance(x, list | tuple | int | float) and not isinstance(x, bool):
            try:
                x = torch.tensor(x)
            except (TypeError, ValueError, RuntimeError):
                pass
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_meta or x.is_complex() or x.is_quantized:
            raise BadInput(
                f"{name}: expected a dense real tensor, got {x.type() if isinstance(x, Tensor) else type(x).__name__}"
            )
        dtype = dtype or (torch.float32 if x.dtype == torch.float64 else x.dtype)
        if x.dtype == dtype or x.is_floating_point() != dtype.is_floating_point:
            return x
        converted = x.to(dtype)
        if x.element_size() > 1 and x.is_floating_point() and not torch.equal(converted.isfinite(), x.isfinite()):
            raise BadInput(f"{name}: its {x.dtype} values do not fit {dtype}, which the op works in")
        self.notes.append(f"{name} was converted from {x.dtype} to {dtype}")
        return converted

    def working_dtype(self, name: str) -> torch.dtype:
        """That of the named tensor, unless the call was captured under autocast."""
        x = self.raw(name)
        dtype = x.dtype if isinstance(x, Tensor) and x.dtype != torch.float64 else torch.float32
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
                got = f"a tensor {list(x.shape)}" if isinstance(x, Tensor) else repr(x)[:60]
                raise BadInput(f"{name}: expected {'true or false' if kind is bool else 'a number'}, got {got}")
            found[name] = kind(x)
        return found
