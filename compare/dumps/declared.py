"""Which op a function is the kernel of, among the ops that this process has imported."""

import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from ..declare import Op

_OUR_OPS = {  # by the name of the kernel in `torch_impl`
    "chunk_kda": "kda_chunk",
    "fused_recurrent_kda": "kda_recurrent",
    "solve_tril": "solve_tril",
    "moe_lora": "moe_lora",
}


def declared_ops() -> Iterator[tuple[str, Op]]:
    """Yield each op that is a global of someone else's module, with its MODULE:NAME."""
    our_package = __name__.partition(".")[0]
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or module.__name__.partition(".")[0] == our_package:
            continue
        for name, x in list(vars(module).items()):
            if issubclass(type(x), Op) and (where := _name_on_a_command_line(module)):
                yield f"{where}:{name}", x


def kernels() -> list[tuple[Callable[..., object], str]]:
    """List each op's kernel without its decorators, with the op's name on a command line. Ours come first."""
    ours = sys.modules.get("torch_impl")
    found = [(getattr(ours, name), op) for name, op in _OUR_OPS.items()] if ours else []
    found += [(op.kernel, name) for name, op in declared_ops()]
    return [(_undecorated(kernel), name) for kernel, name in found]


def op_of(function: Callable[..., object]) -> str | None:
    """Give the name on a command line of the op that has this kernel, if one has."""
    return next((name for kernel, name in kernels() if kernel == _undecorated(function)), None)


def _undecorated(function: Callable[..., object]) -> Callable[..., object]:
    return function if inspect.ismethod(function) else inspect.unwrap(function)


def _name_on_a_command_line(module: ModuleType) -> str | None:
    """A script, or a module that lies beside it, may not be importable by name. A notebook is not at all."""
    name = getattr(module.__spec__, "name", None) or module.__name__
    file = Path(vars(module).get("__file__") or "")
    if "." in name or file.name == "__init__.py":
        return name
    if file.suffix != ".py":
        return None
    return file.stem if file.resolve().parent == Path.cwd().resolve() else str(file.resolve())
