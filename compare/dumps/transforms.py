"""Telling a real call from one that torch only traces or transforms. `capture` and `watch` leave the second alone."""

import torch
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

_TRACING_MODES = tuple(getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL"))


def is_transforming() -> bool:
    """Tell whether this code runs under `torch.export`, a `torch.func` transform or forward-mode derivatives."""
    return (
        torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def is_real_call() -> bool:
    """Tell whether tensors have plain values now, and whether an op of ours would stay out of the user's graphs."""
    if is_transforming() or torch.compiler.is_compiling() or torch.jit.is_tracing() or is_fx_symbolic_tracing():
        return False
    if any(torch._C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def in_backward() -> bool:
    """Tell whether autograd is running this code. A module that is called then is being recomputed for a checkpoint."""
    return torch._C._current_graph_task_id() != -1
