"""Writing down each ATen op that runs.

The op itself runs as it is, so the code sees its usual dtypes, strides and errors. It also runs on the values in fp64.
Those make every choice, and are what the translation is later held to.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from . import table
from .decompositions import OWN, decomposition_of
from .memory import Memory, fills_its_storage
from .nodes import Node, Untranslatable, Varying, is_inexact, widest

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
_READ_ONLY_A_SHAPE = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TAKE_VARYING_NUMBERS = ("add", "sub", "mul", "div", *_COMPARISONS)
_16_BITS = (torch.bfloat16, torch.float16)
_TAKE_INDICES = ("index", "index_put")


def _tensors(*trees: object) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _is_mask(x: Tensor | None) -> bool:
    return x is not None and x.dtype in (torch.bool, torch.uint8)


def _is_exact(node: Node) -> bool:
    """Return whether rounding cannot move its values: they are integers, or depend on no input of floats."""
    while node.op in ("read", "clone", "cast") and is_inexact(node.dtype):
        node = node.args[0]
    return not (node.from_floats and is_inexact(node.dtype))


def written_by(op: OpOverload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Return the arguments that the op writes in place, by name."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs)
    writable = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return {name: given[name] for name in writable if name in given}


class Recorder(TorchDispatchMode):
    """Within this context, every ATen op is recorded.

    Attributes:
        is_casting: Set it while the code's own cast runs. Any other cast is a detail of how torch computes an op.
        took: The values that the code took into Python, or that are held as constants for want of a translation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.memory, self.is_casting = Memory(), False
        self.took: list[Node] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._decomposing: list[OpOverload] = []
        self._own_storages: set[int] = set()
        self._made_below_autograd = WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if subclasses := [kind for kind in types if kind is not Tensor and not issubclass(kind, torch.nn.Parameter)]:
            raise Untranslatable(f"it uses a {subclasses[0].__name__}, and only plain tensors can be followed")
        kwargs, inputs = kwargs or {}, _tensors(args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if written := written_by(op, args, kwargs):
            return self._in_place(op, args, kwargs, written)
        returned = op(*args, **kwargs)
        outputs, storages = _tensors(returned), [x.untyped_storage() for x in inputs]
        if not outputs:
            return self._as_python(op, args, kwargs) if inputs and returned is not None else returned
        if all(any(x.untyped_storage() is storage for storage in storages) for x in outputs):
            for x in filter(fills_its_storage, outputs):  # A reshape belongs to the turn of a loop that made it.
                self.memory.read(x)
            return returned
        self.own(outputs)
        if op is aten.clone.default and (args[0].is_conj() or args[0].is_neg()):
            self._made_below_autograd[returned] = True  # torch resolves such a view before the op that reads it.
        args, kwargs = self._as_autograd_sees((args, kwargs))
        return self._computed(op, args, kwargs, returned)

    def own(self, tensors: Iterable[Tensor]) -> None:
        """Note that these were made for the recording, so that a write to them need not be undone."""
        self._own_storages.update(x.untyped_storage()._cdata for x in tensors)

    @contextlib.contextmanager
    def undoing_writes(self) -> Iterator[None]:
        """After this context, each tensor from outside the recording has its earlier values again."""
        try:
            yield
        finally:
            for x, before in reversed(self._overwritten):
                x.data.copy_(before)

    def take(self, x: Tensor) -> Tensor:
        """Return the truth's values of x, on which the recording now depends."""
        self.took.append(self.memory.read(x))
        return self.memory.exact(x)

    def node_for_autograd(self, x: Tensor, has_gradient: bool) -> Node:
        node = self.memory.read(x)
        if node.has_gradient and not has_gradient:
            node = self.memory.add("stop_gradient", (node,), x)
            node.has_gradient = False
        return node

    def _as_autograd_sees(self, arguments: Any) -> Any:
        """Replace each tensor that is detached, or used under `no_grad`, by one that passes no gradient."""

        def seen(x: object) -> object:
            if not isinstance(x, Tensor) or (x.requires_grad and torch.is_grad_enabled()):
                return x
            if x in self._made_below_autograd or not (self.memory.knows(x) and self.memory.read(x).has_gradient):
                return x
            stand_in = x.clone()
            self.memory.write(stand_in, self.node_for_autograd(x, False), self.memory.exact(x))
            return stand_in

        return arguments if self._decomposing else tree_map(seen, arguments)

    @contextlib.contextmanager
    def _inside(self, op: OpOverload) -> Iterator[None]:
        """Record the ops that stand for this one."""
        self._decomposing.append(op)
        try:
            with self:
                yield
        finally:
            self._decomposing.pop()

    def _in_fp64(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        def widened(x: object) -> object:
            if isinstance(x, Tensor):
                return self.memory.exact(x)
            return widest(x) if isinstance(x, torch.dtype) else x

        return function(*tree_map(widened, args), **tree_map(widened, kwargs))

    def _as_python(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        self.took += map(self.memory.read, _tensors(args, kwargs))
        return self._in_fp64(op, args, kwargs)

    def _assign(self, target: Tensor, value: Tensor) -> None:
        if value.dtype != target.dtype:
            with self._inside(aten._to_copy.default):
                value = aten._to_copy(value, dtype=target.dtype)
        self.memory.write(target, self.memory.read(value), self.memory.exact(value))

    def _drawn(self, outputs: Sequence[Tensor]) -> None:
        for x in outputs:
            node = self.memory.constant(exact := x.to(widest(x.dtype)), x)
            node.is_random = True
            self.memory.write(x, node, exact)

    def _in_place(self, op: OpOverload, args: Args, kwargs: Kwargs, written: Mapping[str, Any]) -> Any:
        targets, name = _tensors(written), op.overloadpacket.__name__
        for x in targets:
            self.memory.exact(x)  # One that is a constant must be read before it changes.
            if x.untyped_storage()._cdata not in self._own_storages:
                self._overwritten.append((x, x.clone()))
        if torch.Tag.nondeterministic_seeded in op.tags:
            returned = op(*args, **kwargs)
            self._drawn(targets)
            return returned

        pure = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        pure_args, pure_kwargs = self._as_autograd_sees((args, {k: x for k, x in kwargs.items() if k not in written}))
        if pure == name and not written.keys() <= kwargs.keys():  # It writes beside its results, as a BatchNorm does.
            return self._computed(op, pure_args, kwargs, op(*args, **kwargs))
        if op.namespace != "aten" or not hasattr(aten, pure):
            raise Untranslatable(f"{op} has no translation")
        with self._inside(op):
            values = _tensors((OWN.get(pure) or getattr(aten, pure))(*pure_args, **pure_kwargs))
        returned = op(*args, **kwargs)
        for target, value in zip(targets, values, strict=True):
            self._assign(target, value.reshape(target.shape))
        return returned

    def _computed(self, op: OpOverload, args: Args, kwargs: Kwargs, returned: Any) -> Any:
        """Record an op that has made new tensors, and return what the code is to see of them."""
        name, outputs = op.overloadpacket.__name__, _tensors(returned)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._drawn(outputs)
        elif name in _READ_ONLY_A_SHAPE or name.endswith("_like") or not _tensors(args, kwargs):
            self._from_nothing(op, args, kwargs, outputs[0])
        elif name == "_to_copy":
            self._cast(args[0], returned)
        elif name in _TAKE_INDICES and any(map(_is_mask, args[1])):
            with self._inside(op):
                decomposed = _without_masks(op, *args)
            return self._same_as(returned, decomposed)
        elif name in ("sort", "topk") and not is_inexact(args[0].dtype) and not self.memory.read(args[0]).from_floats:
            return self._as_constants(op, args, kwargs)  # Only torch knows in what order it leaves equal integers.
        elif op.namespace == "aten" and (entry := table.entry_for(op)):
            return self._translated(op, entry, args, kwargs, returned)
        elif (decomposed := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return self._same_as(returned, decomposed)
        elif not any(is_inexact(x.dtype) for x in outputs):
            return self._as_constants(op, args, kwargs)
        elif not all(_is_exact(self.memory.read(x)) for x in _tensors(args, kwargs)):
            raise Untranslatable(f"{op} has no translation")
        else:  # Its floats only stand for integers, as when `histc` counts the tokens of each expert.
            for x, exact in zip(outputs, _tensors(self._as_python(op, args, kwargs)), strict=True):
                self.memory.write(x, self.memory.constant(exact, x), exact)
        return returned

    def _as_constants(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Record an op that gives integers. Those are exact, so it is enough to know the truth's."""
        returned = self._as_python(op, args, kwargs)
        for x in _tensors(returned):
            self.memory.write(x, self.memory.constant(x, x), x)
        return returned

    def _from_nothing(self, op: OpOverload, args: Args, kwargs: Kwargs, x: Tensor) -> None:
        if "empty" in op.__name__:  # It starts as a kernel's memory does.
            exact = (
                torch.full_like(x, torch.nan, dtype=widest(x.dtype)) if is_inexact(x.dtype) else ~torch.zeros_like(x)
            )
        elif "dtype" in (each.name for each in op._schema.arguments):
            exact = op(*args, **{**kwargs, "dtype": widest(x.dtype)})
        else:
            exact = x.to(widest(x.dtype))
        self.memory.write(x, self.memory.constant(exact, x), exact)

    def _cast(self, x: Tensor, y: Tensor) -> None:
        """The truth keeps only those roundings that are part of the maths: to integers, and to fp8."""
        node, exact = self.memory.read(x), self.memory.exact(x).to(y.device)
        if self._decomposing and x.dtype in _16_BITS and y.dtype is torch.float32:
            node = self.memory.add("clone", (node,), y)  # Not every form of the op computes in fp32, as this one does.
        elif y.dtype != x.dtype:
            is_own = self.is_casting and not self._decomposing and y.dtype in _16_BITS
            node = self.memory.add("cast", (node, x.dtype, is_own), y)
            exact = exact.to(y.dtype if y.element_size() == 1 else widest(y.dtype))
        self.memory.write(y, node, exact)

    def _decomposed(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        decomposition = decomposition_of(op)
        if decomposition is None or self._decomposing.count(op) > 2:  # Some of torch's lead back to the op itself.
            return NotImplemented
        with self._inside(op):
            return decomposition(*args, **kwargs)

    def _same_as(self, returned: Any, decomposed: Any) -> Any:
        """Give the op's own results, which have the strides that the code expects, the values of its decomposition."""
        for x, value in zip(tree_leaves(returned), tree_leaves(decomposed), strict=False):
            if isinstance(x, Tensor) and isinstance(value, Tensor) and x.shape == value.shape:
                self._assign(x, value)
        return returned

    def _translated(self, op: OpOverload, entry: table.Entry, args: Args, kwargs: Kwargs, returned: Any) -> Any:
        name, outputs, memory = op.overloadpacket.__name__, _tensors(returned), self.memory
        if name in _COMPARISONS and isinstance(args[1], float) and is_inexact(args[0].dtype):
            args = (args[0], _as_compared(args[1], memory.exact(args[0]), args[0].dtype))
        if entry.promotes:
            with self._inside(op):
                args = _promoted(name, args, outputs[0].dtype)
        exacts = _tensors(self._in_fp64(entry.in_torch or op, args, kwargs))
        if name == "nonzero":  # Its length is the truth's.
            self.took.append(memory.read(args[0]))
            returned, outputs = exacts[0], exacts

        def as_argument(x: object) -> object:
            if isinstance(x, list | tuple):
                return [as_argument(each) for each in x]
            if name in _TAKE_VARYING_NUMBERS and isinstance(x, int | float):
                return Varying(x)
            return memory.read(x) if isinstance(x, Tensor) else x

        named = {key: as_argument(x) if isinstance(x, Tensor | list | tuple) else x for key, x in kwargs.items()}
        step = memory.add(entry.name, tuple(map(as_argument, args)), returned if len(outputs) == 1 else None, **named)
        held = [x.dtype for x in _tensors(args, kwargs) if x.dtype.is_floating_point]
        for index, (x, exact) in enumerate(zip(outputs, exacts, strict=True)):
            if index >= entry.results:
                node = memory.constant(exact, x)
                node.from_floats = step.from_floats
            else:
                node = step if len(outputs) == 1 else memory.add("item", (step, index), x)
            if x.dtype.is_floating_point and any(dtype.itemsize > x.dtype.itemsize for dtype in held):
                node = memory.add("cast", (node, max(held, key=lambda dtype: dtype.itemsize), False), x)
            memory.write(x, node, exact)
        return returned


def _without_masks(op: OpOverload, x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Tensor:
    """Index with integers. Writing one number needs none, and so does not depend on how many places get it."""
    if rest and rest[0].numel() == 1 and not any(rest[1:]) and len(indices) == 1 and (mask := indices[0]) is not None:
        return torch.where(mask.bool().view(*mask.shape, *[1] * (x.ndim - mask.ndim)), rest[0].view(()).to(x.device), x)
    integers: list[Tensor | None] = []
    for index in indices:
        integers += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return op(x, integers, *rest)


def _as_compared(number: float, exact: Tensor, dtype: torch.dtype) -> float:
    """torch compares with a number as the dtype holds it. A truth that was filled with that number has it unrounded."""
    return number if (exact == number).any() else torch.tensor(number, dtype=dtype).item()


def _promoted(name: str, args: Args, dtype: torch.dtype) -> list[Any]:
    """Give an elementwise op's operands the kind of dtype that it computes in, which JAX would choose otherwise."""
    if name in _COMPARISONS:
        dtype = torch.result_type(*args)

    def promoted(index: int, x: object) -> object:
        if not isinstance(x, Tensor) or is_inexact(x.dtype) or (name == "where" and index == 0):
            return x
        return x.to(dtype)

    return [promoted(index, x) for index, x in enumerate(args)]
