"""Under torch.compile, a kernel must be right or raise.

A custom op that hides a write, or whose fake has the wrong strides, is right in eager code and wrong once compiled.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...declare import Kernel
from ...declare.aliases import copied
from ...harness.caller import Run, TorchCaller
from ...harness.failure import KernelFailure
from ...harness.patches.dynamo import launches_not_traced
from ...row import Kind, Row
from .trial import FunctionTrial

_MOST_OPS = 400  # A loop in Python is unrolled, and each op then takes some 50 ms to compile.


class _OpCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.count += 1
        return function(*args, **(kwargs or {}))


def _run_with(trial: FunctionTrial, kernel: Kernel, backward: bool = True) -> Run:
    """Call it on copies that have no guard bands, and so start where their storage does.

    torch 2.11's Inductor misreads any other tensor that a Triton kernel overwrites (pytorch issue 192226).
    """
    oracle, inputs = trial.oracle, trial.call.with_tensors(copied(trial.call.tensors))
    caller = TorchCaller(trial, oracle.outputs, oracle.cotangents, kernel=kernel)
    return caller(inputs, copied(oracle.cotangents), backward=backward)


def _op_count(trial: FunctionTrial) -> int:
    """How many of torch's ops the kernel's forward calls."""
    counter = _OpCount()

    def counted(*args: object, **options: object) -> object:
        with counter:
            return trial.op.kernel(*args, **options)

    with contextlib.suppress(KernelFailure):  # A kernel that is compiled already may not run under a dispatch mode.
        _run_with(trial, counted, backward=False)
    return counter.count


@contextlib.contextmanager
def _compiling(kernel: Kernel, device: str) -> Iterator[Kernel]:
    """On a CPU the graph is traced and made functional, and then run as it is: Inductor would need a C++ compiler."""

    def called(*args: object, **options: object) -> object:
        return kernel(*args, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # Each graph break would warn, and log.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.callback(torch.compiler.reset)  # After a few cases, torch would otherwise stop compiling in silence.
        if device == "cpu":
            stack.enter_context(launches_not_traced())
            yield torch.compile(called, backend="aot_eager", dynamic=False)
        else:
            from torch._inductor import config

            stack.enter_context(config.patch(compile_threads=1))  # The workers fill the cores.
            yield torch.compile(called, dynamic=False)


def _as_if_compiling(trial: FunctionTrial) -> Run:
    """Compiled code cannot be observed. Many kernels give the compiler plain torch code, and that can be."""
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        return trial.run()


def compiled(trial: FunctionTrial) -> Iterator[Row]:
    if trial.case.window:  # Such a case is too large to copy.
        return
    if _op_count(trial) > _MOST_OPS:
        reason = f"torch.compile was not tried, since the kernel calls more than {_MOST_OPS} of torch's ops"
        yield trial.row("compiled", "", "info", kind=Kind.DECLINED, reason=reason)
        return
    try:
        with _compiling(trial.op.kernel, trial.device) as kernel:
            run = _run_with(trial, kernel, backward=not trial.first.backward_failure)
    except KernelFailure as failure:
        if not failure.is_loud(trial.device):
            raise
        yield trial.declined_row("compiled", "be compiled by torch.compile", failure)
        return
    if run.backward_failure and run.backward_failure.is_loud(trial.device):
        yield trial.declined_row("compiled", "run its backward under torch.compile", run.backward_failure)
        run = Run(run.results, {})
    yield trial.row_of_another_way("compiled", run, lambda: _as_if_compiling(trial), "under torch.compile")
