"""Following the calls that a training loop makes to a model, and the backwards that go through them.

Other threads may call the model too, as for evaluation. Only the loop's thread is followed, since a rerun borrows the
model for a moment, and the loop must stand still meanwhile.
"""

import functools
import threading
import weakref
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from ..calls import Args, Call, Kwargs, outputs_of
from ..finiteness import floats_in
from ..gradients import after_backward, tapped
from ..labels import share_of_labels
from ..rerunning import is_rerunning
from ..tensors import tensors_in
from ..transforms import in_backward, is_real_call
from .interception import Proceed, never_compiled
from .modules import module_names, outermost_parts, uncompiled, uses_fsdp
from .probe import Probe


@dataclass(eq=False)
class ModelCall:
    """One call of the model, or of a part of it that the loop calls itself."""

    name: str
    module: nn.Module
    call: Call
    step: int
    training: bool
    is_flagged: bool  # whether every module's results are checked
    is_sampled: bool  # whether their scales are measured
    probe: Probe | None  # for either
    thread: int = field(default_factory=threading.get_ident)
    masking: set[str] = field(default_factory=set)  # the modules that made -inf in it
    unreported_outputs: list[Tensor | None] | None = None  # of a call from a thread that was not yet the loop's
    single_numbers: dict[int, Tensor] = field(default_factory=dict)  # copies of the outputs that may be a loss

    @functools.cached_property
    def batch_size(self) -> Tensor:
        """The elements of the largest argument, times the share of the labels that count."""
        arguments = (self.call.args, self.call.kwargs)
        return share_of_labels(arguments) * max((x.numel() for x in tensors_in(arguments)), default=1)

    def without_probe(self) -> "ModelCall":
        return replace(self, probe=None)


@dataclass(eq=False)
class Backward:
    """One backward, with the cotangents of each call that it went through, in the order of their arrival."""

    cotangents: dict[ModelCall, dict[int, Tensor]] = field(default_factory=dict)


class Listener(Protocol):
    """What a `Follower` reports to."""

    is_on: bool
    steps: int

    def before_forward(self) -> None: ...
    def wants_sample(self) -> bool: ...
    def after_forward(self, model_call: ModelCall, outputs: list[Tensor | None], has_raised: bool = False) -> None: ...
    def after_backward(self, backward: Backward) -> None: ...


class _ThreadState(threading.local):
    open_call: ModelCall | None = None


class Follower:
    """An interceptor that records each outermost call of a model, and reports it to a listener."""

    def __init__(self, model: nn.Module, every_module: bool, listener: Listener) -> None:
        self.names = module_names(model)
        self._outermost = set(outermost_parts(model))
        self._every_module, self._listener = every_module, listener
        self._thread = _ThreadState()
        self._loop_thread, self._has_stepped = threading.get_ident(), False
        # Only autograd's queue holds a backward, so one that raises leaves nothing behind.
        self._backwards: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()
        self._probe_in_backward: Probe | None = None

    def note_step(self) -> None:
        """The thread that steps the optimizer is the loop's. Until one does, it is that of the latest backward."""
        self._loop_thread, self._has_stepped = threading.get_ident(), True

    def needs_graph_break(self, module: nn.Module) -> bool:
        return self._listener.is_on and self._thread.open_call is None and uncompiled(module) in self._outermost

    @never_compiled
    def intercept(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        open_call = self._thread.open_call
        if open_call is not None:
            probe = open_call.probe
            return proceed(module, args, kwargs) if probe is None else probe.intercept(proceed, module, args, kwargs)
        begun = self._begin(module, args, kwargs)
        if begun is None:
            return proceed(module, args, kwargs)
        if isinstance(begun, Probe):
            return begun.intercept(proceed, module, args, kwargs)
        try:
            self._thread.open_call = begun
            result = self.intercept(proceed, module, args, kwargs)
        except Exception:
            self._end(begun, None, has_raised=True)  # A NaN may be why, and the probe has seen where that came from.
            raise
        finally:
            self._thread.open_call = None
        return self._end(begun, result)

    @torch.compiler.disable
    def _begin(self, module: nn.Module, args: Args, kwargs: Kwargs) -> ModelCall | Probe | None:
        """Record an outermost call. For checkpointing's second call of a module, give the probe of the first."""
        if not self._listener.is_on or is_rerunning():
            return None
        if in_backward():
            return self._probe_in_backward
        module = uncompiled(module)
        if module not in self._outermost or not is_real_call():
            return None
        if threading.get_ident() == self._loop_thread:
            self._listener.before_forward()
        elif self._has_stepped or not torch.is_grad_enabled():
            return None
        is_flagged, is_sampled = self._every_module, self._listener.wants_sample()
        probe = Probe(self.names, with_norms=is_sampled) if is_flagged or is_sampled else None
        name, call = self.names[module], Call.beginning(args, kwargs)
        return ModelCall(name, module, call, self._listener.steps, module.training, is_flagged, is_sampled, probe)

    @torch.compiler.disable
    def _end(self, model_call: ModelCall, result: object, has_raised: bool = False) -> object:
        outputs = outputs_of(result)
        for position, x in enumerate(outputs):
            if x is not None and x.requires_grad and x.numel() == 1 and (values := floats_in(x)):
                model_call.single_numbers[position] = values[0].detach().reshape(()).clone()
        if model_call.thread == self._loop_thread:
            self._listener.after_forward(model_call, outputs, has_raised)
        else:
            model_call.unreported_outputs = [None if x is None else x.detach().clone() for x in outputs]
        if not self._listener.is_on:
            return result
        return tapped(result, outputs, functools.partial(self._keep_cotangent, model_call))

    def _keep_cotangent(self, model_call: ModelCall, position: int, cotangent: Tensor) -> None:
        if not self._listener.is_on or not is_real_call():
            return
        if not self._has_stepped:
            self._loop_thread = model_call.thread
        if model_call.unreported_outputs is not None:
            outputs, model_call.unreported_outputs = model_call.unreported_outputs, None
            self._listener.after_forward(model_call, outputs)
        task = torch._C._current_graph_task_id()
        backward = self._backwards.get(task)
        if backward is None:
            backward = self._backwards[task] = Backward()
            end = functools.partial(self._end_backward, backward)
            # FSDP's own callback, which finishes the gradients, is queued after this one. So this queues itself again.
            after_backward(functools.partial(after_backward, end) if any(map(uses_fsdp, self.names)) else end)
        backward.cotangents.setdefault(model_call, {})[position] = cotangent
        self._probe_in_backward = model_call.probe

    def _end_backward(self, backward: Backward) -> None:
        self._probe_in_backward = None
        self._listener.after_backward(backward)
