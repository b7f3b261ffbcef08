"""From a model's qualified names to the reference's."""

from collections.abc import Callable, Collection, Mapping

from ..errors import BadInput, nearest

Names = Mapping[str, str] | Callable[[str], str]
_ADDED_BY_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def without_wrappers(name: str) -> str:
    """Return a name as it was before torch.compile, or another of torch's wrappers, was put around a module."""
    return ".".join(key for key in name.split(".") if key not in _ADDED_BY_WRAPPERS)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """Replace runs of whole keys, from the left, and the longest first. The entry "" is a prefix for every name."""
    keys, renamed = name.split("."), [names.get("", "")]
    while keys:
        length = next((n for n in range(len(keys), 0, -1) if ".".join(keys[:n]) in names), 0)
        renamed.append(names[".".join(keys[:length])] if length else keys[0])
        del keys[: length or 1]
    return ".".join(filter(None, renamed))


def renaming(names: Names | None, of_the_model: Collection[str]) -> Callable[[str], str]:
    """Return a function from the name of a model's module or weight to that of the reference's."""
    if callable(names):
        return lambda name: name and names(name)
    mapping = dict(names or {})
    for key in filter(None, mapping):
        if not any(f".{key}." in f".{name}." for name in of_the_model):
            close = nearest(key, {part for name in of_the_model for part in (name, *name.split("."))})
            hint = f" Did you mean {close!r}?" if close else ""
            raise BadInput(f"names: its keys are the model's names, and the model has no {key!r}.{hint}")
    return lambda name: name and _renamed(name, mapping)
