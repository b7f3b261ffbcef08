"""The steps of a replay: recognise the dump, diagnose it, say what was made of each entry, and shrink it."""

import math
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ...declare import BaseOp, Kernel
from ...dumps.declared import declared_ops
from ...dumps.finiteness import is_finite
from ...dumps.op_dump import OpDump
from ...dumps.origin import Origin
from ...dumps.paths import Values
from ...dumps.pickles import Skipped
from ...dumps.recognising import choose_op, likeliest_op, recognise
from ...dumps.writing import save_dump
from ...errors import BadInput
from ...ops.registry import NAMED
from .diagnose import Diagnosis, diagnose
from .mismatch import diagnose_mismatch
from .readings import Reader
from .shrink import shrink
from .state import ReplayState
from .without_op import diagnose_call

_MOST_LISTED = 24


@dataclass(kw_only=True)
class Replayer:
    """The options of one replay, as `replay_dump` describes them. Its results go into `state`."""

    dump_name: str
    op: BaseOp | None
    op_name: str | None  # as the command line gave it
    kernel: Kernel | None
    settings: Collection[str]  # the names of the entries that --set gave
    device: str
    tp: int | None
    most_elements: int | None  # of a dump that the kernel is run on
    shrink_to: str | Path | None
    state: ReplayState

    def replay(self, values: Values) -> None:
        origin = Origin.of(values)
        if origin:
            self.state.notes += [f"The dump is of {origin}.", *origin.notes]
        if origin and self.op is None and (origin.cause == "mismatch" or _has_no_op(values, origin)):
            self._replay_without_op(values, origin)
        else:
            self._replay_op(values, self.op or choose_op(values, NAMED))

    def _replay_without_op(self, values: Values, origin: Origin) -> None:
        if self.tp or self.shrink_to:
            raise BadInput(f"{'--tp' if self.tp else '--shrink'} needs an op, and this is a dump of {origin}")
        if isinstance(name := values.get("op"), str):
            self.state.notes.append(f"It names the op {name}. To import that and use its reference, add --op {name}")
        diagnose_it = diagnose_mismatch if origin.cause == "mismatch" else diagnose_call
        diagnosis, sentence = diagnose_it(values, origin, self.kernel, self.device, self.state)
        self.state.diagnosis, self.state.sentence = diagnosis, f"In {origin}: {sentence[0].lower()}{sentence[1:]}"

    def _replay_op(self, values: Values, op: BaseOp) -> None:
        state = self.state
        state.ops = [op.name]
        if self.tp is not None and not (op.replay and op.replay.partition):
            raise BadInput(f"--tp: {op.name} has no tensor-parallel form")
        state.doing = "checking the dump's layout"
        dump, remarks = Reader(values, op, lambda values: self._recognise(values, op), self.device).best_reading()
        try:
            found = diagnose(dump, self.dump_name, self.device, self._runs_kernel(dump), state, tp=self.tp)
        finally:
            state.notes += dump.notes
        ignored = {path: x for path, x in dump.unused.items() if path not in found.judged_paths}
        if ignored:
            names = [f"{path} ({x.kind}, skipped)" if isinstance(x, Skipped) else path for path, x in ignored.items()]
            state.notes.insert(len(state.notes) - len(dump.notes), f"Not used: {_listed(names)}.")

        sentences = [*remarks, found.sentence]
        if not_finite := [path for path, x in ignored.items() if _is_not_finite(x)]:
            sentences.insert(0, f"Not used, and not finite: {_listed(not_finite)}.")
        tensors = [path for path, x in dump.unused.items() if isinstance(x, Tensor)]
        if tensors and found.name == "recorded_output_wrong":
            sentences.append(f"If one of {_listed(tensors)} is an argument, name it with --rename.")
            sentences.append("--set NAME=none leaves one out.")
        state.diagnosis, state.sentence = found.name, " ".join(sentences)
        if self.shrink_to is not None:
            state.doing = "shrinking the dump"
            state.notes.append(self._shrink(dump, found, op, self.shrink_to))

    def _recognise(self, values: Values, op: BaseOp) -> OpDump:
        dump = recognise(values, op, self.settings)
        return dump if self.kernel is None else dump._replace(op=dump.op.with_kernel(self.kernel))

    def _runs_kernel(self, dump: OpDump) -> bool:
        return self.most_elements is None or _elements(dump) <= self.most_elements

    def _diagnose_quietly(self, dump: OpDump) -> Diagnosis:
        return diagnose(dump, self.dump_name, self.device, self._runs_kernel(dump), ReplayState(), evidence=False)

    def _fails_alike(self, candidate: OpDump, found: Diagnosis) -> bool:
        try:
            return self._diagnose_quietly(candidate).signature == found.signature
        except BadInput:  # The cut does not fit a tensor whose axes have no names.
            return False

    def _shrink(self, dump: OpDump, found: Diagnosis, op: BaseOp, path: str | Path) -> str:
        """Save a small dump that fails in the same way, or say why there is none. Give the note for the report."""
        if obstacle := _obstacle_to_shrinking(dump, found):
            return obstacle
        whole = dump._replace(recorded={}, unnamed={})
        if found.name == "recorded_output_wrong":
            output = dump.op.outputs[0]
            whole = whole._replace(recorded={output: dump.recorded[output]})
            found = self._diagnose_quietly(whole)
        small = shrink(whole, lambda candidate: self._fails_alike(candidate, found))
        op_name = self.op_name or next((name for name, each in (*NAMED.items(), *declared_ops()) if each is op), None)
        save_dump(path, small.entries(op_name or f"MODULE:{op.name}"))
        note = f"Shrunk from {_elements(dump):,} elements to {_elements(small):,}, in {path}."
        if op_name is None:
            return note
        command = ["kerntwin", "run", str(path), *(["--op", op_name] if ":" in op_name else [])]
        return f"{note} To judge the op's kernel on it: {shlex.join(command)}"


def _has_no_op(values: Values, origin: Origin) -> bool:
    """A captured function may still be someone else's kernel for one of our ops. It then has all of that op's names."""
    if isinstance(name := values.get("op"), str):
        return name not in NAMED
    if len(origin.positional) <= 4:  # So few unnamed arguments would fit some op by position alone.
        values = {path: x for path, x in values.items() if not path.startswith("args")}
    _, has_all_names = likeliest_op(values, NAMED)
    return origin.module is not None or not has_all_names


def _obstacle_to_shrinking(dump: OpDump, found: Diagnosis) -> str | None:
    failed = [row for row in found.rows if row.status == "fail"]
    if found.name == "ok":
        return "Nothing failed, so there is nothing to shrink."
    if any(row.check == "partition" for row in failed):
        return "A fault that needs --tp cannot be shrunk."
    if found.name != "recorded_output_wrong" or any(row.tensor == "output" for row in failed):
        return None
    if not dump.recorded:
        return f"To shrink it, say which entry is the output: --rename ENTRY={dump.op.outputs[0]}"
    return "Only a wrong first output can be shrunk: a part of the input gives no part of a gradient or a state."


def _elements(dump: OpDump) -> int:
    return sum(x.numel() for x in dump.tensors.values())


def _is_not_finite(x: object) -> bool:
    return not math.isfinite(x) if isinstance(x, float) else not is_finite(x)


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED:,} more"
