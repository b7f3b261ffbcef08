"""Recording one part at a time, while the whole reference runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...budget.aten.memory import Contents, Memory
from ...budget.aten.nodes import Node, Untranslatable
from ...budget.aten.python_calls import PythonCalls
from ...budget.aten.recorder import Args, Kwargs, Recorder
from ...errors import describe, is_out_of_room, origin
from ..parts import Port
from ..values import as_real

_RANKINGS = ("topk", "sort", "argmax", "argmin", "max.dim", "min.dim")


class Offer(NamedTuple):
    """A tensor that becomes an input of a part if the part reads it."""

    tensor: Tensor  # It fills its storage.
    port: Callable[[], Port]


class Choice(NamedTuple):
    node: Node  # the ids of a ranking
    ids: Tensor  # as they fell in the model's dtypes
    is_the_truths: bool
    is_a_topk: bool


def storage_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class PartMemory(Memory):
    """The steps of one part. `from_outside` finds the weights, and the tensors that other parts have made.

    Attributes:
        ports: The port of each input so far.
        lost: Why the part could not be recorded.
    """

    def __init__(self, from_outside: Callable[[Tensor], Offer | None]) -> None:
        super().__init__()
        self._from_outside = from_outside
        self._offers: dict[int, Offer] = {}
        self._inputs: dict[int, Node] = {}
        self.ports: dict[Node, Port] = {}
        self.took: list[Node] = []
        self.choices: list[Choice] = []
        self.lost = ""

    def offer(self, x: Tensor, port: Callable[[], Port]) -> None:
        self._offers[storage_of(x)] = Offer(x, port)

    def _offer_of(self, x: Tensor) -> Offer | None:
        if storage_of(x) not in self._offers and not super().knows(x) and (offer := self._from_outside(x)):
            self._offers[storage_of(x)] = offer
        return self._offers.get(storage_of(x))

    def computed(self, x: Tensor) -> bool:
        """Return whether this part has computed x from its inputs of floats."""
        return super().knows(x) and self._contents[x.untyped_storage()].node.from_floats

    def computed_storages(self) -> list[torch.UntypedStorage]:
        """Return the storages of all such tensors that are still alive."""
        return [storage for storage, contents in self._contents.items() if contents.node.from_floats]

    def knows(self, x: Tensor) -> bool:
        return self._offer_of(x) is not None or super().knows(x)

    def _input(self, offer: Offer) -> Node:
        if (key := storage_of(offer.tensor)) not in self._inputs:
            x = as_real(offer.tensor.detach())
            node = self._inputs[key] = self.add("input", ("",), x)
            node.has_gradient, node.from_floats = offer.tensor.requires_grad, x.is_floating_point()
            self.ports[node] = offer.port()
        return self._inputs[key]

    def _of(self, x: Tensor) -> Contents:
        if not super().knows(x) and (offer := self._offer_of(x)):
            whole = as_real(offer.tensor.detach())
            self.write(whole, self._input(offer), whole)
        return super()._of(x)

    def unchanged_input(self, x: Tensor) -> Node | None:
        """Return the input that x is, if the part has done nothing to it. That needs no copy in fp64."""
        if (offer := self._offer_of(x)) is None:
            return None
        forms = ((y.shape, y.stride(), y.storage_offset(), y.dtype, y.requires_grad) for y in (x, offer.tensor))
        if len(set(forms)) > 1 or x.is_conj():
            return None
        node = self._input(offer)
        return None if super().knows(x) and self._contents[x.untyped_storage()].node is not node else node

    def free_values(self) -> None:
        """Drop its copies in fp64 once it is finished. The garbage collector could let many layers' pile up."""
        self._contents.clear()
        self._offers.clear()

    def lose(self, error: Exception) -> None:
        what = str(error) if isinstance(error, Untranslatable) else describe(error).splitlines()[0]
        where = origin(error)["location"]
        self.lost = f"{what}, at {where}" if where else what


class PartRecorder(Recorder):
    """A recorder that can turn from one part to another. What it cannot record loses that part alone."""

    supports_higher_order_operators = True
    memory: PartMemory

    def __init__(self) -> None:
        super().__init__()
        self.rankings: list[Choice] = []
        self.turn_to(PartMemory(lambda x: None))

    def turn_to(self, memory: PartMemory) -> None:
        self.memory, self.took = memory, memory.took

    def __torch_dispatch__(self, op: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if not self.memory.lost:
            try:
                return super().__torch_dispatch__(op, types, args, kwargs)
            except Exception as error:
                if self._decomposing or is_out_of_room(error):
                    raise
                self.memory.lose(error)
        return op(*args, **(kwargs or {}))

    def _computed(self, op: OpOverload, args: Args, kwargs: Kwargs, returned: Any) -> Any:
        """Let each ranking fall as it does in the model's dtypes, since the model's later tensors follow that."""
        name = op.overloadpacket.__name__
        if not ({name, op.__name__} & {*_RANKINGS} and args[0].is_floating_point() and args[0].ndim):
            return super()._computed(op, args, kwargs, returned)
        *values, ids = returned if isinstance(returned, Sequence) else [returned]
        chosen, memory = ids.clone(), self.memory
        super()._computed(op, args, kwargs, returned)
        choice = Choice(memory.read(ids), chosen, torch.equal(ids, chosen), name == "topk")
        memory.write(ids, choice.node, chosen)
        if name in ("topk", "sort"):
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs)
            picked = memory.exact(args[0]).gather(given.get("dim", -1), chosen)
            memory.write(values[0], memory.read(values[0]), picked)
        memory.choices.append(choice)
        self.rankings.append(choice)
        return returned


class PartCalls(PythonCalls):
    _recorder: PartRecorder

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not self._recorder.memory.lost:
            try:
                return super().__torch_function__(func, types, args, kwargs)
            except Untranslatable as error:
                self._recorder.memory.lose(error)
        return func(*args, **(kwargs or {}))
