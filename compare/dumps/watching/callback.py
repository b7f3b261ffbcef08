"""`watch` as a callback of transformers' `Trainer`, which makes its optimizer only once training has begun."""

import contextlib
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...errors import BadInput
from .findings import Found
from .watcher import MAX_COPY_GIB, MAX_DUMPS, Watch, check_options, watch


class WatchCallback:
    """Put `watch` around `Trainer.train`, with the trainer's own optimizer. Steps are its `global_step`.

    Its `found`, `findings` and `dump()` are those of the watch. If `train` raises, the watch ends at `close()`, at the
    next `train` or when the process exits.

    Args:
        folder: where to write the dumps.
        every_module, max_copy_gib, max_dumps, jumps: as in `watch`.

    Example:
        >>> callback = compare.WatchCallback("dumps")
        >>> transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
        >>> callback.found
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        every_module: bool | None = None,
        max_copy_gib: float = MAX_COPY_GIB,
        max_dumps: int = MAX_DUMPS,
        jumps: bool = True,
    ) -> None:
        check_options(folder, max_dumps)

        def watch_of(model: nn.Module, optimizer: Optimizer) -> Watch:
            return watch(
                model, folder, optimizer,
                every_module=every_module, max_copy_gib=max_copy_gib, max_dumps=max_dumps, jumps=jumps,
            )  # fmt: skip

        self._watch_of = watch_of
        self._watch: Watch | None = None
        self._stack = contextlib.ExitStack()
        # The trainer has no event for an exception. A rank that has raised must not wait for the others.
        weakref.finalize(self, self._stack.__exit__, RuntimeError, None, None)

    @property
    def found(self) -> Found | None:
        return None if self._watch is None else self._watch.found

    @property
    def findings(self) -> list[Found]:
        return [] if self._watch is None else self._watch.findings

    def dump(self) -> Found:
        if self._watch is None:
            raise RuntimeError("there is no call to dump: training has not begun")
        return self._watch.dump()

    def close(self) -> None:
        """End the watch of a run that has raised."""
        self._stack.__exit__(RuntimeError, None, None)

    def on_train_begin(self, args: Any, state: Any, control: object, **objects: Any) -> None:
        self.close()
        if args.n_gpu > 1:
            raise BadInput("the trainer would use DataParallel, which cannot be watched: start it with torchrun")
        self._watch = self._stack.enter_context(self._watch_of(objects["model"], objects["optimizer"]))

    def on_step_begin(self, args: object, state: Any, control: object, **objects: object) -> None:
        """The trainer's count also has the steps before a checkpoint, and those that a GradScaler skipped."""
        if self._watch is not None:
            self._watch.step = state.global_step

    def on_train_end(self, args: object, state: object, control: object, **objects: object) -> None:
        self._stack.close()

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Pass over the trainer's other events. Its base class would do that, but transformers may not be installed."""
        if not name.startswith("on_"):
            raise AttributeError(f"WatchCallback has no attribute {name!r}")
        return lambda *args, **objects: None
