"""Copying the numbers out of someone's state, in whatever form it keeps them."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import keystr, tree_leaves_with_path

from ...harness.poison import never_written


def _wraps_others(x: Tensor) -> bool:
    """Whether it is a tensor subclass that has no memory of its own, as a quantised state is."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _parts(x: object) -> dict[str, object]:
    """What a wrapping tensor or a dataclass holds. Anything else has no parts."""
    if isinstance(x, Tensor) and hasattr(x, "__tensor_flatten__"):
        return {name: getattr(x, name) for name in x.__tensor_flatten__()[0]}
    if isinstance(x, Tensor):
        return {name: part for name, part in vars(x).items() if isinstance(part, Tensor)}
    if dataclasses.is_dataclass(x):
        return {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
    return {}


def tensors_in(tree: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The plain, dense tensors in a state, each with its path."""
    for path, x in tree_leaves_with_path(tree):
        name = prefix + ".".join(keystr((key,)).strip("[]'.") for key in path)
        if isinstance(x, Tensor) and not _wraps_others(x):
            if x.layout == torch.strided:
                yield name, x.detach().as_subclass(Tensor)
        elif parts := _parts(x):
            yield from tensors_in(parts, f"{name}.")


def in_fp64(x: Tensor) -> Tensor:
    """A copy on the host. It has zeros for memory that was never written, such as the spare part of a workspace."""
    copy = x.to("cpu", torch.float64, copy=True)
    return copy.masked_fill_(never_written(x).cpu(), 0) if copy.isnan().any() else copy


def snapshot(optimizer: Optimizer, param: Tensor) -> dict[str, Tensor]:
    """Copy the floating-point tensors that the optimizer keeps for a parameter."""
    state = getattr(optimizer, "state", None)
    if not isinstance(state, Mapping):
        return {}
    return {name: in_fp64(x) for name, x in tensors_in(dict(state.get(param, {}))) if x.is_floating_point()}
