"""A failing module's call as a dump."""

from pathlib import Path

import torch

from ..dumps.describing import entries_of
from ..dumps.origin import Origin, Phase
from ..dumps.writing import save_as_new
from ..report.text import detail
from .findings import Finding
from .in_torch import TorchSide
from .in_torch.hooking import modules_of
from .in_torch.repeating import as_saved_call
from .parts import Part


def save_call(model: TorchSide, part: Part, finding: Finding, folder: Path, device: torch.device) -> Path:
    """Write the call that the part belongs to. A mask that only the reference got is in it, so that both can run."""
    call, module = part.call, modules_of(model.module)[part.call.name]
    phase: Phase = "backward" if finding.row.check == "gradients" else "forward"
    origin = Origin(phase, call.kind, call.name, notes=[detail(finding.row)], cause="mismatch")
    saved = as_saved_call(call, part.masks, device)
    totals = Part(list(call.with_descendants())).weight_gradients()
    saved.parameter_gradients = {call.relative(name): x for name, x in totals.items()}
    entries = entries_of(module, saved, origin)
    return save_as_new(folder / f"{call.name.replace('/', '_') or 'model'}.pt", entries)
