"""The other names under which people save an op's tensors.

A path and a wanted name meet in a key: lower case, with any way of saying "gradient of" as a leading "d", and an
item of a list as "list#index".
"""

import re
from collections.abc import Iterable, Mapping, Sequence

_OUTPUT = ("output", "out", "outputs", "o", "y", "result", "results", "res")
_GRADIENTS = ("grad", "grads", "gradients", "cotangents", "grad_inputs", "grad_outputs")
_ARGUMENTS = ("args", "arguments", "inputs", "input")
_OF = re.compile(r"(?:grad|gradient|d)_(.+)|(.+)_(?:grad|gradient)")
_POSITION = re.compile(r"(?:arr_|args)(\d+)")  # numpy.savez's, and those of `capture` for a function with *args


def keys_of(path: str) -> set[str]:
    *above, last = path.lower().split(".")
    if above and last.isdigit():
        return {f"{key}#{last}" for key in keys_of(".".join(above))}
    if above and above[-1] in _GRADIENTS:
        return {f"d{last}"}
    keys = {last}
    if found := _OF.fullmatch(last):
        keys.add(f"d{found[1] or found[2]}")
    if found := _POSITION.fullmatch(last):
        keys.add(f"args#{found[1]}")
    if above and last in ("grad", "weight"):  # q.grad, gate_proj.weight
        keys.add("d" * (last == "grad") + above[-1])
    return keys


def spellings(
    arguments: Sequence[str], outputs: Sequence[str], own: Mapping[str, Iterable[str]]
) -> dict[str, list[str]]:
    """The keys of each argument, output and gradient, beside its name. `own` has those that are the op's own."""
    found = {name: [f"{word}#{i}" for word in _ARGUMENTS] for i, name in enumerate(arguments)}
    for i, name in enumerate(outputs):
        found[name] = [f"{word}#{i}" for word in _OUTPUT] + list(_OUTPUT) * (i == 0)
    for name, others in own.items():
        found[name] = [*found.get(name, ()), *others]
    found |= {f"d{name}": [f"d{key}" for key in keys] for name, keys in found.items() if f"d{name}" not in found}
    if outputs:
        found[f"d{outputs[0]}"] += ["cotangent"]
    if len(outputs) > 1:  # 0.1.0's `capture` gave every op's second cotangent this name.
        found[f"d{outputs[1]}"] += ["dfinal_state"]
    taken = {name.lower() for name in found}
    return {name: [key for key in keys if key not in taken] for name, keys in found.items()}
