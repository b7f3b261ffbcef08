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
from ..labels import ALL_IGNORED, is_loss_of_no_labels
from ..origin import Origin, Phase, own_rank
from ..rerunning import rerun
from ..tensors import tensors_in
from .flags import Flags
from .following import ModelCall
from .interception import Proceed, intercepting, never_compiled
from .kernel_calls import KernelCalls
from .modules import is_sharded
from .probe import Crossing, Fault, Place, Probe, first_fault, scalars_of
from .sharded import Traffic, borrowed, defers_gradients, state_as_used


def locate(model_call: ModelCall, call: Call, names: Mapping[nn.Module, str], masking: Collection[str]) -> Fault | None:
    """Rerun `call`, which is the model's call with its cotangents, and find the first fault in it."""
    crossings, outputs = probed(model_call, call if is_finite(call.cotangents) else _forward_only(call), Probe(names))
    return fault_in(crossings, outputs, call, masking)


def probed(
    model_call: ModelCall, call: Call, probe: Probe, traffic: Traffic | None = None
) -> tuple[list[Crossing], list[Tensor | None]]:
    """Rerun `call`, and give its crossings and its outputs. With `traffic`, the other ranks rerun theirs too."""
    with _rerunnable(model_call, call, probe.intercept, together=traffic is not None) as run:
        with traffic or contextlib.nullcontext():
            outputs = run().outputs
    return probe.take_crossings(), outputs


def fault_in(
    crossings: list[Crossing], outputs: list[Tensor | None], call: Call, masking: Collection[str]
) -> Fault | None:
    bad_loss = not is_finite((call.cotangents, [x for x in outputs if x is not None and x.numel() == 1]))
    return first_fault(crossings, Flags(scalars_of(crossings)).values(), masking, bad_loss)


def dump_of_module(
    model_call: ModelCall, call: Call, module: nn.Module, place: Place, phase: Phase, notes: list[str]
) -> dict[str, object]:
    """Rerun `call`, and give the entries for the module's call at `place`, or for the op's kernel that it fails in."""
    recorder = _Recorder(module, place.call_number)
    with _rerunnable(model_call, call if phase == "backward" else _forward_only(call), recorder.intercept) as run:
        run()
        gradients = _gradients_of(module)
    return recorder.entries(Origin(phase, code_name(module), place.module, model_call.step, notes=notes), gradients)


def dump_of_sharded_module(
    model_call: ModelCall, call: Call, module: nn.Module, place: Place, phase: Phase, notes: list[str], is_own: bool
) -> dict[str, object]:
    """As `dump_of_module`, on every rank at once. Only the rank whose fault `is_own` gets entries."""
    recorder = _Recorder(module, place.call_number if is_own else -1)
    call = call if phase == "backward" else _forward_only(call)
    with _rerunnable(model_call, call, recorder.intercept, together=True) as run:
        with state_as_used(module) if is_own else contextlib.nullcontext() as state:
            run()
        gradients = _gradients_of(module)
    if not is_own:
        return {}
    with _NoCollectives():
        origin = Origin(phase, code_name(module), place.module, model_call.step, notes=list(notes))
        return recorder.entries(origin, gradients, state)


def _gradients_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: x.grad for name, x in module.named_parameters() if x.grad is not None}


@torch.no_grad()
def dump_of_model(
    model_call: ModelCall, call: Call, phase: Phase, notes: list[str], state: dict[str, Tensor] | None = None
) -> dict[str, object]:
    """Give the entries for the whole of the model's call. This needs no rerun."""
    origin = Origin(phase, code_name(model_call.module), model_call.name, model_call.step, notes=list(notes))
    entries = entries_of(model_call.module, call, origin, state=state)
    return entries | dataclasses.replace(origin, training=model_call.training).entries()


def _forward_only(call: Call) -> Call:
    return dataclasses.replace(call, cotangents={})


@contextlib.contextmanager
def _rerunnable(
    model_call: ModelCall,
    call: Call,
    intercept: Callable[[Proceed, nn.Module, Args, Kwargs], object],
    together: bool = False,
) -> Iterator[Callable[[], Call]]:
    """Put the model on stand-ins, and yield a function that makes the call with `intercept` around each module."""
    module = model_call.module
    if is_sharded(module) and not together:
        raise RuntimeError("the model is sharded, so the dump has only this rank's part of each parameter")
    if together and defers_gradients(module):
        call = _forward_only(call)
    args, kwargs = tree_map(_copy_if_mutable, (call.args, call.kwargs))
    with contextlib.ExitStack() as stack:
        parameters = stack.enter_context(borrowed(module))
        stack.enter_context(intercepting(_InThisThread(intercept)))
        if own_rank() is not None and not together:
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

    def entries(
        self, origin: Origin, gradients: dict[str, Tensor], state: dict[str, Tensor] | None = None
    ) -> dict[str, object]:
        """Give the entries for the call that was recorded, or for the op's kernel that it fails in."""
        if self.call is None:
            raise RuntimeError(f"it did not call {origin.module} this time")
        if origin.phase == "forward" and is_loss_of_no_labels((self.call.args, self.call.kwargs), self.call.result):
            origin.cause = "ignored_labels"
            origin.notes.insert(0, ALL_IGNORED)
            state = {}  # They have no part in it, and may be a whole model's.
        elif found := self.kernel_calls.at_fault(origin.phase):
            origin.code = f"{code_name(found.kernel)} in {origin.code}"
            return entries_of(found.kernel, found.call, origin, found.op)
        call = dataclasses.replace(self.call, parameter_gradients=gradients)
        return entries_of(self._module, call, origin, state=state)
