"""When a call may skip torch's dispatcher, which costs a `torch.library` op more than its launches do."""

from collections.abc import Sequence
from typing import Any

import torch

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


def unobserved(tensors: Sequence[Any]) -> bool:
    """Return whether these are plain tensors or None, and no compiler, tracer, mode or transform must see the op."""
    return (
        not torch.compiler.is_compiling()
        and _PLAIN.issuperset(map(type, tensors))
        and not tensors[0].is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


def needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and True in [getattr(x, "requires_grad", False) for x in tensors]
