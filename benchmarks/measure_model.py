"""Hold the traced rounding model to the marked one: judge our own kernels with their references' marks ignored.

`python -m benchmarks.measure_model [OP...]` gives each op and model a process of its own,
and no cache. It prints how the two spreads compare, and what each model costs.
"""

import dataclasses
import functools
import inspect
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from compare.row import Row

if TYPE_CHECKING:  # JAX must not be imported before a process has its environment.
    from jax import Array

    from compare import Op
    from jax_ref import Marks


def unmarked(function: Callable[..., object]) -> Callable[..., object]:
    """The same function, with a signature that hides its `marks`."""

    @functools.wraps(function)
    def plain(*args: object, **options: object) -> object:
        return function(*args, **options)

    signature = inspect.signature(function)
    plain.__signature__ = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "marks"])
    return plain


def marked_attention() -> "Op":
    """An op with one case, in which running takes longer than compiling."""
    import jax
    import torch

    from compare import Case, Op
    from jax_ref import EXACT

    def reference(q: "Array", k: "Array", v: "Array", marks: "Marks" = EXACT) -> "Array":
        scores = marks.single(marks.dot("htd,hsd->hts", q, k) / 8)
        return marks.dot("hts,hsd->htd", marks.single(jax.nn.softmax(scores)), v)

    def kernel(*qkv: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*(x.float() for x in qkv)).bfloat16()

    case = Case("T1024", lambda draw: {name: draw.normal(4, 1024, 64) for name in "qkv"}, torch.bfloat16)
    return Op("attention", kernel, reference, [case], differentiable=("q", "k", "v"), fully_marked=True)


def measure(name: str, traced: bool) -> tuple[dict[tuple[str, str], Row], float, float]:
    """Returns the rows by case and tensor, the seconds that the budgets took, and the peak memory in GiB."""
    from compare.harness.device import choose_device, require_backends
    from compare.harness.environment import worker_environment

    device = choose_device("auto")
    os.environ["KERNTWIN_CACHE"] = "0"
    os.environ.update(worker_environment(device))
    from compare.checks.runner import exam_for, examine
    from compare.ops import OPS

    require_backends(device)
    op, rows, seconds = OPS.get(name) or marked_attention(), {}, 0.0
    if traced:
        form = op.kernel_form and unmarked(op.kernel_form)
        op = dataclasses.replace(op, reference=unmarked(op.reference), kernel_form=form, fully_marked=False)
    for case in (dataclasses.replace(case, checks=()) for case in op.cases if case.quick):
        exam, start = exam_for(op, case, device, 0), time.process_time()
        assert exam.trial.oracle.budgets
        seconds += time.process_time() - start
        rows |= {(case.name, row.tensor): row for row in examine(exam) if row.check in ("accuracy", "gradients")}
    return rows, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(names: Sequence[str]) -> None:
    for name in names:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (marked, *cost), (traced, *its_cost) = (pool.apply(measure, (name, x)) for x in (False, True))
        both = [key for key in marked if marked[key].relative_spread and traced[key].relative_spread]
        ratios = sorted(traced[key].relative_spread / marked[key].relative_spread for key in both)
        print(
            f"{name}: {len(traced)} tensors; traced spread over marked: median {statistics.median(ratios):.2f}, from "
            f"{ratios[0]:.2f} to {ratios[-1]:.3g}; {sum(row.precision == 'eager' for row in traced.values())} eager; "
            f"CPU seconds {cost[0]:.1f} marked, {its_cost[0]:.1f} traced; GiB {cost[1]:.2f}, {its_cost[1]:.2f}"
        )
        sys.stdout.flush()
        for key, row in traced.items():
            if row.status != "pass":
                print(f"  {row.status} {key}: {row.budget_used}, {row.explanation or row.reason}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["kda_recurrent", "kda_chunk", "solve_tril", "moe_lora", "attention"])
