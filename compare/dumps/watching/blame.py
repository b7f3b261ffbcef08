"""What to make of trouble in a forward or a backward: whose it is, and which dump shows that."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from ...errors import describe
from ..calls import Call, loss_scale
from ..finiteness import is_finite
from ..origin import Phase, own_rank
from .hunt import Pass, dump_of, dump_of_whole, locate
from .probe import Fault, Place

_ONCE = "It did not happen again when the call was repeated, uncompiled, on the same inputs and random numbers."


class Elsewhere(Exception):
    """This rank's gradients are spoiled, and nothing shows that it made the bad values."""


def blame(
    calls: Sequence[tuple[Pass, Call]],
    phase: Phase,
    seen: Fault | None,
    modules: Mapping[str, nn.Module],
    masking: Collection[str],
) -> dict[str, Any] | None:
    """The entries of a dump, or None for an overflow that GradScaler will skip.

    `calls` are those of the forward or the backward that went wrong. `seen` is the fault that flags on every module
    showed at the time, which counts if it does not repeat.
    """
    scale = (loss_scale() or 1) if phase == "backward" else 1
    outside = [(each, call) for each, call in calls if not is_finite(call.cotangents)]
    notes = [_ONCE]
    for each, call in calls:
        try:
            call = call.with_cotangents(call.cotangents, max(scale, 1))
            if not (fault := locate(each, call, modules, masking)):
                continue
            if scale > 1 and not (fault.is_nan and fault.phase == "backward"):
                return None
            if fault.place is None:
                return dump_of_whole(each, call, "forward", [])
            return dump_of(each, call, modules[fault.place.module], fault.place, fault.phase, [])
        except Exception as error:  # It is the user's code that runs, and training must go on.
            notes = [f"The call could not be repeated: {describe(error)}"]
    if scale > 1:
        return None
    if outside and not is_finite(calls[0][1].cotangents):
        return dump_of_whole(*outside[0], "backward", ["The gradient came in bad, from the code after the model."])
    place = seen.place if seen else _only_spoiled(modules) if phase == "backward" and own_rank() is None else None
    if not seen and phase == "backward" and own_rank() is not None:
        raise Elsewhere
    each, call = calls[0]
    if place:
        each, call = next((x for x in calls if modules[place.module] in set(x[0].module.modules())), calls[0])
        try:
            return dump_of(each, call, modules[place.module], place, phase, notes)
        except Exception:
            notes.append(f"It first showed in {place.module or 'the model itself'}.")
    elif not seen:
        notes.append("With every_module=True, watch names the module all the same.")
    return dump_of_whole(each, call, phase, notes)


def _only_spoiled(modules: Mapping[str, nn.Module]) -> Place | None:
    """The module whose parameters alone have bad gradients, as after a faulty hook on one of them."""
    found = [name for name, x in modules.items() if not is_finite([p.grad for p in x.parameters(recurse=False)])]
    return Place(found[0], 0) if len(found) == 1 else None
