"""A dump whose 16-bit tensors were widened before they were saved, as `.float().numpy()` does to bf16."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...checks.function.trial import FunctionTrial
from ...dumps.subject import Subject
from ...errors import BadInput
from .diagnose import Replayed
from .recorded import check_shapes, recorded_results


def in_narrower_dtype(
    subject: Subject, values: Mapping[str, object], read: Callable[[Mapping[str, object]], Subject], device: str
) -> tuple[Subject, str] | None:
    """Read the dump in bf16 or fp16, if a recorded result is wrong as it was saved and the values allow that.

    A narrower dtype brings a larger budget, so the evidence must be whole. The op's inputs keep their values, and each
    wrong result that a 16-bit kernel would have rounded fits that dtype too. An fp32 kernel that is slightly off, or
    that rounds its output, meets only one of the two.

    Args:
        subject: the dump as it was saved.
        values: the dump's entries, by path.
        read: recognises the dump again, with some of its entries replaced.

    Returns:
        The dump in that dtype and a sentence to say so, or None to keep it as it was saved.
    """
    for dtype in (torch.bfloat16, torch.float16):  # Values that fit both came from bf16, which has fewer digits.
        narrowed = {path: x.to(dtype) for path, x in values.items() if isinstance(x, Tensor) and _fits(x, dtype)}
        if not narrowed:
            continue
        try:
            narrow = read(narrowed)
        except BadInput:  # The op does not take this dtype.
            continue
        if narrow.case("dtype").dtype != dtype or not _same_inputs(subject, narrow):
            continue
        wrong = _wrong_results(subject, device)
        if not wrong:
            return None
        trial = _trial(narrow, device)
        results = recorded_results(narrow, trial)
        if all(_is_rounded(results[label], trial) for label in wrong if label in results):
            return narrow, f"The dump's values fit {dtype}, though they were saved wider, so it was read as that."
    return None


def _fits(x: Tensor, dtype: torch.dtype) -> bool:
    is_wide = x.dtype in (torch.float32, torch.float64) and x.layout == torch.strided and not x.is_meta
    return is_wide and _same_values(x, x.to(dtype))


def _same_values(x: Tensor, y: Tensor) -> bool:
    return torch.allclose(x, y.to(x.dtype), rtol=0, atol=0, equal_nan=True)


def _same_inputs(wide: Subject, narrow: Subject) -> bool:
    """An op converts its other inputs to the dtype of its first, whether or not they fit."""
    tensors = {name: x for name, x in wide.inputs.items() if isinstance(x, Tensor)}
    return all(_same_values(x, narrow.inputs[name]) for name, x in tensors.items())


def _trial(subject: Subject, device: str) -> FunctionTrial:
    trial = Replayed(subject.op, subject.case("dtype"), device, 0, share=True)
    check_shapes(subject, trial)
    return trial


def _wrong_results(subject: Subject, device: str) -> list[str]:
    trial = _trial(subject, device)
    return [
        label
        for label, candidates in recorded_results(subject, trial).items()
        if all(trial.oracle.judge(name, x.to(device)).status == "fail" for name, x in candidates.items())
    ]


def _is_rounded(candidates: Mapping[str, Tensor], trial: FunctionTrial) -> bool:
    """Tell whether a recorded tensor is no wider than the kernel would give it."""
    return any(x.itemsize <= trial.oracle.slots[name].dtype.itemsize for name, x in candidates.items())
