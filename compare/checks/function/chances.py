"""A sampler's draws over many calls, against the chances that its case declares."""

from collections.abc import Iterator

import torch

from ...budget.chances import Draws
from ...budget.distributions import FALSE_ALARMS
from ...row import Kind, Row
from .trial import FunctionTrial

_DRAWS_ON_A_CPU, _DRAWS_ON_A_GPU = 2**13, 2**16
_ELEMENTS_FOR_EACH_DRAW = 2**11  # A kernel that reads more than this for a draw makes that many fewer.
_FEWEST_CALLS, _MOST_CALLS = 16, 1024


def _calls_needed(trial: FunctionTrial, rows: int) -> int:
    draws = _DRAWS_ON_A_CPU if trial.device == "cpu" else _DRAWS_ON_A_GPU
    elements = sum(x.numel() for x in trial.call.tensors.values())
    affordable = draws * _ELEMENTS_FOR_EACH_DRAW // max(elements, 1)
    return max(_FEWEST_CALLS, min(_MOST_CALLS, draws // rows, affordable))


def chances(trial: FunctionTrial) -> Iterator[Row]:
    assert trial.case.chances is not None
    call, (label, *others) = trial.call, trial.oracle.random_labels
    judged = {path: trial.windowed(call.inputs[path], x) for path, x in call.tensors.items()}
    least, most = (x.double() for x in trial.case.chances(call.with_tensors(judged)))
    first = trial.first.results[label]
    if others or first.is_floating_point() or not first.numel():
        raise trial.refuse("with `chances`, expected one random result, which has an integer for each row")
    if least.shape != most.shape or least.shape[:-1] != first.shape:
        shapes = f"{list(least.shape)} and {list(most.shape)}"
        raise trial.refuse(f"expected `chances` to give two tensors of shape {[*first.shape, 'ids']}, got {shapes}")

    with torch.random.fork_rng([] if trial.device == "cpu" else [torch.cuda.current_device()]):
        torch.manual_seed(trial.seed)
        ids = [trial.run().results[label].flatten() for _ in range(_calls_needed(trial, first.numel()))]
    draws = Draws(torch.stack(ids).to(least.device), least.flatten(0, -2), most.flatten(0, -2))
    if impossible := draws.first_impossible():
        reason = "row {} drew the id {}, which has no chance".format(*impossible)
        yield trial.row("distribution", label, "fail", kind=Kind.NOT_EQUAL, reason=reason)
    elif departures := draws.departures():
        reason = f"over {len(ids)} calls, it differs from the reference in {'; in '.join(departures)}"
        yield trial.row("distribution", label, "fail", kind=Kind.OTHER_DISTRIBUTION, reason=reason)
    else:
        reason = f"{len(ids)} calls drew by the right chances. A right kernel fails with a chance of {FALSE_ALARMS:g}."
        yield trial.row("distribution", label, "pass", reason=reason)
