"""A failing module's call as a dump."""

from pathlib import Path

from torch import Tensor

from ..declare import tree
from ..dumps.calls import Call
from ..dumps.describing import entries_of
from ..dumps.origin import Origin, Phase
from ..dumps.writing import save_as_new
from ..report.text import detail
from .calls import RETURNED
from .findings import Finding
from .in_torch import TorchSide
from .in_torch.hooking import modules_of
from .parts import Part
from .values import places


def save_call(model: TorchSide, part: Part, finding: Finding, folder: Path, device: str) -> Path:
    """Write the call that the part belongs to. A mask that only the reference got is in it, so that both can run."""
    call, module = part.call, modules_of(model.module)[part.call.name]
    named = {name: part.masks.get(name, x) for name, x in call.given.nested.items()}
    for path, x, in_object, _ in places(named):
        if isinstance(x, Tensor) and not in_object and (seen := call.given.tensors.get(path)) and seen.requires_grad:
            named = tree.replaced(named, {path: x.detach().requires_grad_()})
    names = list(named)
    saved = Call(
        tuple(named[name] for name in names[: call.positional]),
        {name: named[name] for name in names[call.positional :]},
        call.given.random_state,
        {device: call.autocast} if call.autocast else {},
        result=call.made.nested[RETURNED],
    )
    gradients = {id(seen.value): seen.cotangent for seen in call.made.tensors.values() if seen.cotangent is not None}
    saved.cotangents = {i: gradients[id(x)] for i, x in enumerate(saved.outputs) if id(x) in gradients}
    phase: Phase = "backward" if finding.row.check == "gradients" else "forward"
    origin = Origin(phase, call.kind, call.name, notes=[detail(finding.row)])
    return save_as_new(folder / f"{call.name or 'model'}.pt", entries_of(module, saved, origin))
