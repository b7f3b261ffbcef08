"""The gate as two functions, for a test or a notebook. The kernel runs in the caller's process."""

from collections.abc import Mapping
from typing import Any

from .commands.in_process import judge_here
from .commands.request import RunRequest, as_pins
from .declare import BaseOp, Kernel
from .harness.device import choose_device
from .report.terminal import as_text
from .result import Report


def verify(
    op: BaseOp | str,
    kernel: Kernel | str | None = None,
    *,
    suite: str = "quick",
    device: str = "auto",
    pattern: str | None = None,
    seed: int = 0,
    strict: bool = False,
    forward_only: bool = False,
    precision: str | None = None,
    where: Mapping[str, object] | None = None,
    ranks: int | None = None,
) -> Report:
    """Judge a kernel on an op's cases, as `kerntwin run` does.

    Args:
        op: An `Op`, what `optimizer_op` returns, or any name that `kerntwin run` takes.
        kernel: The function or optimizer class to judge, or its MODULE:NAME. By default it is the op's own.
        suite: "quick" or "full".
        device: "cuda", "cpu" for Triton's interpreter, or "auto" for a GPU if there is one.
        pattern: Only the case of this name is run, or else those whose name holds it or matches it as a glob.
        seed: With a case's name, it decides that case's inputs.
        strict: Whether the report is not ok if any row could not be judged.
        forward_only: Whether to ask for no gradient, since the kernel has no backward.
        precision: The level that every case declares. "eager" is for a fused kernel that rounds its steps to 16 bits.
        where: Values for some dimensions of the op's `Space`. Only generated cases are then run.
        ranks: Only the sharded cases are run, on this many processes.

    Returns:
        A `Report`. A wrong kernel does not raise, but a wrong declaration or option raises a ValueError.

    Example:
        >>> report = compare.verify("matmul", torch.matmul, pattern="usual-fp32")
        >>> report.ok, report.failures
        (True, [])
    """
    request = RunRequest(
        op,
        kernel,
        device=choose_device(device),
        suite=suite,
        pattern=pattern,
        seed=seed,
        strict=strict,
        forward_only=forward_only,
        precision=precision,
        where=as_pins(where),
        ranks=ranks,
    )
    prepared = request.prepare()
    return judge_here(request, prepared, request.cases(prepared))


def assert_matches(op: BaseOp | str, kernel: Kernel | str | None = None, **options: Any) -> Report:
    """As `verify`, but raise unless the report is ok.

    Args:
        op: As in `verify`.
        kernel: As in `verify`.
        options: The keywords of `verify`.

    Returns:
        The `Report`, if it is ok. Otherwise an AssertionError shows it, and has it as its attribute `report`.

    Example:
        >>> report = compare.assert_matches("matmul", torch.matmul, pattern="usual-fp32")
    """
    __tracebackhide__ = True
    report = verify(op, kernel, **options)
    if not report.ok:
        error = AssertionError(as_text(report))
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report
