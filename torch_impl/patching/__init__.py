"""`patch(model)`: put the kernels into a transformers or PEFT model. Each kind of module has a patcher, in a file.

Patchers import transformers and peft inside their functions only.
"""

import logging
import warnings

from torch import nn

from . import experts, kimi_linear
from .findings import Finding, Patcher, PatchReport

__all__ = ["Finding", "PatchReport", "patch"]

PATCHERS: tuple[Patcher, ...] = (experts.find, kimi_linear.find)


def patch(model: nn.Module) -> PatchReport:
    """Make `model` run kerntwin's kernels wherever they compute the same function. Its state dict keeps its keys.

    Returns what was replaced and what was left, and why: print it. A module that is left also gives a warning.

    Raises:
        ValueError: if nothing can be replaced. The message has each reason, and the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    findings = [finding for patcher in PATCHERS for finding in patcher(model)]
    report = PatchReport(
        replaced={x.module: x.note for x in findings if x.apply},
        left={x.module: x.note for x in findings if not x.apply},
    )
    if not report.replaced:
        why = str(report) or "It has no module of a kind that kerntwin has a kernel for."
        raise ValueError(f"model: nothing in this {type(model).__name__} can be replaced.\n{why}")
    for finding in findings:
        if finding.apply:
            finding.apply()
    if report.left:
        warnings.warn(f"kerntwin left some modules as they were.\n{report}", stacklevel=2)
    logging.getLogger("kerntwin").info("%s", report)
    return report
