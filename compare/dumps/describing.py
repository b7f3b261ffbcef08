"""From a call to the entries of its dump, and to the command that replays it."""

import inspect
import itertools
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .calls import Call
from .origin import GRADIENTS, ORIGIN, STATE, Origin
from .tree import by_path, map_tensors, storable, tensors_in

_OWN_NAMES = ("op", "output", "outputs", "autocast", STATE, GRADIENTS)
_LARGEST_STATE = 8 * 2**30  # bytes, which leaves room for the gradients within the size that `replay` reads


def owner_of(function: Any) -> nn.Module | None:
    """The module whose parameters a callable reads: itself, or the one that it is a method of."""
    return next((x for x in (function, getattr(function, "__self__", None)) if isinstance(x, nn.Module)), None)


def code_name(function: Any) -> str:
    owner = owner_of(function)
    return type(owner).__name__ if owner is not None else getattr(function, "__name__", type(function).__name__)


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # A compiled function does not say.
        return [f"args{i}" for i in range(count)]
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{rest}{i}" for i in range(count - len(names))]


def _cotangent_name(position: int, arguments: dict[str, Any]) -> str:
    if "beta" in arguments and position < 2:
        return ("do", "dfinal_state")[position]
    return f"grad_outputs.{position}" if position or {"y", "dy"} & set(arguments) else "dy"


def _op_entry(function: Callable[..., Any], arguments: dict[str, Any], op: str | None) -> dict[str, str]:
    """The KDA ops cannot be told apart by their tensors."""
    recurrent = "recurrent_kda" in code_name(function)
    if arguments.get("ssm_state_indices") is not None and (op is None or op.startswith("kda_")):
        return {"op": "kda_decode" if recurrent else "kda_prefill"}
    return {"op": op or "kda_recurrent"} if op or recurrent else {}


def entries_of(function: Callable[..., Any], call: Call, origin: Origin, op: str | None = None) -> dict[str, Any]:
    """Fills in what `origin` says of the entries. `op` is the name on a command line of the function's op."""
    names = [*_positional_names(function, len(call.args)), *call.kwargs]
    keys = [f"inputs.{name}" if name in _OWN_NAMES else name for name in names]
    arguments = dict(zip(keys, (*call.args, *call.kwargs.values()), strict=True))
    origin.positional, origin.keywords = keys[: len(call.args)], keys[len(call.args) :]
    tensors, numbers = tensors_in(arguments), itertools.count()
    numbered = storable(map_tensors(lambda x: torch.tensor(next(numbers)), arguments))
    paths = {int(x): path for path, x in by_path(numbered).items() if isinstance(x, Tensor)}
    lost = [key for key, x in arguments.items() if x is not None and numbered[key] is None]
    origin.notes += [f"{key} is a {type(arguments[key]).__name__}, and was saved as None." for key in lost]
    origin.differentiable = [path for i, path in paths.items() if tensors[i].requires_grad]
    origin.outputs = [f"outputs.{i}" if i else "output" for i in range(len(call.outputs))]
    origin.cotangents = [_cotangent_name(i, arguments) for i in range(max(call.cotangents, default=-1) + 1)]

    entries = {f"d{paths[i]}": x for i, x in call.gradients.items() if i in paths} | arguments
    entries |= {name: x for name, x in zip(origin.outputs, call.outputs, strict=True) if x is not None}
    entries |= {origin.cotangents[i]: x for i, x in call.cotangents.items()}
    if dtype := next((call.autocast[x.device.type] for x in tensors if x.device.type in call.autocast), None):
        entries["autocast"] = str(dtype)
    if call.random_state:
        entries[f"{ORIGIN}.random"] = {"cpu": call.random_state.cpu, "cuda": call.random_state.cuda}
    if (module := owner_of(function)) is not None:
        state, origin.training = dict([*module.named_parameters(), *module.named_buffers()]), module.training
        if sum(x.nbytes for x in state.values()) <= _LARGEST_STATE:
            entries |= {STATE: state, GRADIENTS: call.parameter_gradients}
        else:
            origin.notes.append("The module's parameters are above 8 GiB and were left out: replay takes those it has.")
    return _op_entry(function, arguments, op) | entries | origin.entries()


def replay_command(path: Path, entries: dict[str, Any]) -> str:
    op, file = entries.get("op", ""), f"./{path}" if str(path).startswith("-") else str(path)
    return shlex.join(["kerntwin", "replay", file, *["--op", op] * (":" in op)])
