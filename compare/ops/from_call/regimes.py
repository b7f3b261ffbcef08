"""Harder values for a call's own shapes. Nothing says what its tensors mean, so their values and names must tell."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ..regimes import with_special_rows

_LOG_DECAYS = ("g", "gk", "gv", "decay", "log_decay", "log_alpha")
_MOST_IN_FP16 = 2.0**7  # Its square still fits.


def _is_data(x: Tensor) -> bool:
    """Whole numbers and infinities are masks, counts or scales."""
    return (
        x.is_floating_point()
        and x.element_size() > 1
        and x.ndim > 0
        and bool(x.isfinite().all() & (x != x.round()).any())
    )


def _repeated_rows(x: Tensor) -> Tensor:
    return 0.98 * x.reshape(-1, x.shape[-1])[0] + 0.02 * x


_OF_SIGNED_VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "large": lambda x: 8 * x,
    "small": lambda x: x / 1024,
    "offset": lambda x: x + 4 * x.abs().mean(),
    "zero-rows": lambda x: with_special_rows(x.reshape(-1, x.shape[-1]).clone(), "zero-rows", 0).view(x.shape),
    "outliers": lambda x: with_special_rows(x.reshape(-1, x.shape[-1]).clone(), "outliers", 0).view(x.shape),
    "repeated-rows": _repeated_rows,
    "repeated-unit-rows": lambda x: torch.nn.functional.normalize(_repeated_rows(x), dim=-1),
}
_MEAN_DECAYS = {"fast-decay": 2.5, "slow-decay": 0.002}


def regimes(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each regime's name, and the tensors that it changes. One that has a single sign keeps its range."""
    data = {path: x.detach().float() for path, x in tensors.items() if _is_data(x)}
    decays = {path: x for path, x in data.items() if path in _LOG_DECAYS or x.max() <= 0}
    signed = {path: x for path, x in data.items() if path not in decays and x.min() < 0}
    others = {path: x for path, x in data.items() if path not in decays | signed}
    changes = {name: {path: change(x) for path, x in signed.items()} for name, change in _OF_SIGNED_VALUES.items()}
    if not signed:  # Positive inputs alone, as `torch.rand` gives, hide all that concerns signs and sizes.
        changes = {
            name: {path: _OF_SIGNED_VALUES[name](x) for path, x in others.items()} for name in ("large", "small")
        }
        changes["centred"] = {path: 8 * (x - x.mean()) for path, x in others.items()}
    for name, mean in _MEAN_DECAYS.items():
        changes[name] = {path: -mean * x.abs() / x.abs().mean() for path, x in decays.items()}
    for name, changed in changes.items():
        narrow = [x for path, x in changed.items() if tensors[path].dtype is torch.float16]
        if changed and all(x.abs().max() <= _MOST_IN_FP16 for x in narrow):
            yield name, {path: torch.empty_like(tensors[path]).copy_(x) for path, x in changed.items()}
