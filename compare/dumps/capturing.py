"""Getting a dump out of a training run. This needs torch only."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files import check_writable
from .reading import save_dump


def _cotangent_names(arguments: Collection[str]) -> tuple[str, ...]:
    """Of the ops with a backward, as `replay` names them."""
    return ("dy",) if "expert_ids" in arguments else ("do", "dfinal_state")


def _is_plain(x: Any) -> bool:
    """Whether a dump can hold this argument as it is."""
    numbers = isinstance(x, tuple | list) and all(isinstance(each, int | float) for each in x)
    return numbers or x is None or isinstance(x, int | float | str)


def _by_name(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, x in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= x
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}{i}": item for i, item in enumerate(x)}
        else:
            named[name] = x
    return named


def capture(kernel: Callable[..., Any], path: str | Path) -> Callable[..., Any]:
    """`kernel`, which now saves its inputs the first time that an output or a gradient is NaN or infinite.

    Until then, each call copies its inputs and waits for the GPU. The run goes on afterwards, and an existing file is
    never overwritten: the wrapper's `saved` attribute has the path that was used.
    """
    check_writable(path)
    signature = inspect.signature(kernel)

    def save(what: str, entries: dict[str, Any]) -> None:
        wanted = Path(path)
        names = (wanted.with_stem(f"{wanted.stem}-{n}") if n else wanted for n in itertools.count())
        wrapped.saved = free = next(name for name in names if not name.exists())  # type: ignore[attr-defined]
        try:
            save_dump(free, entries)
        except (OSError, RuntimeError) as error:  # A full disk must not end the training run as well.
            warnings.warn(f"{what} is not finite, and {free} could not be written: {error}", stacklevel=3)
        else:
            warnings.warn(f"{what} is not finite. To learn why, run: kerntwin replay {free}", stacklevel=3)

    @functools.wraps(kernel)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if wrapped.saved:  # type: ignore[attr-defined]
            return kernel(*args, **kwargs)
        named = _by_name(signature, args, kwargs)
        entries = {name: x.detach().clone() for name, x in named.items() if isinstance(x, Tensor)}
        if device := next((x.device.type for x in entries.values()), None):
            entries |= {"autocast": str(torch.get_autocast_dtype(device))} if torch.is_autocast_enabled(device) else {}  # type: ignore[dict-item]
        entries |= {name: x for name, x in named.items() if _is_plain(x)}
        if "recurrent_kda" in getattr(kernel, "__name__", ""):  # The two KDA ops cannot be told apart by arguments.
            entries["op"] = "kda_recurrent"  # type: ignore[assignment]

        def check_gradient(gradient: Tensor | None) -> None:
            if gradient is not None and not wrapped.saved and not gradient.isfinite().all():  # type: ignore[attr-defined]
                save("A gradient", entries)

        def watched(x: Any) -> Any:
            if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
                x = x.view_as(x)  # Its hook then sees what this call alone passes back.
                x.register_hook(check_gradient)
            return x

        def keep(name: str, cotangent: Tensor | None) -> None:
            if cotangent is not None:
                entries[name] = cotangent.detach().clone()

        result = kernel(*map(watched, args), **{name: watched(x) for name, x in kwargs.items()})
        outputs = [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)]
        if outputs:
            entries["output"] = outputs[0].detach().clone()
        if not all(x.isfinite().all() for x in outputs):
            save("An output", entries)
        for name, x in zip(_cotangent_names(named), outputs, strict=False):
            if x.requires_grad:
                x.register_hook(functools.partial(keep, name))
        return result

    wrapped.saved = None  # type: ignore[attr-defined]
    return wrapped
