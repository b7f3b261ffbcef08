"""A dump that does not say which layout it has. If the usual one makes no sense of it, another may."""

from collections.abc import Callable, Mapping
from typing import Any

from ...declare import Op
from ...dumps.subject import Subject
from ...errors import BadInput
from .diagnose import Replayed
from .recorded import check_shapes, recorded_results


def _explains(subject: Subject, device: str) -> bool:
    """Whether the recorded outputs are right wherever they are finite."""
    trial = Replayed(subject.op, subject._replace(cotangents={}).case("layout"), device, 0, share=True)
    check_shapes(subject._replace(cotangents={}), trial)
    verdicts = []
    results = recorded_results(subject, trial)
    named = [label for label in results if label in subject.recorded]
    for label in named or results:
        name, got = next(iter(results[label].items()))
        truth, got = trial.oracle.truths[name], got.to(device)
        if got.isfinite().any() and truth.isfinite().all():
            verdicts.append(trial.oracle.judge(name, got.where(got.isfinite(), truth.to(got.dtype))).status)
    return "pass" in verdicts and "fail" not in verdicts


def other_layout(
    op: Op,
    read: Callable[[Mapping[str, Any]], Subject],
    stated: Callable[[str], bool],
    usual: Subject | None,
    device: str,
) -> tuple[Subject, str] | None:
    """The dump under the first flag that explains it, and a sentence to say so. `usual` is None if it was refused."""
    flags = [flag for flag in (op.replay.layouts if op.replay else ()) if not stated(flag)]
    if not flags or (usual and _explains(usual, device)):
        return None
    for flag in flags:
        try:
            other = read({flag: True})
            if _explains(other, device) if usual else other:
                why = "its recorded output is right" if usual else "its shapes fit"
                return other, f"The dump does not say {flag}=true, but only then {why}, so it was read that way."
        except BadInput:
            continue
    return None
