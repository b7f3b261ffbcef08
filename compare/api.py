"""The gate as functions, for a test or a notebook. The kernel runs in the caller's process."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .commands.in_process import judge_here
from .commands.request import RunRequest, as_pins
from .declare import BaseOp, Kernel, tree
from .declare.case import Precision, as_names
from .errors import BadInput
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
    checks: str | tuple[str, ...] = (),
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
        precision: The level that every case declares, as in `verify_call`.
        checks: Checks that every case gets beside its own, such as "batch_invariance".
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
        checks=tuple(as_names(checks)),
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
    return _required(verify(op, kernel, **options))


def verify_call(
    kernel: Kernel,
    reference: Kernel,
    args: Sequence[object] | Tensor | str | Path,
    kwargs: Mapping[str, object] | None = None,
    *,
    mask: Tensor | Mapping[str, Tensor] | None = None,
    mutates: str | tuple[str, ...] = (),
    unordered: str | tuple[str, ...] = (),
    output_dtypes: Mapping[str, torch.dtype] | None = None,
    regimes: bool = False,
    checks: str | tuple[str, ...] = ("determinism", "layout"),
    precision: Precision | None = None,
    tf32: bool | None = None,
    forward_only: bool = False,
    seed: int = 0,
) -> Report:
    """Judge one call of a kernel against a slow function. Nothing is declared, and nothing of yours is changed.

    Reports call what is returned `y`, and an argument `out` that is written `written.out`. The gradient of `x` is `dx`.

    Args:
        kernel: The function or `nn.Module` to judge.
        reference: The same maths as a torch function, an `nn.Module` or a JAX function. With two modules, the
            parameters' gradients and the buffers are judged too.
        args: What both get by position. The gradient of each tensor that requires one is judged. Or the path
            of a dump from `capture`, `watch` or `verify_model`, which has all the arguments.
        kwargs: What both get by name.
        mask: True for the elements that somebody reads. It is broadcast to every result. A dict has a mask for each
            result or gradient that it names.
        mutates: Arguments and cotangents, such as "dy", that the kernel may overwrite although the reference does not.
        unordered: Integer results whose rows are sets, such as "y.1" for the ids of a top-k.
        output_dtypes: The dtypes of the kernel's results, where they are not the reference's.
        regimes: Whether to try harder values on the same shapes too, such as large ones and rows of zeros.
        checks: The checks to run beside accuracy, gradients and memory, as in a `Case`.
        precision: "eager" declares a fused kernel that rounds its steps to 16 bits, "fp8" one that rounds its matmuls'
            operands to fp8, and "fast_accum" one that never promotes its sums of fp8 products.
        tf32: Whether a kernel may multiply fp32 in tf32. By default it may on a GPU where torch's setting allows that.
        forward_only: Whether to ask for no gradient, since the kernel has no backward.
        seed: It decides the cotangents and the budget's noise.

    Returns:
        A `Report`, which is ok only if every result was judged and passed. A wrong kernel does not raise. An exception
        of the reference's is raised as it is.

    Example:
        >>> x = torch.randn(8, 64, dtype=torch.bfloat16, requires_grad=True)
        >>> compare.verify_call(torch.nn.functional.silu, lambda x: x * x.sigmoid(), (x,)).ok
        True
    """
    if not (callable(kernel) and callable(reference)):
        raise BadInput("expected the kernel and the reference themselves, and not their results")
    if isinstance(args, str | Path):
        args, kwargs = _arguments_of_a_dump(args, kernel, reference)
    args, kwargs = (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})
    gpus = [x.device for x in tree.tensors_in((args, kwargs)).values() if x.is_cuda]
    device = choose_device("cuda" if gpus else "cpu")
    from .dumps.calls import random_streams_kept  # These import triton, which must wait until the device is chosen.
    from .ops.from_call import op_from_call

    with torch.cuda.device(gpus[0] if gpus else -1), random_streams_kept((args, kwargs)):
        op = op_from_call(
            kernel, reference, args, kwargs, mask=mask, mutates=mutates, unordered=unordered, regimes=regimes,
            output_dtypes=output_dtypes, checks=checks, precision=precision, tf32=tf32, forward_only=forward_only,
        )  # fmt: skip
        with torch.inference_mode(False):
            return judge_here(RunRequest(op, device=device, seed=seed, strict=True), op, op.cases)


def _arguments_of_a_dump(path: str | Path, *sides: Kernel) -> tuple[Sequence[object], Mapping[str, object]]:
    """Put them where the kernel's parameters are. A function's go to the GPU, if there is one."""
    from .dumps.arguments import read_call

    weights = (x for side in sides if isinstance(side, torch.nn.Module) for x in side.parameters())
    device = next((x.device for x in weights), None) or choose_device("auto")
    return read_call(path, device, [type(x) if isinstance(x, torch.nn.Module) else x for x in sides])[:2]


def assert_close(
    kernel: Kernel,
    reference: Kernel,
    args: Sequence[object] | Tensor | str | Path,
    kwargs: Mapping[str, object] | None = None,
    **options: Any,
) -> Report:
    """As `verify_call`, but raise unless every result was judged and passed.

    Args:
        kernel: As in `verify_call`.
        reference: As in `verify_call`.
        args: As in `verify_call`.
        kwargs: As in `verify_call`.
        options: The keywords of `verify_call`.

    Returns:
        The `Report`, if it is ok. Otherwise an AssertionError shows it, and has it as its attribute `report`.

    Example:
        >>> report = compare.assert_close(torch.square, lambda x: x * x, (torch.randn(8, 64),))
    """
    __tracebackhide__ = True
    return _required(verify_call(kernel, reference, args, kwargs, **options))


def verify_model(
    model: object,
    reference: object,
    args: Sequence[object] | Tensor | str | Path,
    kwargs: Mapping[str, object] | None = None,
    *,
    backward: bool = False,
    names: Mapping[str, str] | Callable[[str], str] | None = None,
    mask: Tensor | None = None,
    decode: int | Callable[..., object] | None = None,
    tf32: bool | None = None,
    dumps: str | Path | None = None,
    seed: int = 0,
) -> Report:
    """Run a model on a batch, and judge each module's own code on the very inputs that it got.

    Args:
        model: The model to judge. It is an `nn.Module`, a flax NNX or equinox module, or a JAX function with its tree
            of parameters, as the pair `(apply, parameters)`.
        reference: The model that is trusted, in any of those forms. With None, it is the model's own code in fp64.
        args: What both get by position, or the path of a dump of the whole model's call, as `watch` writes one.
        kwargs: What both get by name.
        backward: Whether to judge each module's gradients too. They start from the loss, if the model returns one.
        names: From the model's names to the reference's, where those differ. A dict replaces whole keys or runs of
            them, as `{"attn": "self_attn"}` does.
        mask: [batch, tokens], True for the tokens that are no padding. By default it is the `attention_mask`.
        decode: The model takes the last so many tokens one by one, with its cache, while the reference takes all at
            once. For a model that is not called as in transformers, give a function `(model, *args, **kwargs)`.
        tf32: Whether the model may multiply fp32 in tf32. By default it may on a GPU where torch's settings allow that.
        dumps: A folder for the call of each failing module. By default the first goes into a temporary folder.
        seed: It decides the cotangents and the budgets' noise.

    Returns:
        A `Report`, which is ok only if every module was judged and passed. Its `first_bad` is the qualified name of the
        first module that failed, or None. Both models, the batch and the random streams are as they were.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU("tanh"))
        >>> reference = torch.nn.Sequential(model[0], torch.nn.GELU())
        >>> compare.verify_model(model, reference, (torch.randn(4, 8),)).first_bad
        '1'
    """
    choose_device("auto")
    from .commands.model import ModelRequest, judge_model  # This imports triton, which must wait for that.

    return judge_model(ModelRequest(model, reference, args, kwargs, backward, names, mask, decode, tf32, dumps, seed))


def _required(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        error = AssertionError(as_text(report))
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report
