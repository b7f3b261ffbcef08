"""One case of a function while it is checked: the oracle on one side, and the kernel's caller on the other."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...budget.oracle import Evidence, Oracle
from ...budget.verdict import Verdict
from ...declare import Case, Inputs, Op
from ...declare.drawn import DrawnCall
from ...harness.caller import Caller, Run, TorchCaller
from ...harness.failure import KernelFailure
from ...harness.widening import Observation, Widening
from ...row import Kind, Row
from ..trial import Trial

_MUCH_BYTES = 2**28
_MOST_ELEMENTS_TO_WIDEN = 2**24  # of the inputs. The twins take several times the memory of the kernel itself.


class FunctionTrial(Trial[Op], DrawnCall):
    """It holds the first run and its verdicts, which later checks build on."""

    def __init__(self, op: Op, case: Case, device: str, seed: int, share: bool = False) -> None:
        """With `share`, no kernel will run, so the oracle need not copy large inputs."""
        super().__init__(op, case, device, seed)
        self._share = share
        self._first: Run | None = None
        self._observation: Observation | None = None
        self.verdicts: dict[str, Verdict] = {}  # on the first run's results, by label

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
        self._first, self._observation, self.verdicts = None, None, {}

    @property
    def can_widen(self) -> bool:
        """Whether an observed run also gives the results without the kernel's 16-bit arithmetic."""
        return sum(x.numel() for x in self.call.tensors.values()) <= _MOST_ELEMENTS_TO_WIDEN

    def observe(self, inputs: Inputs | None = None, cotangents: Mapping[str, Tensor] | None = None) -> Observation:
        """Call the kernel once more, and see where it does arithmetic in 16 bits."""
        with Widening(self.can_widen) as widening:
            results = self.run(inputs, cotangents).results
        return widening.observation(results)

    @property
    def observation(self) -> Observation:
        """What is seen on the case's own inputs. A kernel that cannot run while it is observed earns nothing."""
        if self._observation is None:
            try:
                self._observation = self.observe()
            except KernelFailure:
                self._observation = Observation(frozenset(), {})
        return self._observation

    def has_earned(self, evidence: Evidence, label: str) -> bool:
        """The eager level excuses only the roundings that are seen. Without those, the result must need no excuse."""
        seen = self.observation
        if evidence is Evidence.NARROW_REDUCTION:
            return seen.narrow_reduction
        if label not in seen.narrow_maths:
            return False
        slot = self.oracle.slots[label]
        if label not in seen.widened or slot.exact or slot.dtype.itemsize == 1:  # Quantised values have no twin.
            return True
        oracle = self.oracle.following(seen.widened)
        ties_of = oracle.models[-1] if seen.chose_on_narrow_maths else None
        run = self.first.results | seen.widened
        return oracle.judge_at(oracle.widest_open_model, label, seen.widened[label], run, ties_of).status != "fail"

    def judge(self, label: str, x: Tensor, run: Mapping[str, Tensor] | None = None) -> Verdict:
        """The verdict on one of this kernel's results, at the levels that it has earned. `run` has the others."""
        return self.oracle.judge(label, x, run, self.has_earned)

    def replace_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """From now on the kernel gets these, which have the values of the case's own in another layout."""
        self.inputs = self.call.with_tensors(tensors)
        del self.call, self.run
        self._first = None

    def declined_row(self, check: str, what: str, failure: KernelFailure) -> Row:
        """The row for a way of calling that the kernel need not allow, and that made it raise."""
        reason = f"the kernel cannot {what}, and so misleads nobody: {failure.first_line}"
        return self.row(check, "", "info", **failure.fields() | {"kind": Kind.DECLINED, "reason": reason})

    def row_of_another_way(self, check: str, run: Run, again: Callable[[], Run], failed: str, tensor: str = "") -> Row:
        """As `worst_row`, for a way of calling in which the kernel may take other code, such as an eager fallback.

        That code earns its own level. `again` repeats the call, so that it can be observed.
        """
        row = self.worst_row(check, run, failed=failed, tensor=tensor)
        if row.status != "fail" or row.kind is not Kind.OVER_BUDGET:
            return row
        usual = self._observation
        try:
            with Widening(self.can_widen) as widening:
                results = again().results
            self._observation = widening.observation(results)
            return self.worst_row(check, run, failed=failed, tensor=tensor)
        except KernelFailure:
            return row
        finally:
            self._observation = usual

    def worst_row(self, check: str, run: Run, passed: str = "", failed: str = "", tensor: str = "") -> Row:
        """One row for a whole further run: that of its worst result. `failed` says what a failure means."""
        if run.backward_failure and not self.first.backward_failure:
            return self.failure_row(check, run.backward_failure, tensor)
        verdicts = {name: self.judge(name, x, run.results) for name, x in run.results.items()}
        name, worst = max(verdicts.items(), key=lambda item: item[1].severity)
        reason = f"{failed}: {name}: {worst.figures['reason']}" if worst.status == "fail" else passed
        status = worst.status
        if status != "fail" and any(verdict.status == "pass" for verdict in verdicts.values()):
            status = "pass"
        kind = None if status == "pass" else worst.figures["kind"]
        return self.row(
            check, tensor or name, status, **worst.figures | {"reason": reason, "kind": kind, "sensitivity": None}
        )
