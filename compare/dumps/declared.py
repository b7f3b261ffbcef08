"""Which op a function is the kernel of, among those that this process has imported."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..declare import Op

_OURS = {
    "chunk_kda": "kda_chunk",
    "fused_recurrent_kda": "kda_recurrent",
    "solve_tril": "solve_tril",
    "moe_lora": "moe_lora",
}


def _on_a_command_line(module: ModuleType) -> str | None:
    """A script, or a module that lies beside it, may not be importable from the working directory."""
    name = getattr(module.__spec__, "name", None) or module.__name__
    file = Path(vars(module).get("__file__") or "")
    if "." in name or file.name == "__init__.py":
        return name
    if file.suffix != ".py":  # a notebook
        return None
    return file.stem if file.resolve().parent == Path(os.getcwd()).resolve() else str(file.resolve())


def declared_ops() -> Iterator[tuple[str, Op]]:
    """Those that are globals of someone else's module, each with its MODULE:NAME."""
    modules = [x for x in list(sys.modules.values()) if type(x) is ModuleType]
    for module in (x for x in modules if x.__name__.partition(".")[0] != __name__.partition(".")[0]):
        for name, x in list(vars(module).items()):
            if issubclass(type(x), Op) and (where := _on_a_command_line(module)):
                yield f"{where}:{name}", x


def kernels() -> list[tuple[Callable[..., Any], str]]:
    """Each without its decorators, and with its op's name on a command line. Ours come first."""
    ours = sys.modules.get("torch_impl")
    found = [(getattr(ours, name), op) for name, op in _OURS.items() if ours]
    found += [(op.kernel, spec) for spec, op in declared_ops()]
    return [(kernel if inspect.ismethod(kernel) else inspect.unwrap(kernel), spec) for kernel, spec in found]


def op_of(function: Callable[..., Any]) -> str | None:
    inner = function if inspect.ismethod(function) else inspect.unwrap(function)
    return next((spec for kernel, spec in kernels() if kernel == inner), None)
