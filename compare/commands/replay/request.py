"""The steps of a replay: recognise the dump, diagnose it, say what was made of each entry, and shrink it."""

import functools
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...declare import Op
from ...dumps.declared import declared_ops
from ...dumps.finiteness import is_finite
from ...dumps.origin import Origin
from ...dumps.pickles import Skipped
from ...dumps.subject import Subject, edited, likeliest, recognise, the_op
from ...dumps.writing import save_dump
from ...errors import BadInput
from ...ops.registry import NAMED
from ...ops.selection import find_op
from .diagnose import Diagnosis, diagnose
from .dtypes import in_narrower_dtype
from .layouts import other_layout
from .no_op import diagnose_call
from .shrink import shrink
from .work import Work

_LISTED = 24


def _elements(subject: Subject) -> int:
    return sum(x.numel() for x in subject.inputs.values() if isinstance(x, Tensor))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)


def _has_no_op(values: Mapping[str, Any], origin: Origin) -> bool:
    """A captured function may still be someone else's kernel for one of our ops. It then has our names."""
    if isinstance(name := values.get("op"), str):
        return name not in NAMED
    named = {name: x for name, x in values.items() if not name.startswith("args") or len(origin.positional) > 4}
    return origin.module is not None or not any(share == 1 for _, share in likeliest(named, NAMED)[:1])


@dataclass
class Request:
    path: Path
    op: Op | str | None
    kernel: Callable[..., Any] | None
    settings: dict[str, Any]
    device: str
    tp: int | None
    most_elements: int | None  # of a dump that the kernel is run on
    shrink_to: str | Path | None
    work: Work

    def answer(self, values: dict[str, Any], renames: Mapping[str, str], under: str | None) -> None:
        """Everything goes into `work`."""
        op = find_op(self.op) if isinstance(self.op, str) else self.op
        try:
            values = edited(values, renames, self.settings, under)
            if origin := Origin.of(values):
                self.work.notes += [f"The dump is of {origin}.", *origin.notes]
            if origin and op is None and _has_no_op(values, origin):
                self._without_op(values, origin)
            else:
                self._with_op(values, op or the_op(values, NAMED))
        except BadInput as error:
            raise BadInput(f"{self.path}: {error}") from error

    def _without_op(self, values: dict[str, Any], origin: Origin) -> None:
        if self.tp or self.shrink_to:
            raise BadInput(f"{'--tp' if self.tp else '--shrink'} needs an op, and this is a dump of {origin}")
        if isinstance(name := values.get("op"), str):
            self.work.notes.append(f"It names the op {name}. To import that and use its reference, add --op {name}")
        name, sentence = diagnose_call(values, origin, self.kernel, self.device, self.work)
        self.work.verdict = {"diagnosis": name, "sentence": f"In {origin}: {sentence[0].lower()}{sentence[1:]}"}

    def _read(self, values: dict[str, Any], op: Op, more: Mapping[str, Any]) -> Subject:
        subject = recognise(values | dict(more), NAMED, op, self.settings)
        return subject if self.kernel is None else subject._replace(op=subject.op.with_kernel(self.kernel))

    def _diagnose(self, subject: Subject, work: Work | None = None) -> Diagnosis:
        """Without `work`, only the diagnosis is wanted, and no evidence."""
        run = self.most_elements is None or _elements(subject) <= self.most_elements
        return diagnose(
            subject, self.path.name, self.device, run, bool(work), self.tp if work else None, work or Work()
        )

    def _with_op(self, values: dict[str, Any], op: Op) -> None:
        work, inferred, narrowed = self.work, None, []
        work.ops = [op.name]
        if self.tp is not None and not (op.replay and op.replay.partition):
            raise BadInput(f"--tp: {op.name} has no tensor-parallel form")

        def read(flags: Mapping[str, Any]) -> Subject:
            read_with = functools.partial(self._read, values | dict(flags), op)
            subject = read_with({})
            if Origin.of(values) or not (subject.recorded or subject.unnamed):  # `capture` keeps each dtype.
                return subject
            if narrow := in_narrower_dtype(subject, values, read_with, self.device):
                narrowed.append(narrow)
                return narrow[0]
            return subject

        def stated(flag: str) -> bool:
            return any(path.rpartition(".")[2].lower() == flag for path in values)

        try:
            subject = read({})
        except BadInput:
            if not (inferred := other_layout(op, read, stated, None, self.device)):
                raise
        else:
            if subject.recorded or subject.unnamed:
                work.now("checking the dump's layout")
                inferred = other_layout(op, read, stated, subject, self.device)
        subject, layout = inferred or (subject, "")
        dtype = next((sentence for each, sentence in narrowed if each is subject), "")
        try:
            found = self._diagnose(subject, work)
        finally:
            judged = {row.tensor.partition(" (taken for ")[0] for row in work.rows if row.check == "recorded"}
            ignored = {path: x for path, x in subject.unused.items() if path not in judged}
            unused = [f"{path} ({x.kind}, skipped)" if isinstance(x, Skipped) else path for path, x in ignored.items()]
            if unused:
                work.notes.append(f"Not used: {_listed(unused)}.")
            work.notes += subject.notes
        spoiled = [path for path, x in ignored.items() if not is_finite(x) or (isinstance(x, float) and x - x != 0)]
        first = f"Not used, and not finite: {_listed(spoiled)}." * bool(spoiled)
        tensors = [path for path, x in subject.unused.items() if isinstance(x, Tensor)]
        last = f"If one of {_listed(tensors)} is an argument, name it with --rename. --set NAME=none leaves one out."
        last *= found.name == "recorded_output_wrong" and bool(tensors)
        work.verdict = {
            "diagnosis": found.name,
            "sentence": " ".join(filter(None, (first, layout, dtype, found.sentence, last))),
        }
        if self.shrink_to is not None:
            work.now("shrinking the dump")
            work.notes.append(self._shrink(subject, found, op, self.shrink_to))

    def _shrink(self, subject: Subject, found: Diagnosis, op: Op, path: str | Path) -> str:
        if found.name == "ok":
            return "Nothing failed, so there is nothing to shrink."
        if any(row.check == "partition" and row.status == "fail" for row in found.rows):
            return "A fault that needs --tp cannot be shrunk."
        first, by_record = subject.op.outputs[0], found.name == "recorded_output_wrong"
        if by_record and not subject.recorded:
            return f"To shrink it, say which entry is the output: --rename ENTRY={first}"
        if by_record and not any(row.tensor == "output" and row.status == "fail" for row in found.rows):
            return (
                "A wrong recorded gradient or state cannot be shrunk: a part of the input does not give a part of it."
            )
        whole = subject._replace(recorded={first: subject.recorded[first]} if by_record else {}, unnamed={})
        found = self._diagnose(whole) if by_record else found
        small = shrink(whole, lambda candidate: self._diagnose(candidate).signature == found.signature)
        known = [spec for spec, each in (*NAMED.items(), *declared_ops()) if each is op]
        spec = self.op if isinstance(self.op, str) else known[0] if known else f"MODULE:{op.name}"
        save_dump(path, small.entries(spec))
        command = shlex.join(["kerntwin", "run", str(path), *["--op", spec] * (":" in spec)])
        how = f" To judge the op's kernel on it: {command}" * (not spec.startswith("MODULE:"))
        return f"Shrunk from {_elements(subject):,} elements to {_elements(small):,}, in {path}.{how}"
