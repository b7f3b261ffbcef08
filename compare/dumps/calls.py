"""One call out of a training run: what went in, what came out, and the conditions that it ran under."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .tensors import Data, map_tensors, tensors_in

Args = tuple[object, ...]
Kwargs = dict[str, object]


class RandomState(NamedTuple):
    """The state of every global source of random numbers. Reading it does not wait for the GPU."""

    cpu: Tensor
    cuda: Tensor | None = None
    python: tuple[object, ...] | None = None
    numpy: Any = None  # numpy's own stubs disagree on what `set_state` takes.

    @classmethod
    def now(cls) -> "RandomState":
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.get_rng_state(), cuda, random.getstate(), np.random.get_state())

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)


@contextlib.contextmanager
def random_streams_kept(arguments: object) -> Iterator[None]:
    """Put every global source of random numbers back afterwards, and each generator among these arguments."""
    state = RandomState.now()
    generators = [(x, x.get_state()) for x in tree_leaves(arguments) if isinstance(x, torch.Generator)]
    try:
        yield
    finally:
        state.restore()
        for generator, own in generators:
            generator.set_state(own)


@dataclass
class Call:
    """A call of a function or a module. Its arguments are copies from before the call."""

    args: Args
    kwargs: Kwargs
    random_state: RandomState | None = None
    autocast: dict[str, torch.dtype] = field(default_factory=dict)  # by the type of device
    with_grad: bool = True
    result: object = None  # a copy of what it returned
    cotangents: dict[int, Tensor] = field(default_factory=dict)  # by position in `outputs`
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by position among the arguments' tensors
    parameter_gradients: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def beginning(cls, args: Args, kwargs: Kwargs) -> "Call":
        """Record a call that is about to be made."""
        args, kwargs = tree_map(lambda leaf: leaf, copied((args, kwargs)))  # The call may also append to a list.
        return cls(args, kwargs, RandomState.now(), autocast_dtypes(), torch.is_grad_enabled())

    def with_cotangents(self, cotangents: dict[int, Tensor], loss_scale: float = 1.0) -> "Call":
        return dataclasses.replace(self, cotangents={i: x / loss_scale for i, x in cotangents.items()})

    @property
    def outputs(self) -> list[Tensor | None]:
        return outputs_of(self.result)


def autocast_dtypes() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


def is_flat(result: object) -> bool:
    """Tell whether a result is one tensor, or a tuple or list of nothing but tensors and Nones."""
    items = result if isinstance(result, tuple | list) else [result]
    return all(x is None or isinstance(x, Tensor) for x in items)


def outputs_of(result: object) -> list[Tensor | None]:
    """List a result's tensors. A flat tuple keeps its Nones, so that each output keeps its position."""
    if isinstance(result, tuple | list) and is_flat(result):
        return list(result)
    return list(tensors_in(result))


def copied(data: Data) -> Data:
    """Give `data` with a copy of each tensor, outside autograd's graph."""
    return map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), data)
