"""`patch(model)`: put the kernels into a transformers or PEFT model. Each kind of layer has a patcher, in a file.

Patchers import transformers and peft inside their functions only.
"""

import logging
import warnings

from torch import nn

from . import experts, kimi_linear
from .findings import Finding, Patcher, PatchReport
from .other_layers import other_layers

__all__ = ["Finding", "PatchReport", "patch"]

PATCHERS: tuple[Patcher, ...] = (experts.find, kimi_linear.find)


def patch(model: nn.Module) -> PatchReport:
    """Make a model run kerntwin's kernels wherever they compute the same function. Its state dict keeps its keys.

    Each replacement is first proven on a small probe, against the layer's own code. The probe runs on the CPU, on
    weights of its own: the model may be on any device, and its weights, gradients and random streams stay as they are.

    Args:
        model: a transformers model, with or without PEFT's adapters. It is changed in place.

    Returns:
        What was replaced, and every MoE or linear attention layer that was left, with the reason. A layer that is left
        also gives a warning.

    Raises:
        ValueError: if nothing can be replaced. The message has each reason, and the model is unchanged.

    Example:
        >>> print(torch_impl.patch(model))
        Replaced model.layers.0.mlp.experts and 47 more: moe_lora, with no adapter
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    findings = [finding for patcher in PATCHERS for finding in patcher(model)]
    findings += other_layers(model, known={finding.module for finding in findings})
    report = PatchReport(
        replaced={finding.module: finding.note for finding in findings if finding.apply},
        left={finding.module: finding.note for finding in findings if not finding.apply},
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
