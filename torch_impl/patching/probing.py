"""Proving a replacement: the layer's own code and the kernel's maths must agree on a small probe.

The kernels themselves cannot run here, since a model is often patched before it is on a GPU. So a probe has each
kernel's maths in plain torch, in `plain.py`. The gate holds the kernels to the same maths.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Results = Mapping[str, Tensor]  # by a name that a report can show


def difference(own: Callable[[], Results], ours: Callable[[], Results], tolerance: float) -> str | None:
    """Run both sides of a probe, and say how they differ. Give None if they agree.

    Each side starts from the same seed on the CPU, so it draws the same inputs. The user's random streams are restored.
    """
    try:
        expected, got = _isolated(own), _isolated(ours)
    except Exception as error:  # It is someone else's code that runs, on inputs that it may not take.
        return f"it could not be probed ({type(error).__name__}: {str(error).partition(chr(10))[0][:120]})"
    for name in {**expected, **got}:
        if name not in expected or name not in got or expected[name].shape != got[name].shape:
            return f"on a probe, its own code and the kernel do not give the same {name}"
        truth = expected[name].double()
        if not (got[name] - truth).norm() <= tolerance * truth.norm():
            return f"on a probe, its own code and the kernel differ in the {name}"
    return None


def _isolated(side: Callable[[], Results]) -> Results:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        with torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            return {name: x.detach() for name, x in side().items()}


def gradients(outputs: list[Tensor], inputs: Mapping[str, Tensor]) -> Results:
    """Give the gradient of a fixed mixture of the outputs, for each of the inputs that has one."""
    loss = sum((x.flatten() * torch.arange(x.numel()).cos()).sum() for x in outputs)
    found = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)  # type: ignore[arg-type]
    return {f"gradient of {name}": x for name, x in zip(inputs, found, strict=True) if x is not None}
