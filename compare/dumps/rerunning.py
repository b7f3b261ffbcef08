"""Making a recorded call again, without disturbing the training run that it came from."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from .calls import Call, RandomState, copied, outputs_of
from .tensors import map_tensors, tensors_in

Result = TypeVar("Result")
_THREAD_NAME = "kerntwin rerun"


def rerun(function: Callable[..., object], call: Call, parameters: dict[str, Tensor] | None = None) -> Call:
    """Make the call again, with its backward if it has cotangents, and give it back with the new results.

    For a module, `parameters` are the stand-ins that `standing_in` gave it.
    """
    leaves = copied((call.args, call.kwargs))
    differentiable = [x for x in tensors_in(leaves) if x.requires_grad]
    random_state = RandomState.now()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.with_grad))
            for device_type, dtype in call.autocast.items():
                stack.enter_context(torch.autocast(device_type, dtype))
            (call.random_state or random_state).restore()
            args, kwargs = map_tensors(Tensor.clone, leaves)  # The call may overwrite its inputs, but not a leaf.
            result = function(*args, **kwargs)
        outputs, kept_result = outputs_of(result), copied(result)
        roots = {i: x for i, x in enumerate(outputs) if i in call.cotangents and x is not None and x.requires_grad}
        if roots and (differentiable or parameters):
            cotangents = [call.cotangents[i].to(x, copy=True) for i, x in roots.items()]
            # Reentrant checkpointing, which a module may use, refuses `inputs`.
            inputs = differentiable if parameters is None else None
            torch.autograd.backward(list(roots.values()), cotangents, inputs=inputs)
    finally:
        random_state.restore()
    return dataclasses.replace(
        call,
        result=kept_result,
        gradients={i: x.grad for i, x in enumerate(tensors_in(leaves)) if x.grad is not None},
        parameter_gradients={name: x.grad for name, x in (parameters or {}).items() if x.grad is not None},
    )


@contextlib.contextmanager
def standing_in(module: nn.Module, stand_in: Callable[[str, Tensor], Tensor]) -> Iterator[dict[str, Tensor]]:
    """Give the module `stand_in(name, tensor)` for each parameter and buffer, and yield those by name.

    Whatever the module does to its attributes meanwhile is undone.
    """
    attributes = [(each, dict(vars(each))) for each in module.modules()]
    generators = [(x, x.get_state()) for _, own in attributes for x in own.values() if isinstance(x, torch.Generator)]
    named = [*module.named_parameters(), *module.named_buffers()]
    stand_ins = {id(x): stand_in(name, x) for name, x in named}
    try:
        for each, own in attributes:
            vars(each).update({name: copy.copy(x) for name, x in own.items() if type(x) in (list, dict, OrderedDict)})
            for table in (vars(each)["_parameters"], vars(each)["_buffers"]):
                table.update({name: stand_ins[id(x)] for name, x in table.items() if x is not None})
        yield {name: stand_ins[id(x)] for name, x in named}
    finally:
        for each, own in attributes:
            vars(each).update(own)  # Another thread may be in the module, so no attribute is ever missing.
            for name in vars(each).keys() - own.keys():
                del vars(each)[name]
        for generator, state in generators:
            generator.set_state(state)


def detached(name: str, x: Tensor) -> Tensor:
    """Make a stand-in that keeps a rerun from a parameter's gradient and hooks, and from a buffer's values."""
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, nn.Parameter) else x.detach().clone()


def in_rerun_thread(work: Callable[[], Result]) -> Result:
    """Do `work` uncompiled, in a new thread: that has none of the loop's autocast, grad mode or checkpointing hooks."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run() -> Result:
        # The caller may be autograd's own worker, which a backward would wait for in vain.
        with torch.cuda.device(gpu), torch.autograd.set_multithreading_enabled(False):
            with torch.compiler.set_stance("force_eager"):
                result = work()
            if gpu >= 0:
                torch.cuda.synchronize()  # The loop may go on in another stream.
            return result

    if gpu >= 0:
        torch.cuda.synchronize()
    with concurrent.futures.ThreadPoolExecutor(1, _THREAD_NAME) as pool:
        return pool.submit(run).result()


def is_rerunning() -> bool:
    """Tell whether this is a thread of `in_rerun_thread`, whose calls are no part of the training run."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


def loss_scale() -> float:
    """Find the scale of the GradScaler in use, or 1. Nothing leads from a model to it, so this searches the heap."""

    def scales() -> list[float]:
        scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
        return [x.get_scale() for x in scalers if getattr(x, "_scale", None) is not None]

    if scales():
        gc.collect()  # The scaler may be left over from an earlier run.
    return max([*scales(), 1.0])
