"""The results that depend on random draws, judged over many calls against as many calls of the reference."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...budget.distributions import FALSE_ALARMS, Statistic, Statistics, differences, pairs_needed
from ...declare import tree
from ...errors import CannotJudge
from ...harness.caller import Run, TorchCaller
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from .trial import FunctionTrial

_MOST_ELEMENTS = 2**21  # of the random results together. Some dozens of calls are held at once.
_PILOT_CALLS = 64


def _reference_caller(trial: FunctionTrial) -> Callable[[], Run]:
    """The reference runs as a kernel would, in the case's own dtypes."""
    outputs = trial.oracle.outputs

    def in_the_kernels_dtypes(*args: object, **kwargs: object) -> object:
        results = outputs.read(trial.op.reference(*args, **kwargs))
        return tree.replaced(outputs.nesting, {path: x.to(outputs.slots[path].dtype) for path, x in results.items()})

    caller = TorchCaller(trial, outputs, trial.oracle.cotangents, kernel=in_the_kernels_dtypes)

    def call() -> Run:
        try:
            return caller()
        except KernelFailure as failure:
            raise CannotJudge(f"the reference draws random numbers, and cannot be called again: {failure}") from failure

    return call


def distribution(trial: FunctionTrial) -> Iterator[Row]:
    if trial.first.backward_failure:
        yield trial.failure_row("gradients", trial.first.backward_failure)
    labels = [label for label in trial.oracle.random_labels if trial.first.results.get(label, torch.empty(0)).numel()]
    sizes = [trial.first.results[label].numel() for label in labels]
    if sum(sizes) > _MOST_ELEMENTS:
        reason = f"random results are judged only up to {_MOST_ELEMENTS:,} elements: try a smaller input"
        yield from (trial.row("distribution", x, "inconclusive", kind=Kind.TOO_NOISY, reason=reason) for x in labels)
        return

    def sample(call: Callable[[], Run]) -> dict[str, Tensor]:
        run = call()
        if run.backward_failure and not trial.first.backward_failure:
            raise run.backward_failure
        return {label: run.results[label].to(trial.judged_on) for label in labels}

    gradients = {
        label: trial.call.tensors[slot.path] for label, slot in trial.call.gradients.items() if label in labels
    }
    weights = {label: x.to(trial.judged_on) for label, x in (trial.oracle.cotangents | gradients).items()}
    reference, pairs = _reference_caller(trial), pairs_needed(min(sizes, default=0))

    def statistics_of(call: Callable[[], Run]) -> list[list[Statistic]]:
        return [list(statistics.of(sample(call), sample(call))) for _ in range(pairs)]

    with torch.random.fork_rng([] if trial.device == "cpu" else [torch.cuda.current_device()]):
        torch.manual_seed(trial.seed)
        pilot = [sample(reference) for _ in range(max(_PILOT_CALLS, pairs // 4))]
        statistics = Statistics(pilot, trial.case.dtype, weights, list(gradients))
        found = differences(statistics_of(trial.run), statistics_of(reference))
    for label in labels:
        if label in found:
            reason = f"over {2 * pairs} calls, it differs from the reference in {'; in '.join(found[label])}"
            yield trial.row("distribution", label, "fail", kind=Kind.OTHER_DISTRIBUTION, reason=reason)
        else:
            reason = (
                f"{2 * pairs} calls could be the reference's. A right kernel fails with a chance of {FALSE_ALARMS:g}."
            )
            yield trial.row("distribution", label, "pass", reason=reason)
