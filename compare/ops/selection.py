"""From names on a command line to ops, kernels and cases."""

import fnmatch
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from ..declare import BaseOp, Case, Kernel
from ..errors import BadInput, describe, is_out_of_room, origin
from ..files import is_dump, split_dump


def load(spec: str) -> Any:
    """The object that MODULE:NAME names. The working directory is searched too, and MODULE may be a file."""
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise BadInput(f"expected MODULE:NAME, got {spec!r}")
    folder = os.getcwd()
    if module.endswith(".py") and os.path.isfile(module):
        folder, module = os.path.split(os.path.abspath(module).removesuffix(".py"))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        found = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if is_out_of_room(error):
            raise
        where = origin(error)["location"]
        raise BadInput(f"cannot import {module!r}: {describe(error)}{f' ({where})' if where else ''}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            if module == __name__.partition(".")[0]:
                raise BadInput(f"{module!r} has no {name!r}. That name is kerntwin's own package: rename yours")
            raise BadInput(f"{module!r} has no {name!r}")
        found = getattr(found, part)
    return found


def find_kernel(kernel: Kernel | str) -> Kernel:
    """A callable as it is, or the one that MODULE:NAME names."""
    function = load(kernel) if isinstance(kernel, str) else kernel
    if not callable(function):
        raise BadInput(f"--kernel {kernel}: expected a callable, got {type(function).__name__}")
    return function


def find_op(spec: str, kernel: Kernel | str | None = None) -> BaseOp:
    """A built-in op by its name, anyone's as MODULE:NAME, a problem file's, or a dump's with that dump as its case."""
    if spec.endswith(".py"):
        from .from_call import op_from_problem_file

        candidate = None if kernel is None else find_kernel(kernel)
        return op_from_problem_file(spec, lambda name: load(f"{spec}:{name}"), candidate)
    if is_dump(spec):
        from ..dumps.recognising import open_dump
        from .registry import NAMED

        named, path = split_dump(spec)
        op: BaseOp = open_dump(path, NAMED, find_op(named) if named else None).as_regression(path)
    elif ":" in spec:
        op = load(spec)
        if not isinstance(op, BaseOp):
            raise BadInput(f"{spec}: expected a compare.Op, got {type(op).__name__}. For a kernel, use --kernel.")
    else:
        from .registry import NAMED

        if spec not in NAMED:
            raise BadInput(f"unknown op {spec!r}: expected one of {', '.join(NAMED)}, or MODULE:NAME")
        op = NAMED[spec]
    return op if kernel is None else op.with_kernel(find_kernel(kernel))


def op_specs(specs: Sequence[str], kernel: str | None) -> list[str]:
    """The ops that a command line names, or else all of ours. This imports triton, so choose the device first."""
    if kernel and len(specs) != 1:
        raise BadInput("--kernel stands in for one op's kernel: name exactly one op")
    if specs:
        return list(dict.fromkeys(specs))
    from .registry import OPS

    return list(OPS)


def find_ops(specs: Sequence[str], kernel: str | None) -> dict[str, BaseOp]:
    """Those ops as they are declared, by their names on the command line."""
    return {spec: find_op(spec, kernel) for spec in op_specs(specs, kernel)}


def select(ops: Sequence[BaseOp], suite: str, pattern: str | None) -> list[tuple[BaseOp, Case]]:
    """The suite's cases that the pattern picks. The name of a generated case picks it, even if no suite has it."""
    if suite not in ("quick", "full"):
        raise BadInput(f"suite: expected quick or full, got {suite!r}")
    generated = [(op, case) for op in ops if pattern and op.space and (case := op.space.named(pattern))]
    if generated:
        return [(op, op.case(case.name) or case) for op, case in generated]
    return matching([(op, case) for op in ops for case in op.cases if case.quick or suite == "full"], pattern)


def matching(cases: list[tuple[BaseOp, Case]], pattern: str | None) -> list[tuple[BaseOp, Case]]:
    """A pattern picks the case of that very name, or else all that hold it or match it."""
    if pattern is None:
        return cases
    exact = [(op, case) for op, case in cases if case.name == pattern]
    return exact or [
        (op, case)
        for op, case in cases
        if pattern in f"{op.name}/{case.name}" or fnmatch.fnmatchcase(case.name, pattern)
    ]
