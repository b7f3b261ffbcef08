"""One case of a function while it is checked: the oracle on one side, and the kernel's caller on the other."""

import functools

import torch

from ...budget.oracle import Oracle
from ...declare import Case, Op
from ...declare.drawn import DrawnCall
from ...harness.caller import Caller, Run, TorchCaller
from ...row import Row
from ..trial import Trial

_MUCH_BYTES = 2**28


class FunctionTrial(Trial[Op], DrawnCall):
    def __init__(self, op: Op, case: Case, device: str, seed: int, share: bool = False) -> None:
        """With `share`, no kernel will run, so the oracle need not copy large inputs."""
        super().__init__(op, case, device, seed)
        self._share = share
        self._first: Run | None = None

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self, self._share)

    @functools.cached_property
    def run(self) -> Caller:
        """The oracle has its copy of the inputs before any kernel sees them."""
        return TorchCaller(self, self.oracle.outputs, self.oracle.cotangents)

    @property
    def first(self) -> Run:
        """The run that is judged for accuracy: the kernel's first call on this case, with all memory poisoned."""
        if self._first is None:
            self._first = self.run(poison=True)
            if self.device != "cpu" and torch.cuda.memory_reserved() > _MUCH_BYTES:
                torch.cuda.empty_cache()  # JAX needs the room.
        return self._first

    @property
    def has_result(self) -> bool:
        return self._first is not None

    def restart(self, op: Op | None = None) -> None:
        super().restart(op)
        self._first = None

    def worst_row(self, check: str, run: Run, passed: str = "", failed: str = "", tensor: str = "") -> Row:
        """One row for a whole further run: that of its worst result. `failed` says what a failure means."""
        if run.backward_failure and not self.first.backward_failure:
            return self.failure_row(check, run.backward_failure, tensor)
        verdicts = {name: self.oracle.judge(name, x, run.results) for name, x in run.results.items()}
        name, worst = max(verdicts.items(), key=lambda item: item[1].severity)
        reason = f"{failed}: {name}: {worst.figures['reason']}" if worst.status == "fail" else passed
        status = worst.status
        if status != "fail" and any(verdict.status == "pass" for verdict in verdicts.values()):
            status = "pass"
        kind = None if status == "pass" else worst.figures["kind"]
        return self.row(check, tensor or name, status, **worst.figures | {"reason": reason, "kind": kind})
