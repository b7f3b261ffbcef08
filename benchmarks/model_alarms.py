"""Count `verify_model`'s false alarms: honest changes to small models of many families, with both passes.

python -m benchmarks.model_alarms [--family NAME]... [--change NAME]... [--dtype bf16|fp32]...
"""

import argparse
import copy
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

import compare
from compare.harness.device import choose_device
from compare.report.text import detail

from .small_models import FAMILIES, small_batch, small_model

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def with_sdpa(model: Any) -> Any:
    model.set_attn_implementation("sdpa")
    return model


def with_liger(model: Any) -> Any:
    """Liger also replaces globals of the model's module. They are put back, so that the reference has torch's."""
    from liger_kernel.transformers import monkey_patch

    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        return None
    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    monkey_patch._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    patched = dict(names)
    names.update(before)
    model.register_forward_pre_hook(lambda *call: names.update(patched))
    model.register_forward_hook(lambda *call: names.update(before), always_call=True)
    return model


def with_our_kernels(model: Any) -> Any:
    import torch_impl

    try:
        torch_impl.patch(model)
    except ValueError:  # It has no module that we have a kernel for.
        return None
    return model


CHANGES: dict[str, Callable[[Any], Any]] = {
    "sdpa": with_sdpa,
    "compile": torch.compile,
    "liger": with_liger,
    "patch": with_our_kernels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("family", FAMILIES), ("change", CHANGES), ("dtype", DTYPES)):
        parser.add_argument(f"--{name}", action="append", choices=list(choices))
    parser.add_argument("--seed", type=int, default=0)
    asked, device = parser.parse_args(), choose_device("auto")
    counts: Counter[int] = Counter()
    for family, dtype in itertools.product(asked.family or FAMILIES, asked.dtype or DTYPES):
        reference = small_model(family, DTYPES[dtype], asked.seed).to(device)
        tokens = small_batch(seed=asked.seed).to(device)
        for change in asked.change or CHANGES:
            if (model := CHANGES[change](copy.deepcopy(reference))) is None:
                continue
            report = compare.verify_model(model, reference, (tokens,), {"labels": tokens}, backward=True)
            counts[report.exit_status] += 1
            used = max(row.budget_used or 0 for row in report.rows if row.status != "info")
            verdict = {0: "pass", 1: "FAIL", 3: "NOT JUDGED"}[report.exit_status]
            print(f"{family} {dtype} {change}: {verdict}, {used:.0%} of a budget, {report.seconds:.0f} s", flush=True)
            for row in [row for row in report.rows if row.status == "fail" or row.unjudged][:4]:
                print(f"    {row.case}: {detail(row)}", flush=True)
    print(f"{counts[0]} passed, {counts[1]} failed, {counts[3]} were not judged whole")


if __name__ == "__main__":
    main()
