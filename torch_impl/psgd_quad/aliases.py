"""Tensors of one step that share memory. Parameters step in no fixed order, so none may see another's writes."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from ..arguments import first_overlap, refuse_self_overlap, span_bytes
from ..meshes import local
from .active import Active
from .state import ParameterState, tensor_names


def _overlapping_pairs(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Yield the indices, the lower one first, of every two tensors that share a byte."""
    reaching: list[tuple[int, int]] = []  # the end and the index of each earlier tensor that may reach the next
    for start, i in sorted((x.data_ptr(), i) for i, x in enumerate(tensors)):
        if not start:  # It is empty, or a subclass that only wraps other tensors.
            continue
        reaching = [(end, j) for end, j in reaching if end > start]
        for _, j in reaching:
            if first_overlap(tensors[i], [tensors[j]]) is not None:
                yield min(i, j), max(i, j)
        reaching.append((start + span_bytes(tensors[i]), i))


def _refuse_freed(name: str, x: Tensor) -> None:
    if x.numel() and not x.data_ptr() and not x.untyped_storage().nbytes():
        raise ValueError(f"{name}: its storage has been freed. Bring it back before the step.")


def without_aliases(active: Sequence[Active], states: Mapping[Tensor, ParameterState]) -> list[Active]:
    """Return the same parameters, with a copy of each gradient that the step would otherwise overwrite.

    Raises:
        ValueError: if two tensors that the step writes share memory, or if a tensor has none.
    """
    written: list[tuple[str, Tensor]] = []
    for x in active:
        written.append((f"parameter {x.position}", local(x.p)))
        refuse_self_overlap(*written[-1])
        if state := states.get(x.p):
            written += [(f"{name} of parameter {x.position}", local(state[name])) for name in tensor_names(x.p)]
    grads = [(f"the gradient of parameter {x.position}", local(x.grad)) for x in active]
    for name, tensor in written + grads:
        _refuse_freed(name, tensor)

    overwritten = set()
    for first, second in sorted(_overlapping_pairs([tensor for _, tensor in written + grads])):
        if second < len(written):
            raise ValueError(
                f"{written[second][0]}: it shares memory with {written[first][0]}, and a step writes both. "
                "List a tied weight once, as one Parameter."
            )
        if first < len(written):
            overwritten.add(second - len(written))
    return [x._replace(grad=x.grad.clone()) if i in overwritten else x for i, x in enumerate(active)]
