"""What to make of trouble in a forward or a backward: whose it is, and which dump shows that."""

from collections.abc import Collection, Mapping, Sequence

from torch import nn

from ...errors import describe
from ..calls import Call
from ..finiteness import is_finite
from ..origin import Phase, own_rank
from ..rerunning import loss_scale
from .findings import Finding
from .following import ModelCall
from .locating import dump_of_model, dump_of_module, locate
from .probe import Fault, Place

DID_NOT_REPEAT = (
    "It did not happen again when the call was repeated, uncompiled, on the same inputs and random numbers."
)
CAME_IN_BAD = "The gradient came in bad, from the code after the model."
USE_EVERY_MODULE = "With every_module=True, watch names the module all the same."


class OtherRanksFault(Exception):
    """This rank's gradients are spoiled, and nothing shows that it made the bad values."""


def blame(
    calls: Sequence[tuple[ModelCall, Call]],
    phase: Phase,
    seen: Fault | None,
    names: Mapping[nn.Module, str],
    masking: Collection[str],
    may_be_old: bool,
) -> Finding | None:
    """Find the module at fault. Give None for an overflow that GradScaler will skip.

    Args:
        calls: the model's calls in the forward or the backward that went wrong, each also with its cotangents.
        seen: the fault that flags on every module showed at the time. It counts if a rerun shows none.
        masking: the modules that have made -inf in steps that went well.
        may_be_old: whether the gradients may still be bad from an earlier finding.
    """
    modules = {name: module for module, name in names.items()}
    scale = loss_scale() if phase == "backward" else 1
    could_rerun, notes = True, [DID_NOT_REPEAT]
    for model_call, scaled_call in calls:
        try:
            call = scaled_call.with_cotangents(scaled_call.cotangents, scale)
            fault = locate(model_call, call, names, masking)
            if fault is None:
                continue
            if scale > 1 and not (fault.is_nan and fault.phase == "backward"):
                return None
            if fault.place is None:
                return Finding(model_call.name, dump_of_model(model_call, call, "forward", []))
            module = modules[fault.place.module]
            return Finding(fault.place.module, dump_of_module(model_call, call, module, fault.place, fault.phase, []))
        except Exception as error:  # It is the user's code that runs, and training must go on.
            could_rerun, notes = False, [f"The call could not be repeated: {describe(error)}."]
    if scale > 1:
        return None

    model_call, call = calls[0]
    if not is_finite(call.cotangents):
        return Finding(model_call.name, dump_of_model(model_call, call, "backward", [CAME_IN_BAD]))
    if seen:
        return _blame_place(calls, seen.place, phase, modules, notes)
    if may_be_old:
        return None
    if phase == "backward" and own_rank() is not None and (could_rerun or model_call.is_flagged):
        raise OtherRanksFault
    if phase == "backward" and own_rank() is None and (place := _only_bad_gradients(modules)):
        return _blame_place(calls, place, phase, modules, notes)
    notes.append(USE_EVERY_MODULE)
    return _blame_place(calls, None, phase, modules, notes)


def _blame_place(
    calls: Sequence[tuple[ModelCall, Call]],
    place: Place | None,
    phase: Phase,
    modules: Mapping[str, nn.Module],
    notes: list[str],
) -> Finding:
    """Dump the module's call at `place` if a rerun gets there, and else the whole model's call."""
    model_call, call = calls[0]
    if place is None:
        return Finding(model_call.name, dump_of_model(model_call, call, phase, notes))
    module = modules[place.module]
    model_call, call = next((pair for pair in calls if module in pair[0].module.modules()), calls[0])
    try:
        return Finding(place.module, dump_of_module(model_call, call, module, place, phase, notes))
    except Exception:
        notes = [f"It first showed in {place.module or 'the model itself'}.", *notes]
        return Finding(place.module, dump_of_model(model_call, call, phase, notes))


def _only_bad_gradients(modules: Mapping[str, nn.Module]) -> Place | None:
    """Find the module whose parameters alone have bad gradients, as after a faulty hook on one of them."""
    found = [name for name, x in modules.items() if not is_finite([p.grad for p in x.parameters(recurse=False)])]
    return Place(found[0], 0) if len(found) == 1 else None
