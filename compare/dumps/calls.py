"""One call out of a training run: keeping it, and making it again without disturbing the run."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import gc
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .tree import map_tensors, tensors_in


class Streams(NamedTuple):
    """The state of every global source of random numbers. Reading it does not wait for the GPU."""

    cpu: Tensor
    cuda: Tensor | None = None
    python: Any = None
    numpy: Any = None

    @classmethod
    def now(cls) -> "Streams":
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.get_rng_state(), cuda, random.getstate(), np.random.get_state())

    def restore(self) -> None:
        setters: Any = (torch.set_rng_state, torch.cuda.set_rng_state, random.setstate, np.random.set_state)
        for state, put in zip(self, setters, strict=True):
            if state is not None:
                put(state)


def autocast_dtypes() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


def outputs_of(result: Any) -> list[Any]:
    """A flat tuple keeps its Nones, so that each output keeps its position."""
    flat = isinstance(result, tuple | list) and all(x is None or isinstance(x, Tensor) for x in result)
    return list(result) if flat else tensors_in(result)


def copied(data: Any) -> Any:
    return map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), data)


@dataclass
class Call:
    args: tuple[Any, ...]  # copies from before the call
    kwargs: dict[str, Any]
    streams: Streams | None = None
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    with_grad: bool = True
    outputs: list[Any] = field(default_factory=list)
    cotangents: dict[int, Tensor] = field(default_factory=dict)  # by position in `outputs`
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by position among the arguments' tensors
    parameter_gradients: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def beginning(cls, args: Any, kwargs: Any) -> "Call":
        return cls(copied(tuple(args)), copied(kwargs), Streams.now(), autocast_dtypes(), torch.is_grad_enabled())

    def with_cotangents(self, cotangents: dict[int, Tensor], scale: float = 1.0) -> "Call":
        return dataclasses.replace(self, cotangents={i: x / scale for i, x in cotangents.items()})

    @property
    def results(self) -> list[Tensor]:
        return tensors_in((self.outputs, self.gradients, self.parameter_gradients))


class _Tap(torch.autograd.Function):
    """The same memory, under a node of its own. Unlike a view's hook, it survives an in-place op on the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, listen: Callable[[Tensor], None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.listen = listen
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor, None]:
        if gradient[0] is not None:
            ctx.listen(gradient[0].detach())
        return gradient[0], None


def tap(x: Tensor, listen: Callable[[Tensor], None]) -> Tensor:
    """x, whose gradient `listen` gets: only the part of it that comes through the result."""
    return _Tap.apply(x, listen) if x.requires_grad and torch.is_grad_enabled() else x


def tapped(data: Any, places: list[Any], listen: Callable[[int, Tensor], None]) -> Any:
    """`data` with a tap on each tensor. `listen` also gets the tensor's first position in `places`."""
    taps: dict[int, Tensor] = {}
    for i, x in enumerate(places):
        if x is not None and id(x) not in taps:
            taps[id(x)] = tap(x, lambda gradient, i=i: listen(i, gradient))  # type: ignore[misc]
    unchanged = all(taps[id(x)] is x for x in places if x is not None)
    return data if unchanged else map_tensors(lambda x: taps[id(x)], data)


@contextlib.contextmanager
def standing_in(module: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> Iterator[dict[str, Tensor]]:
    """The module on other parameters and buffers, by name. Whatever it does to its attributes is undone."""
    before = [(each, dict(vars(each))) for each in module.modules()]
    generators = [(x, x.get_state()) for _, own in before for x in own.values() if isinstance(x, torch.Generator)]
    named = [*module.named_parameters(), *module.named_buffers()]
    made = {id(x): replace(name, x) for name, x in named}
    try:
        for each, own in before:
            vars(each).update({name: copy.copy(x) for name, x in own.items() if type(x) in (list, dict, OrderedDict)})
            for table in (each._parameters, each._buffers):
                table.update({name: made[id(x)] for name, x in table.items() if x is not None})  # type: ignore[misc]
        yield {name: made[id(x)] for name, x in named}
    finally:
        for each, own in before:
            vars(each).clear()
            vars(each).update(own)
        for generator, state in generators:
            generator.set_state(state)


def apart(name: str, x: Tensor) -> Tensor:
    """A stand-in that reaches neither a parameter's gradient and DDP's hooks, nor a buffer's running statistics."""
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, nn.Parameter) else x.detach().clone()


def repeat(function: Callable[..., Any], call: Call, parameters: dict[str, Tensor] | None = None) -> Call:
    """Make the call again, with its backward if it has cotangents. A module's `parameters` are its stand-ins."""
    leaves = copied((call.args, call.kwargs))
    wanted = [x for x in tensors_in(leaves) if x.requires_grad]
    own = Streams.now()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.with_grad))
            for kind, dtype in call.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            (call.streams or own).restore()
            args, kwargs = map_tensors(Tensor.clone, leaves)  # A leaf may not be overwritten.
            outputs = outputs_of(function(*args, **kwargs))
        kept = [x if x is None else x.detach().clone() for x in outputs]
        live = {i: x.to(outputs[i]) for i, x in call.cotangents.items() if outputs[i].requires_grad}
        if live and (wanted or parameters):  # Reentrant checkpointing, which a module may use, takes no `inputs`.
            only = wanted if parameters is None else None
            torch.autograd.backward([outputs[i] for i in live], [x.clone() for x in live.values()], inputs=only)
    finally:
        own.restore()
    return dataclasses.replace(
        call,
        outputs=kept,
        gradients={i: x.grad for i, x in enumerate(tensors_in(leaves)) if x.grad is not None},
        parameter_gradients={name: x.grad for name, x in (parameters or {}).items() if x.grad is not None},
    )


def aside(work: Callable[[], Any]) -> Any:
    """Do `work` uncompiled, in a new thread: that has none of the loop's autocast, grad mode or checkpointing hooks."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run() -> Any:
        # The caller may be autograd's own worker, which a backward would wait for in vain.
        with torch.cuda.device(gpu), torch.autograd.set_multithreading_enabled(False):
            with torch.compiler.set_stance("force_eager"):
                return work()

    if gpu >= 0:
        torch.cuda.synchronize()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def loss_scale() -> float | None:
    """That of the GradScaler in use. Nothing leads from a model or an optimizer to it, so the heap is searched."""

    def scales() -> list[float]:
        scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
        return [x.get_scale() for x in scalers if getattr(x, "_scale", None) is not None]

    if scales():
        gc.collect()  # It may be left over from an earlier run.
    return max(scales(), default=None)
