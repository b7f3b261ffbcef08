"""Observing a model that torch.compile has a hand in."""

import contextlib
from collections.abc import Iterator

import torch
import torch._dynamo
from torch import nn

_MOST_RECOMPILES = 1024  # Each layer may be compiled anew, as it is no longer part of one graph.
IN_PIECES = (
    "The model is compiled, and the hooks cut its graph at each module's boundary. So each module was judged as it "
    "compiles alone, and only the results at the end come from the model as you compiled it."
)
UNCOMPILED = (
    "The model's graph may not be cut, so its modules were judged uncompiled, and only the results at the end come "
    "from the model as you compiled it. To judge each module compiled, leave out fullgraph=True."
)


def is_compiled(model: nn.Module) -> bool:
    """Return whether compiled code calls any of its modules. Without a new compile, such code would skip the hooks."""
    return any(
        isinstance(module, torch._dynamo.OptimizedModule)
        or module._compiled_call_impl is not None
        or (hasattr(module.forward, "_torchdynamo_orig_callable") and any(module.children()))
        for module in model.modules()
    )


@contextlib.contextmanager
def compiled_anew() -> Iterator[None]:
    """Neither the graphs from before nor those with the hooks may be used for the other purpose."""
    torch.compiler.reset()
    try:
        with torch._dynamo.config.patch(recompile_limit=_MOST_RECOMPILES, accumulated_recompile_limit=_MOST_RECOMPILES):
            yield
    finally:
        torch.compiler.reset()
