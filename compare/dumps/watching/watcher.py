"""`watch` itself: its arguments, and the context manager that it returns."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from ...errors import BadInput
from ...files import check_writable
from .checker import LoopChecker, Options
from .findings import Findings, Found
from .interception import intercepting
from .modules import check_watchable

MAX_COPY_GIB, MAX_DUMPS = 4.0, 4


def watch(
    model: nn.Module,
    folder: str | Path,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    every_module: bool | None = None,
    max_copy_gib: float = MAX_COPY_GIB,
    max_dumps: int = MAX_DUMPS,
    jumps: bool = True,
) -> "Watch":
    """Around a training loop, find the module or optimizer step that makes a NaN, an infinity or a jump, and dump it.

    It prints what to run on each dump. Training goes on, with the same results.

    Args:
        model: a module, which may be wrapped in DDP or `torch.compile`, or sharded with `fully_shard` or DTensors.
            Every rank of a sharded model should watch it, with the same options.
        folder: where to write the dumps.
        optimizer: one, or several in the order in which they step. Without it, no step is watched, and each backward
            ends with a wait for the GPU.
        every_module: also flag each module's results as they are made. That names a fault that does not repeat, or
            never reaches the loss, and costs more time. By default it is on for a model on the CPU.
        max_copy_gib: a step can be replayed only from a copy of the parameters and the optimizer's state. None is
            kept if it would be larger than this.
        max_dumps: it stops watching after this many findings.
        jumps: whether a finite jump of the loss or the gradient norm is a finding too.

    Returns:
        A context manager. Its `findings` lists each `Found`. Its `found` is the first of a value that is not finite,
        or else the first of any kind, or None. Its `dump()` saves the model's latest call.

    Example:
        >>> with compare.watch(model, "dumps", optimizer) as watch:
        ...     train()
        >>> watch.found
        Found(module='layers.3.mlp', phase='backward', path=PosixPath('dumps/step40-rank0-backward.pt'), step=40, ...)
    """
    check_watchable(model)
    if optimizer is None:
        optimizer = []
    optimizers = [_unwrapped(each) for each in (optimizer if isinstance(optimizer, Sequence) else [optimizer])]
    check_options(folder, max_dumps)
    if every_module is None:
        every_module = not any(p.is_cuda for p in model.parameters())
    findings = Findings(Path(folder), max_dumps, bool(optimizers))
    return Watch(model, optimizers, findings, Options(every_module, max_copy_gib * 2**30, jumps))


def check_options(folder: str | Path, max_dumps: int) -> None:
    check_writable(Path(folder, "dump.pt"))
    if type(max_dumps) is not int or max_dumps < 1:
        raise BadInput(f"max_dumps: expected a count of 1 or more, got {max_dumps!r}")


def _unwrapped(optimizer: object) -> Optimizer:
    inner = getattr(optimizer, "optimizer", optimizer)  # accelerate and Lightning wrap theirs.
    if not isinstance(inner, Optimizer):
        raise TypeError(f"optimizer: expected a torch.optim.Optimizer, got {type(inner).__name__}")
    return inner


class Watch:
    """The context manager that `watch` returns."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], findings: Findings, options: Options) -> None:
        self._checker = LoopChecker(model, optimizers, findings, options)
        self._optimizers, self._findings = optimizers, findings
        self._attachments = contextlib.ExitStack()

    @property
    def found(self) -> Found | None:
        """The first finding of a value that is not finite. If there is none, the first finding."""
        return self._findings.gravest

    @property
    def findings(self) -> list[Found]:
        return list(self._findings.all)

    @property
    def step(self) -> int:
        """The number of the running step. Set it forward to count as a resumed run does."""
        return self._checker.steps

    @step.setter
    def step(self, number: int) -> None:
        if number < self.step:
            raise BadInput(f"step: expected {self.step} or more, got {number}")
        self._checker.steps = number

    def dump(self) -> Found:
        """Save the model's latest call, and name the first module whose scale has left its usual range."""
        return self._checker.examine_latest()

    def __enter__(self) -> "Watch":
        checker = self._checker
        self._attachments.enter_context(intercepting(checker.follower))
        for optimizer in self._optimizers:  # An optimizer's copies and pickles leave its hooks out.
            self._attachments.enter_context(optimizer.register_step_pre_hook(checker.step_called))
            self._attachments.enter_context(optimizer.register_step_post_hook(checker.after_step))
        checker.is_on = self._findings.room > 0
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        try:
            self._checker.finish(is_alone=error_type is not None)
        except RuntimeError:
            if error_type is None:  # Otherwise the GPU may be what has just failed, and the loop's own error says so.
                raise
        finally:
            self._checker.stop()
            self._attachments.close()
