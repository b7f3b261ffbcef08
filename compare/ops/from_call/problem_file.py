"""A problem as kernel benchmarks write them: `Model`, `ModelNew`, `get_inputs` and `get_init_inputs`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...declare import Kernel, Op, tree
from ...declare.aliases import moved_to
from ...errors import BadInput, describe, is_out_of_room, origin
from ...harness.device import choose_device
from .declaring import op_from_call

_BYTES_FOR_AN_ELEMENT = 100  # of the inputs, for both sides and the noisy runs
_LARGE = 2**24  # elements. From here on, a case reserves room on the GPU.


def _seeded(make: Callable[[], Any]) -> Any:
    """Benchmarks give two models the same weights by making each from the same seed."""
    torch.manual_seed(0)
    return make()


def _declared(name: str, load: Callable[[str], Any], candidate: Kernel | None) -> Op:
    device, model, candidate = choose_device("auto"), load("Model"), candidate or load("ModelNew")
    settings = _seeded(load("get_init_inputs"))
    reference = _seeded(lambda: model(*settings)).to(device)
    kernel = _seeded(lambda: candidate(*settings)).to(device) if isinstance(candidate, type) else candidate
    are_alike = False
    if isinstance(kernel, nn.Module) and kernel.state_dict().keys() == reference.state_dict().keys():
        are_alike = True
        kernel.load_state_dict(reference.state_dict())
    args = list(_seeded(load("get_inputs")))
    args = tree.replaced(args, moved_to(device, tree.tensors_in(args)))
    op = op_from_call(kernel, reference, args, {}, regimes=True, forward_only=True, pairs_modules=are_alike)
    elements = sum(x.numel() for x in (*tree.tensors_in(args).values(), *reference.parameters()))
    gpu_gib = elements * _BYTES_FOR_AN_ELEMENT / 2**30 if device == "cuda" and elements >= _LARGE else 0
    return dataclasses.replace(op, name=name, cases=[dataclasses.replace(case, gpu_gib=gpu_gib) for case in op.cases])


def op_from_problem_file(path: str, load: Callable[[str], Any], candidate: Kernel | None) -> Op:
    """`load` finds a name in the file. `candidate` is a class or a function to judge in place of its `ModelNew`."""
    if not Path(path).is_file():
        raise BadInput(f"{path}: no such file")
    try:
        with torch.random.fork_rng([]):
            return _declared(Path(path).stem, load, candidate)
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_room(error):
            raise
        raise BadInput(f"{path}: the problem raises {describe(error)} ({origin(error)['location']})") from error
