"""Rerunning a call of the model: once to find the module at fault, and once to record what that module got and gave."""

import contextlib
import copy
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..calls import Args, Call, Kwargs, copied, outputs_of
from ..describing import code_name, entries_of
from ..finiteness import is_finite
from ..gradients import tapped
from ..origin import Origin, Phase, own_rank
from ..rerunning import detached, rerun, standing_in
from ..tensors import tensors_in
from .flags import Flags
from .following import ModelCall
from .interception import Proceed, intercepting, never_compiled
from .kernel_calls import KernelCalls
from .modules import is_sharded
from .probe import Fault, Place, Probe, first_fault, scalars_of


def locate(model_call: ModelCall, call: Call, names: Mapping[nn.Module, str], masking: Collection[str]) -> Fault | None:
    """Rerun `call`, which is the model's call with its cotangents, and find the first fault in it."""
    bad_loss = not is_finite(call.cotangents)
    probe = Probe(names)
    with _rerunnable(model_call, _forward_only(call) if bad_loss else call, probe.intercept) as run:
        outputs = run().outputs
    crossings = probe.take_crossings()
    bad_loss = bad_loss or not is_finite([x for x in outputs if x is not None and x.numel() == 1])
    return first_fault(crossings, Flags(scalars_of(crossings)).values(), masking, bad_loss)


def dump_of_module(
    model_call: ModelCall, call: Call, module: nn.Module, place: Place, phase: Phase, notes: list[str]
) -> dict[str, object]:
    """Rerun `call`, and give the entries for the module's call at `place`, or for the op's kernel that it fails in."""
    recorder = _Recorder(module, place.call_number)
    with _rerunnable(model_call, call if phase == "backward" else _forward_only(call), recorder.intercept) as run:
        run()
        gradients = {name: x.grad for name, x in module.named_parameters() if x.grad is not None}
    if recorder.call is None:
        raise RuntimeError(f"it did not call {place.module} this time")
    origin = Origin(phase, code_name(module), place.module, model_call.step, notes=notes)
    if found := recorder.kernel_calls.at_fault(phase):
        origin.code = f"{code_name(found.kernel)} in {origin.code}"
        return entries_of(found.kernel, found.call, origin, found.op)
    return entries_of(module, dataclasses.replace(recorder.call, parameter_gradients=gradients), origin)


@torch.no_grad()
def dump_of_model(model_call: ModelCall, call: Call, phase: Phase, notes: list[str]) -> dict[str, object]:
    """Give the entries for the whole of the model's call. This needs no rerun."""
    origin = Origin(phase, code_name(model_call.module), model_call.name, model_call.step, notes=notes)
    return entries_of(model_call.module, call, origin)


def _forward_only(call: Call) -> Call:
    return dataclasses.replace(call, cotangents={})


@contextlib.contextmanager
def _rerunnable(
    model_call: ModelCall, call: Call, intercept: Callable[[Proceed, nn.Module, Args, Kwargs], object]
) -> Iterator[Callable[[], Call]]:
    """Put the model on stand-ins, and yield a function that makes the call with `intercept` around each module."""
    module = model_call.module
    if is_sharded(module):
        raise RuntimeError("the model is sharded, so the dump has only this rank's part of each parameter")
    args, kwargs = tree_map(_copy_if_mutable, (call.args, call.kwargs))
    with contextlib.ExitStack() as stack:
        parameters = stack.enter_context(standing_in(module, detached))
        stack.enter_context(intercepting(_InThisThread(intercept)))
        if own_rank() is not None:
            stack.enter_context(_NoCollectives())
        if module.training != model_call.training:
            module.train(model_call.training)
        yield functools.partial(rerun, module, dataclasses.replace(call, args=args, kwargs=kwargs), parameters)


def _copy_if_mutable(x: object) -> object:
    """Copy an object that the call may change, such as a cache."""
    return x if isinstance(x, Tensor) or callable(x) or not hasattr(x, "__dict__") else copy.deepcopy(x)


class _InThisThread:
    """An interceptor that leaves other threads' calls alone."""

    def __init__(self, intercept: Callable[[Proceed, nn.Module, Args, Kwargs], object]) -> None:
        self._intercept, self._thread = intercept, threading.get_ident()

    @never_compiled
    def intercept(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        if threading.get_ident() != self._thread:
            return proceed(module, args, kwargs)
        return self._intercept(proceed, module, args, kwargs)

    def needs_graph_break(self, module: nn.Module) -> bool:
        return False  # A rerun is never compiled.


class _NoCollectives(TorchDispatchMode):
    """The other ranks are not rerunning this call, so a collective would wait for ever."""

    def __torch_dispatch__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if "c10d" in func.namespace:
            raise RuntimeError(f"it communicates with other ranks ({func})")
        return func(*args, **(kwargs or {}))


class _Recorder:
    """Records one call of one module, and the calls that it makes to the kernel of an op."""

    def __init__(self, module: nn.Module, call_number: int) -> None:
        self.call: Call | None = None
        self.kernel_calls = KernelCalls()
        self._module, self._call_number, self._calls_so_far = module, call_number, 0

    def intercept(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        if module is not self._module:
            return proceed(module, args, kwargs)
        self._calls_so_far += 1
        if self._calls_so_far != self._call_number + 1:
            return proceed(module, args, kwargs)
        call = self.call = Call.beginning(args, kwargs)
        args, kwargs = tapped((args, kwargs), tensors_in((args, kwargs)), call.gradients.__setitem__)
        sys.setprofile(self.kernel_calls)
        try:
            result = proceed(module, args, kwargs)
        finally:
            sys.setprofile(None)
        call.result = copied(result)
        return tapped(result, outputs_of(result), lambda position, x: call.cotangents.update({position: x.clone()}))
