"""Making a call of the model again: once to find the module at fault, and once to keep what it got and gave."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..calls import Call, apart, copied, outputs_of, repeat, standing_in, tapped
from ..describing import code_name, entries_of
from ..finiteness import is_finite
from ..origin import Origin, Phase, own_rank
from ..tree import tensors_in
from .flags import Flags
from .kernel_calls import KernelCalls
from .probe import Fault, Place, Probe, first_fault, scalars_of


@dataclass(eq=False)
class Pass:
    """One call of the model, or of a part of it that the loop calls itself."""

    name: str
    module: nn.Module
    call: Call
    step: int
    training: bool
    masking: set[str] = field(default_factory=set)  # the modules that made -inf in it


class _Alone(TorchDispatchMode):
    """The other ranks are not repeating this call, so a collective would wait for ever."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"it communicates with other ranks ({func})")
        return func(*args, **(kwargs or {}))


def _own_copy(x: Any) -> Any:
    """Of an object that the call may change, such as a cache."""
    return x if isinstance(x, Tensor) or callable(x) or not hasattr(x, "__dict__") else copy.deepcopy(x)


@contextlib.contextmanager
def _again(each: Pass, call: Call) -> Iterator[Any]:
    """Gives a function that makes the call. Hooks that the block adds to the model go when it ends."""
    args, kwargs = tree_map(_own_copy, (call.args, call.kwargs))
    with standing_in(each.module, apart) as parameters, contextlib.nullcontext() if own_rank() is None else _Alone():
        if each.module.training != each.training:
            each.module.train(each.training)
        yield functools.partial(repeat, each.module, dataclasses.replace(call, args=args, kwargs=kwargs), parameters)


def locate(each: Pass, call: Call, modules: Mapping[str, nn.Module], masking: Collection[str]) -> Fault | None:
    inside = set(each.module.modules())
    bad_loss = not is_finite(call.cotangents)
    with _again(each, dataclasses.replace(call, cotangents={}) if bad_loss else call) as run:
        probe = Probe({name: module for name, module in modules.items() if module in inside})
        outputs = run().outputs
    crossings = probe.drain()
    bad_loss = bad_loss or not is_finite([x for x in outputs if x is not None and x.numel() == 1])
    return first_fault(crossings, Flags(scalars_of(crossings)).values(), masking, bad_loss)


class _Keeper:
    """Keeps one call of one module, and the calls that it makes to the kernel of an op."""

    def __init__(self, module: nn.Module, nth: int) -> None:
        self.call: Call | None = None
        self.kernel_calls = KernelCalls()
        self._left, self._depth = nth, 0
        module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._left, self._depth = self._left - 1, self._depth + bool(self._depth)
        if self._left != -1:
            return None
        self.call, self._depth = Call.beginning(args, kwargs), 1
        passed = tapped((args, kwargs), tensors_in((args, kwargs)), self.call.gradients.__setitem__)
        sys.setprofile(self.kernel_calls)
        return passed

    def _leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        self._depth, closes = max(0, self._depth - 1), self._depth == 1
        if not (closes and self.call):
            return None
        sys.setprofile(None)
        self.call.outputs, cotangents = copied(outputs_of(result)), self.call.cotangents
        return tapped(result, outputs_of(result), lambda i, x: cotangents.update({i: x.clone()}))


def dump_of(each: Pass, call: Call, module: nn.Module, place: Place, phase: Phase, notes: list[str]) -> dict[str, Any]:
    """The entries for the call at `place`, or for its call to an op's kernel if that is where it goes wrong."""
    with _again(each, call if phase == "backward" else dataclasses.replace(call, cotangents={})) as run:
        keeper = _Keeper(module, place.nth)
        try:
            run()
        finally:
            sys.setprofile(None)
        gradients = {name: x.grad for name, x in module.named_parameters() if x.grad is not None}
    if keeper.call is None:
        raise RuntimeError(f"it did not call {place.module} this time")
    origin = Origin(phase, code_name(module), place.module, each.step, notes=notes)
    if found := keeper.kernel_calls.at_fault(phase):
        origin.code = f"{code_name(found.kernel)} in {origin.code}"
        return entries_of(found.kernel, found.call, origin, found.op)
    return entries_of(module, dataclasses.replace(keeper.call, parameter_gradients=gradients), origin)


def dump_of_whole(each: Pass, call: Call, phase: Phase, notes: list[str]) -> dict[str, Any]:
    with torch.no_grad():
        return entries_of(each.module, call, Origin(phase, code_name(each.module), each.name, each.step, notes=notes))
