"""Recording the random numbers that a kernel or an optimizer draws through torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..declare.randomness import Distribution, RecordedDraw

_STANDARD: dict[Callable[..., Tensor], Distribution] = {
    torch.randn: "normal",
    torch.randn_like: "normal",
    torch.rand: "uniform",
    torch.rand_like: "uniform",
}
_FORCED_COIN = 1e-3  # A forced coin is multiplied by this, so it says yes to any probability from here up.


def _parameters(args: Sequence[Any], kwargs: Mapping[str, Any], names: tuple[str, str]) -> tuple[Any, Any]:
    """A distribution's two parameters, each a number or a tensor. Their defaults are 0 and 1."""
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return given.get(names[0], 0.0), given.get(names[1], 1.0)


def _standardised(values: Tensor, offset: float | Tensor, scale: float | Tensor) -> Tensor:
    """Undo a shift and a scaling. Where the scale was zero any value would do, and this gives zero."""
    return ((values.double() - offset) / scale).nan_to_num(0, 0, 0).detach()


class DrawRecorder(TorchFunctionMode):
    """While it is active, it appends each normal or uniform tensor that torch draws to `draws`.

    It sees `randn`, `randn_like`, `normal`, `normal_`, `rand`, `rand_like` and `uniform_`, with any generator. It does
    not see what a Triton or CUDA kernel draws.

    Args:
        force_coins: make each single number from `torch.rand` tiny, so that rare events happen.

    Example:
        >>> with DrawRecorder() as recorder:
        ...     optimizer.step()
        >>> [(draw.distribution, draw.values.shape) for draw in recorder.draws]
    """

    def __init__(self, force_coins: bool = False) -> None:
        super().__init__()
        self._force_coins = force_coins
        self.draws: list[RecordedDraw] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _STANDARD:
            if func is torch.rand and self._force_coins and result.numel() == 1:
                result.mul_(_FORCED_COIN)
            self.draws.append(RecordedDraw(_STANDARD[func], result.detach().clone()))
        elif func is torch.normal or func is Tensor.normal_:
            mean, std = _parameters(args if func is torch.normal else args[1:], kwargs, ("mean", "std"))
            self.draws.append(RecordedDraw("normal", _standardised(result, mean, std)))
        elif func is Tensor.uniform_:
            low, high = _parameters(args[1:], kwargs, ("from", "to"))
            self.draws.append(RecordedDraw("uniform", _standardised(result, low, high - low)))
        return result
