"""Seeing where a kernel does arithmetic in 16 bits, and what its results would be if it did not.

The kernel runs as it is. Beside each ATen op that touches a 16-bit tensor, the same op runs again on fp32 twins of its
operands. So a result's twin has the kernel's own maths, without the roundings of eager code. What a Triton or CUDA
kernel writes is not seen, and has no twin but its own value.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from ..budget.aten.recorder import written_by
from .poison import same_bits

_NARROW = (torch.bfloat16, torch.float16)
# These only move, select or cast values. Doing so in 16 bits earns nothing.
_MOVES = frozenset(
    """
    _copy_from _to_copy abs amax amin aminmax argmax argmin cat clamp clamp_max clamp_min clone constant_pad_nd copy
    cummax cummin embedding eq fill flip full full_like gather ge gt index index_copy index_fill index_put index_select
    le lt masked_fill masked_scatter masked_select max maximum min minimum ne neg new_full new_ones new_zeros ones
    ones_like relu repeat roll scalar_tensor scatter select_backward select_scatter sgn sign slice_backward
    slice_scatter sort stack take threshold_backward topk tril triu where zero zeros zeros_like
    """.split()
)
_NEW_MEMORY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Observation(NamedTuple):
    """What was seen in one call of a kernel."""

    narrow_maths: frozenset[str]  # The labels of the results that 16-bit arithmetic went into.
    widened: dict[str, Tensor]  # The results as they would be with that arithmetic in fp32, where that is known.
    chose_on_narrow_maths: bool = False  # It made integers or masks of such values, which the twins then followed.
    narrow_reduction: bool = False  # It summed 16-bit tensors over the ranks.


@dataclass
class _Twin:
    """What is known of one storage."""

    narrow_maths: bool
    values: Tensor | None = (
        None  # All its elements in fp32. None if it holds no floats, or if they could not be followed.
    )
    original: Tensor | None = None  # The elements that `values` stands for. If they have changed, it is out of date.
    is_lost: bool = False  # Its values could not be followed.


def _has_a_twin(x: Tensor) -> bool:
    return x.dtype in (*_NARROW, torch.float32)


def _whole_storage(x: Tensor) -> Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _tensors(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_meta]


class Widening(TorchDispatchMode):
    """Within this context, ATen ops are observed. Without `keeps_values`, no twin is computed, which saves memory."""

    def __init__(self, keeps_values: bool) -> None:
        super().__init__()
        self._keeps_values, self._twins = keeps_values, WeakIdKeyDictionary()
        self._chose_on_narrow_maths = self._narrow_reduction = False

    def observation(self, results: Mapping[str, Tensor]) -> Observation:
        """Return what was seen of these results, which were made within the context."""
        twins = {label: self._twin(x) for label, x in results.items()}
        narrow = frozenset(label for label, twin in twins.items() if twin and twin.narrow_maths)
        followed = [label for label, twin in twins.items() if self._keeps_values and not (twin and twin.is_lost)]
        widened = {label: self._wide(results[label]).to(results[label].dtype) for label in followed}
        return Observation(narrow, widened, self._chose_on_narrow_maths, self._narrow_reduction)

    def lose(self, tensors: Iterable[Tensor]) -> None:
        """Note that 16-bit arithmetic went into these, which could not be followed."""
        for x in tensors:
            self._twins[x.untyped_storage()] = _Twin(narrow_maths=True, is_lost=True)

    def _twin(self, x: Tensor) -> _Twin | None:
        twin = self._twins.get(x.untyped_storage())
        if twin is None or twin.original is None:
            return twin
        if twin.original.dtype != x.dtype:  # Its bits are read as another dtype.
            return _Twin(twin.narrow_maths)
        if not same_bits(twin.original, _whole_storage(x)):  # Something that is not seen has written to it.
            del self._twins[x.untyped_storage()]
            return None
        return twin

    def _wide(self, x: Tensor) -> Tensor:
        if not _has_a_twin(x) or x.layout != torch.strided or x.is_meta:
            return x
        twin = self._twin(x)
        if twin is None or twin.values is None:
            return x.float()
        return twin.values.as_strided(x.shape, x.stride(), x.storage_offset())

    def _keep(self, x: Tensor, wide: object, narrow_maths: bool, before: _Twin | None) -> None:
        """Note the twin of a tensor that an op has made or written. `before` is that of its storage until then."""
        narrow_maths |= before is not None and before.narrow_maths
        if before is not None and before.is_lost:
            return
        if not (_has_a_twin(x) and isinstance(wide, Tensor)):
            self._twins[x.untyped_storage()] = _Twin(narrow_maths)
            self._chose_on_narrow_maths |= narrow_maths and not _has_a_twin(x)
            return
        original = _whole_storage(x).clone()
        values = original.to(torch.float32, copy=True) if before is None or before.values is None else before.values
        values.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(wide)
        self._twins[x.untyped_storage()] = _Twin(narrow_maths, values, original)

    def _in_fp32(
        self, op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Tensor] | None:
        """What the op returns and writes when it gets the twins. None if it does not run in fp32."""
        written = {id(x) for x in _tensors(written_by(op, args, kwargs))}

        def widened(x: object) -> object:
            if isinstance(x, Tensor):
                return self._wide(x).clone() if id(x) in written else self._wide(x)
            return torch.float32 if x in _NARROW else x

        args, kwargs = tree_map(widened, (args, kwargs))
        with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):
            return _tensors((op(*args, **kwargs), written_by(op, args, kwargs)))
        return None

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        if any(kind is not Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A subclass, such as DTensor, first turns the op into ops on plain tensors.
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0].removesuffix("_")
        if op.is_view or torch.Tag.inplace_view in op.tags or name in _NEW_MEMORY:
            return op(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        twins = {id(x): self._twin(x) for x in inputs}
        is_narrow = any(x.dtype in _NARROW for x in inputs) or kwargs.get("dtype") in _NARROW
        if not (is_narrow or any(twins.values())):
            return op(*args, **kwargs)
        inherits = any(twin and twin.narrow_maths for twin in twins.values())
        if op.namespace != "aten":
            return self._foreign(op, args, kwargs, is_narrow, inherits)

        is_lost = any(twin and twin.is_lost for twin in twins.values())
        wide = self._in_fp32(op, args, kwargs) if self._keeps_values and not is_lost else None
        returned = op(*args, **kwargs)
        written = _tensors(written_by(op, args, kwargs))
        outputs = [*_tensors(returned), *written]
        if self._keeps_values and (wide is None or [x.shape for x in wide] != [x.shape for x in outputs]):
            if inherits:  # Otherwise it is a fused kernel for 16 bits only, such as flash attention, and earns nothing.
                self.lose(outputs)
            return returned
        computes = name not in _MOVES and any(x.dtype in _NARROW for x in outputs)
        only_read = {id(x.untyped_storage()) for x in inputs} - {id(x.untyped_storage()) for x in written}
        for index, x in enumerate(outputs):
            if id(x.untyped_storage()) not in only_read:  # Some views do not say that they are.
                self._keep(x, wide[index] if wide else None, inherits or computes, twins.get(id(x)))
        return returned

    def _foreign(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_narrow: bool, inherits: bool
    ) -> object:
        """A custom op is a kernel of its own, and earns nothing. A collective passes on what its inputs have earned."""
        returned = op(*args, **kwargs)
        if "c10d" in op.namespace:
            self._narrow_reduction |= is_narrow and "reduce" in op.__name__
            if inherits:
                self.lose(_tensors((returned, args)))
        return returned


def note_unseen_narrow_maths(tensors: Iterable[Tensor], has_any: Callable[[], bool]) -> None:
    """Report the 16-bit arithmetic of a kernel outside ATen. `has_any` is asked only while the kernel is observed."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Widening) and has_any():
            mode.lose(tensors)
