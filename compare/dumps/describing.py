"""From a recorded call to the entries of its dump, and to the command that replays it."""

import inspect
import itertools
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..declare.slots import gradient_label
from .calls import Call, is_flat
from .origin import GRADIENTS, ORIGIN, STATE, Origin
from .paths import by_path
from .storing import storable
from .tensors import local_part, map_tensors, tensors_in

_RESERVED_NAMES = ("op", "output", "outputs", "autocast", STATE, GRADIENTS)
MOST_STATE_BYTES = 8 * 2**30  # This leaves room for the gradients within the size that `replay` reads.


def owner_of(function: object) -> nn.Module | None:
    """Give the module whose parameters a callable reads: itself, or the one that it is a method of."""
    return next((x for x in (function, getattr(function, "__self__", None)) if isinstance(x, nn.Module)), None)


def code_name(function: object) -> str:
    owner = owner_of(function)
    return type(owner).__name__ if owner is not None else getattr(function, "__name__", type(function).__name__)


def state_of(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def entries_of(
    function: Callable[..., object],
    call: Call,
    origin: Origin,
    op: str | None = None,
    state: dict[str, Tensor] | None = None,
) -> dict[str, object]:
    """Give the entries of a call's dump, and fill in what `origin` says of them.

    `op` is the name on a command line of the op that has this function as its kernel. `state` stands in for a
    module's own parameters and buffers.
    """
    names = [*positional_names(function, len(call.args)), *call.kwargs]
    keys = [f"inputs.{name}" if name in _RESERVED_NAMES else name for name in names]
    arguments = dict(zip(keys, (*call.args, *call.kwargs.values()), strict=True))
    origin.positional, origin.keywords = keys[: len(call.args)], keys[len(call.args) :]
    for key, stored in _numbered(arguments).items():
        if stored is None and arguments[key] is not None:
            origin.notes.append(f"{key} is a {type(arguments[key]).__name__}, and was saved as None.")
    tensors, paths = tensors_in(arguments), _tensor_paths(arguments)
    origin.differentiable = [path for position, path in paths.items() if tensors[position].requires_grad]

    gradients = {gradient_label(paths[position]): x for position, x in call.gradients.items() if position in paths}
    entries = _op_entry(function, arguments, op) | gradients | arguments | _result_entries(call, arguments, origin)
    if dtype := next((call.autocast[x.device.type] for x in tensors if x.device.type in call.autocast), None):
        entries["autocast"] = str(dtype)
    if call.random_state:
        entries[f"{ORIGIN}.random"] = {"cpu": call.random_state.cpu, "cuda": call.random_state.cuda}
    if (module := owner_of(function)) is not None:
        entries |= _module_entries(module, call, origin, state)
    return entries | origin.entries()


def replay_command(path: Path, entries: Mapping[str, object]) -> str:
    command = ["kerntwin", "replay", f"./{path}" if str(path).startswith("-") else str(path)]
    if ":" in (op := str(entries.get("op", ""))):
        command += ["--op", op]
    return shlex.join(command)


def positional_names(function: Callable[..., object], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # A compiled function has no signature.
        return [f"args{i}" for i in range(count)]
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{rest}{i}" for i in range(count - len(names))]


def _numbered(data: dict[str, object]) -> dict[str, object]:
    """Give the data as it would be stored, but with its position in `tensors_in` as each tensor's value."""
    positions = itertools.count()
    return storable(map_tensors(lambda x: torch.tensor(next(positions)), data))


def _tensor_paths(data: dict[str, object]) -> dict[int, str]:
    """Give each tensor's path in a dump, by its position in `tensors_in`."""
    return {int(x): path for path, x in by_path(_numbered(data)).items() if isinstance(x, Tensor)}


def _result_entries(call: Call, arguments: Mapping[str, object], origin: Origin) -> dict[str, object]:
    """A nested result is stored whole, as `output`. A flat one has an entry for each tensor."""
    entries: dict[str, object]
    if is_flat(call.result):
        origin.outputs = [f"outputs.{i}" if i else "output" for i in range(len(call.outputs))]
        # The call of a whole model has its cotangents, but no copy of its result.
        cotangents = [_cotangent_name(i, arguments) for i in range(max(call.cotangents, default=-1) + 1)]
        entries = {name: x for name, x in zip(origin.outputs, call.outputs, strict=True) if x is not None}
    else:
        entries = {"output": call.result}
        origin.outputs = list(_tensor_paths(entries).values())
        cotangents = [gradient_label(path) for path in origin.outputs]
    origin.cotangents = cotangents[: max(call.cotangents, default=-1) + 1]
    return entries | {cotangents[position]: x for position, x in call.cotangents.items()}


def _cotangent_name(position: int, arguments: Mapping[str, object]) -> str:
    if "beta" in arguments and position < 2:  # These are KDA's names.
        return ("do", "dfinal_state")[position]
    return f"grad_outputs.{position}" if position or {"y", "dy"} & set(arguments) else "dy"


def _op_entry(function: Callable[..., object], arguments: Mapping[str, object], op: str | None) -> dict[str, object]:
    """Name the op where that is known. The KDA ops could not be told apart by their tensors."""
    is_recurrent = "recurrent_kda" in code_name(function)
    if arguments.get("ssm_state_indices") is not None and (op is None or op.startswith("kda_")):
        return {"op": "kda_decode" if is_recurrent else "kda_prefill"}
    return {"op": op or "kda_recurrent"} if op or is_recurrent else {}


def _module_entries(
    module: nn.Module, call: Call, origin: Origin, state: dict[str, Tensor] | None
) -> dict[str, object]:
    origin.training = module.training
    if state is None:
        state = {name: local_part(x) for name, x in state_of(module).items()}
    if sum(x.nbytes for x in state.values()) > MOST_STATE_BYTES:
        origin.notes.append("The module's parameters are above 8 GiB and were left out: replay takes those it has.")
        return {}
    return {STATE: state, GRADIENTS: call.parameter_gradients}
