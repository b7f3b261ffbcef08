"""An observed call in the form in which it can be saved, or made again."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...declare import tree
from ...dumps.calls import Call
from ...dumps.tensors import tensors_in
from ..calls import RETURNED, ModuleCall


def as_saved_call(call: ModuleCall, masks: Mapping[str, Tensor], device: torch.device) -> Call:
    """`masks` stand in for the arguments of their names, which the model got as None."""
    named = {name: masks.get(name, x) for name, x in call.given.nested.items()}
    trained = {path for path, seen in call.given.tensors.items() if seen.requires_grad}
    tensors = {
        path: x.detach().to(device).requires_grad_(path in trained) for path, x in tree.tensors_in(named).items()
    }
    arguments = list(tree.replaced(named, tensors).items())
    saved = Call(
        tuple(x for _, x in arguments[: call.positional]),
        dict(arguments[call.positional :]),
        call.given.random_state,
        {device.type: call.autocast} if call.autocast else {},
        result=call.made.nested[RETURNED],
    )
    positions = {id(x): position for position, x in enumerate(tensors_in((saved.args, saved.kwargs)))}
    gradients = {path: call.given.tensors[path].gradient for path in trained & tensors.keys()}
    saved.gradients = {positions[id(tensors[path])]: x for path, x in gradients.items() if x is not None}
    cotangents = {id(seen.value): seen.cotangent for seen in call.made.tensors.values() if seen.cotangent is not None}
    saved.cotangents = {i: cotangents[id(x)] for i, x in enumerate(saved.outputs) if id(x) in cotangents}
    return saved
