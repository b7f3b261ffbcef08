"""A module's own code in the reference, as a function of what the model really gave it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from jax import Array
from torch import Tensor

from ..harness.poison import same_bits
from .calls import Batch, Crossing, ModuleCall, Observed, Seen
from .cotangents import Cotangents
from .sharing import Sharing
from .weights import Stored, Weight

Function = Callable[[Mapping[str, Array]], dict[str, Array]]  # Its keys count the inputs and the results: "0", "1".


@dataclass(eq=False)
class Port:
    """One tensor that a part reads or makes.

    Attributes:
        label: What a report calls it.
        value: The model's values in the reference's shape, or the reference's own if the model has no such tensor.
        time: When it crossed a module's boundary.
        call: The call whose boundary that is.
        seen: What was seen of it in the model.
        weight: Or the weight that it is.
        is_trained: Whether a gradient flows through it in the reference.
        is_a_set: Whether it holds the ids of a top-k, which may come in any order.
    """

    label: str
    value: Tensor
    time: int = 0
    call: ModuleCall | None = None
    seen: Seen | None = None
    weight: Weight | None = None
    is_trained: bool = False
    is_a_set: bool = False

    @classmethod
    def at(
        cls, part: ModuleCall, call: ModuleCall, crossing: Crossing, path: str, value: Tensor, seen: Seen | None
    ) -> "Port":
        """Make a port of `part`'s for a tensor that enters or leaves `call`, which is that call or one within it."""
        label = path if call is part else f"{part.relative(call.name)}.{path}"
        return cls(label, value, crossing.time, call, seen)

    @property
    def gradient(self) -> Tensor | None:
        """What the model's code that reads it gave as its gradient."""
        return self._reshaped(self.seen.gradient) if self.seen else None

    @property
    def cotangent(self) -> Tensor | None:
        """What the model's code that makes it got as its gradient."""
        return self._reshaped(self.seen.cotangent) if self.seen else None

    def _reshaped(self, x: Tensor | None) -> Tensor | None:
        return x if x is None else x.reshape(self.value.shape)


def has_the_same_values(one: Port, other: Port) -> bool:
    return one.value is other.value or same_bits(one.value, other.value.to(one.value.device))


@dataclass(eq=False)
class Part:
    """A module's own code. It reads its arguments and its children's results, and makes their arguments and its own.

    Attributes:
        members: The model's call, and those within it that the reference does not share.
        function: The code, in JAX. Like parts have the very same function, and so share their compiled code.
        without_casts: It makes the function without the code's casts to 16 bits, at which a budget allows a rounding.
        choices: The ids of rankings that no boundary shows, as the reference chose them in the model's dtypes. They
            come after `results` among the function's results.
        is_tied_to_choices: Whether the code took such ids into Python, so that it is right for those ids alone.
        tables: What identifies the constants and the buffers that it holds in 16 bits.
        uses: Every tensor of the model's whose values it needs.
        lost: Why there is no function.
        lost_gradients: Why its gradients cannot be had.
        is_random: Whether it draws random numbers.
        has_convolutions: Whether it has any, since tf32 has a switch of its own for those.
        disagrees: A function of a result's number and its truth, which says whether torch computes other values.
        masks: The masks that only the reference gets here, by path.
        overwritten: Each child, with an argument that it writes only in the model, and that the code reads later.
        remarks: What would explain a failure.
    """

    members: Sequence[ModuleCall]
    function: Function | None = None
    without_casts: Callable[[], Function] | None = None
    inputs: list[Port] = field(default_factory=list)
    results: list[Port] = field(default_factory=list)
    choices: list[Tensor] = field(default_factory=list)
    is_tied_to_choices: bool = False
    tables: frozenset[str] = frozenset()
    uses: list[Seen] = field(default_factory=list)
    lost: str = ""
    lost_gradients: str = ""
    is_random: bool = False
    has_convolutions: bool = False
    disagrees: Callable[[int, Tensor], bool] | None = None
    masks: dict[str, Tensor] = field(default_factory=dict)
    overwritten: list[tuple[ModuleCall, str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def call(self) -> ModuleCall:
        return self.members[0]

    def weight_gradients(self) -> dict[str, Tensor]:
        """Return what the model's own code here added to each parameter's gradient."""
        totals: dict[str, Tensor] = {}
        for member in self.members:
            for name, x in member.weight_gradients.items():
                totals[name] = (totals[name].double() + x).to(x.dtype) if name in totals else x
        return totals


class Followed(NamedTuple):
    """A run of the reference on the model's tensors."""

    parts: list[Part]  # in the order in which they ended
    shown: set[Seen]  # The tensors of the model's that have a partner.
    rankings: list[Tensor] | None  # The ids of each top-k in the run. None if it has some that cannot be imposed.


class Side(Protocol):
    """A model in one framework, in the role of the model or of the reference."""

    @property
    def kind(self) -> str:
        """Its class's or its function's name."""

    def module_names(self) -> list[str]: ...

    def takes_tf32(self, in_convolutions: bool) -> bool:
        """Return whether its framework is set to multiply fp32 in tf32 on a GPU."""

    def state(self) -> dict[str, Stored]:
        """Return its parameters and buffers, under each of their names."""

    def observe(self, batch: Batch, cotangents: Cotangents | None, device: torch.device) -> Observed:
        """Run it as it is, and keep what each module got and gave. With `cotangents`, run the backward too."""

    def follow(
        self, batch: Batch, weights: Mapping[str, Weight], sharing: Sharing, backward: bool, device: torch.device
    ) -> Followed:
        """Run it on the tensors that the model's modules got and gave, and cut it into parts."""

    def own_gradients(self, name: str, call: ModuleCall, weights: Mapping[str, Weight]) -> dict[Weight, Tensor]:
        """Return the weights' gradients that its module of this name gives for the model's call, if it takes that."""

    def run_in_fp64(
        self,
        batch: Batch,
        weights: Mapping[str, Tensor],
        sharing: Sharing,
        rankings: Sequence[Tensor],
        at_boundary: Callable[[Seen, Tensor], Tensor],
    ) -> int:
        """Run it from end to end with these rankings, and return how many tokens it would have ranked otherwise.

        `at_boundary` gets each tensor that the model has too, and returns what is to take its place.
        """
