"""The other names under which people save an op's tensors.

A path and a wanted name meet in a **key**. A key is in lower case, has a leading "d" for any way of saying "gradient
of", and writes an item of a list as "list#index".
"""

import re
from collections.abc import Iterable, Mapping, Sequence

_OUTPUT = ("output", "out", "outputs", "o", "y", "result", "results", "res")
_GRADIENTS = ("grad", "grads", "gradients", "cotangents", "grad_inputs", "grad_outputs")
_ARGUMENTS = ("args", "arguments", "inputs", "input")
_GRADIENT_OF = re.compile(r"(?:grad|gradient|d)_(.+)|(.+)_(?:grad|gradient)")
_POSITION = re.compile(r"(?:arr_|args)(\d+)")  # as numpy.savez names arguments, and `capture` those in *args


def keys_of(path: str) -> set[str]:
    """Give the keys under which an entry may be found."""
    *above, last = path.lower().split(".")
    if above and last.isdigit():
        return {f"{key}#{last}" for key in keys_of(".".join(above))}
    if above and above[-1] in _GRADIENTS:
        return {f"d{last}"}
    keys = {last}
    if found := _GRADIENT_OF.fullmatch(last):
        keys.add(f"d{found[1] or found[2]}")
    if found := _POSITION.fullmatch(last):
        keys.add(f"args#{found[1]}")
    if above and last == "grad":  # as in q.grad
        keys.add(f"d{above[-1]}")
    if above and last == "weight":  # as in gate_proj.weight
        keys.add(above[-1])
    return keys


def spellings(
    arguments: Sequence[str], outputs: Sequence[str], aliases: Mapping[str, Iterable[str]]
) -> dict[str, list[str]]:
    """Give the keys to try for each argument, output and gradient, after its own name. `aliases` are the op's own."""
    found = {name: [f"{word}#{i}" for word in _ARGUMENTS] for i, name in enumerate(arguments)}
    for i, name in enumerate(outputs):
        found[name] = [f"{word}#{i}" for word in _OUTPUT]
    if outputs:
        found[outputs[0]] += _OUTPUT
    for name, others in aliases.items():
        found[name] = [*found.get(name, ()), *others]
    found |= {f"d{name}": [f"d{key}" for key in keys] for name, keys in found.items() if f"d{name}" not in found}
    if outputs:
        found[f"d{outputs[0]}"].append("cotangent")
    if len(outputs) > 1:  # Dumps from 0.1.0's `capture` have every op's second cotangent under this name.
        found[f"d{outputs[1]}"].append("dfinal_state")
    taken = {name.lower() for name in found}
    return {name: [key for key in keys if key not in taken] for name, keys in found.items()}
