"""Running the reference on the tensors that the model's modules really got and gave."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from ...budget.aten.memory import fills_its_storage
from ..calls import RETURNED, WRITTEN, Crossing, ModuleCall, Seen
from ..masks import in_the_form_of, is_mask
from ..parts import Part, Port
from ..sharing import Form, Sharing, carries_more, paired
from ..values import Place, as_real, is_followed, places, plain_values, replaced_in_place
from ..weights import Role, Weight
from .cutting import OpenPart, finished
from .hooking import Named
from .observing import results_of
from .recording import Offer, PartMemory, PartRecorder, storage_of


class _Entered(NamedTuple):
    part: OpenPart
    arguments: Named
    passed: dict[str, tuple[Tensor, Tensor, int]]  # by path: the caller's tensor, the module's, and that one's version


class _Elsewhere(NamedTuple):
    """A storage that belongs to one part. Another may still get at it, through an attribute or a hook."""

    call: ModuleCall
    port: Port | None = None  # if the model has its values, and no gradient flows through it
    strides: tuple[int, ...] = ()


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def forms_of(found: list[Place]) -> dict[str, Form]:
    return {
        path: Form(as_real(x.detach()).shape, x.is_floating_point() or x.is_complex(), in_object)
        for path, x, in_object, _ in found
        if isinstance(x, Tensor) and is_followed(x)
    }


class Follower:
    """A `Listener` that swaps each tensor at a shared boundary for the model's, and records the code in between.

    Args:
        weights: The reference's, by its names.
        sharing: It pairs the calls.
        backward: Whether gradients are followed.
        in_own_dtypes: Whether the reference keeps its dtypes. Otherwise it runs in the model's, and so shows where
            eager code rounds.

    Attributes:
        tensors: What the reference is to have in place of its weights.
    """

    def __init__(self, weights: Mapping[str, Weight], sharing: Sharing, backward: bool, in_own_dtypes: bool) -> None:
        self._sharing, self._backward, self._in_own_dtypes = sharing, backward, in_own_dtypes
        self._entered: list[_Entered | None] = []
        self._open: list[OpenPart] = []
        self._weights: dict[int, Offer] = {}
        self._elsewhere = WeakIdKeyDictionary()  # an `_Elsewhere` for each storage that belongs to some part
        tensors = {weight: self._stand_in(weight) for weight in dict.fromkeys(weights.values())}
        self.tensors = {name: tensors[weight] for name, weight in weights.items()}
        self.recorder = PartRecorder()
        self.parts: list[Part] = []
        self.shown: set[Seen] = set()

    def _stand_in(self, weight: Weight) -> Tensor:
        x = weight.value.detach().to(weight.own.dtype if self._in_own_dtypes else weight.value.dtype)
        may_change = weight.role is not Role.PARAMETER
        if may_change or not (x.is_contiguous() and fills_its_storage(x)) or storage_of(x) in self._weights:
            x = x.clone(memory_format=torch.contiguous_format)
        is_trained = self._backward and weight.is_trained
        if not may_change:
            x = nn.Parameter(x, is_trained)

        def port() -> Port:
            value = x.detach().to(weight.value.dtype, copy=may_change)
            label = self._open[-1].call.relative(weight.name)
            return Port(label, as_real(value), self._open[-1].call.given.time, weight=weight, is_trained=is_trained)

        self._weights[storage_of(x)] = Offer(x, port)
        return x

    def _from_outside(self, x: Tensor) -> Offer | None:
        """Find a weight. Any other float that comes past the boundaries, as by an attribute, joins the two parts."""
        if storage_of(x) in self._weights:
            return self._weights[storage_of(x)]
        call, port, strides = self._elsewhere.get(x.untyped_storage(), _Elsewhere(self._open[-1].call))
        if port is not None:
            return Offer(x.detach().as_strided(port.value.shape, strides, 0), lambda: port)
        if x.untyped_storage() in self._elsewhere or any(part.memory.computed(x) for part in self._open[:-1]):
            is_above = any(part.call is call for part in self._open[:-1])
            self._sharing.refuse(self._open[-1].call if is_above else call)
        return None

    def _note(self, x: Tensor, part: OpenPart, port: Port) -> None:
        if x.is_floating_point() and storage_of(x) not in self._weights:
            is_plain = fills_its_storage(x) and not x.requires_grad
            self._elsewhere[x.untyped_storage()] = _Elsewhere(part.call, port if is_plain else None, x.stride())

    def _partners(self, call: ModuleCall, crossing: Crossing, found: list[Place]) -> dict[str, tuple[str, Tensor]]:
        """Map the reference's paths to the model's, each with the model's values in the reference's form."""
        plain, forms = plain_values(found), forms_of(found)
        pairs = paired(crossing, forms, plain)
        partners = {path: (ours, crossing.tensors[ours].value) for path, ours in pairs.items()}
        for path, theirs, *_ in found:
            seen = crossing.tensors.get(ours := pairs.get(path, path))
            if seen and path in forms and isinstance(theirs, Tensor) and not (seen.requires_grad or seen.in_object):
                if (mask := in_the_form_of(seen.value, theirs)) is not None:
                    partners[path] = ours, mask
        if carries_more(crossing, [ours for ours, _ in partners.values()], plain):
            self._sharing.refuse(call)
        return {
            path: (ours, x if x.shape == forms[path].shape else x.reshape(forms[path].shape))
            for path, (ours, x) in partners.items()
        }

    def _cross(
        self, call: ModuleCall, crossing: Crossing, found: list[Place], maker: OpenPart | None, reader: OpenPart | None
    ) -> dict[str, Tensor]:
        """Note the tensors as results of one part and as inputs of another, and return the other's copies."""
        partners, copies = self._partners(call, crossing, found), {}
        for path, x, *_ in found:
            if not (isinstance(x, Tensor) and is_followed(x)):
                continue
            ours, value = partners.get(path, (path, as_real(x.detach())))
            seen = crossing.tensors[ours] if path in partners else None
            if not value.is_floating_point():
                value = value.to(x.dtype)
            if seen and maker:
                maker.add_result(self.recorder, x, port := Port.at(maker.call, call, crossing, ours, value, seen))
                if crossing is call.made:
                    self._note(x, maker, dataclasses.replace(port, is_trained=False))
            if reader:
                copies[path] = self._copy_for(reader, x, Port.at(reader.call, call, crossing, ours, value, seen))
            self.shown.update([seen] if seen else [])
        if crossing.random_state:
            crossing.random_state.restore()
        return copies

    def _copy_for(self, reader: OpenPart, x: Tensor, port: Port) -> Tensor:
        copy = torch.empty_like(x, dtype=x.dtype if self._in_own_dtypes or x.is_complex() else port.value.dtype)
        as_real(copy).copy_(port.value)
        if port.seen and port.seen.requires_grad:
            port.is_trained = True
            with torch.enable_grad():
                copy = copy.requires_grad_().clone()  # A leaf could not be written to.
        self.recorder.own([copy])
        reader.memory.offer(copy, lambda: port if port.seen else dataclasses.replace(port, value=port.value.clone()))
        if port.seen:
            self._note(copy, reader, port)
        return copy

    def enter(self, name: str, module: nn.Module, arguments: Named, positional: int) -> Named:
        if (call := self._sharing.enter(name)) is None:
            self._entered.append(None)
            return arguments
        with _unrecorded():
            part, found = OpenPart(call, PartMemory(self._from_outside)), list(places(arguments))
            copies = self._cross(call, call.given, found, self._open[-1] if self._open else None, part)
            part.masks = {path: x for path, x in copies.items() if path in call.given.plain and is_mask(x)}
            part.remarks = [
                f"it gets {path}={call.given.plain[path]!r}, where the reference gets {x!r}"
                for path, x in plain_values(found).items()
                if call.given.plain.get(path, x) != x
            ]
            passed = {
                path: (x, copies[path], copies[path]._version)
                for path, x, _, can_be_replaced in found
                if isinstance(x, Tensor) and path in copies and not can_be_replaced
            }
            arguments = replaced_in_place(arguments, copies)
        self._entered.append(_Entered(part, arguments, passed))
        self._open.append(part)
        self.recorder.turn_to(part.memory)
        return arguments

    def leave(self, returned: object) -> object:
        if (entered := self._entered.pop()) is None:
            return returned
        (part, arguments, passed), parent = entered, self._open[-2] if len(self._open) > 1 else None
        with _unrecorded():
            changed = {path for path, (_, x, version) in passed.items() if x._version != version}
            named, found = results_of(arguments, returned, changed)
            copies = self._cross(part.call, part.call.made, found, part, parent)
            self._sharing.leave()
            self._finish(part)
        self._open.pop()
        if parent is None:
            return returned
        self.recorder.turn_to(parent.memory)
        for path in changed:
            passed[path][0].copy_(copies.pop(f"{WRITTEN}.{path}"))
        for path in passed.keys() - changed:
            if f"{WRITTEN}.{path}" in part.call.made.tensors and not parent.memory.lost:
                with _unrecorded():
                    parent.overwritten.append((part.call, path, parent.memory.read(passed[path][0].detach())))
        return replaced_in_place(named, copies)[RETURNED]

    def _finish(self, part: OpenPart) -> None:
        self.parts.append(done := finished(part, self._sharing.members(part.call)))
        for port in done.inputs:  # Values that only the reference has would bring its own rounding with them.
            if port.call and not port.seen and port.value.is_floating_point() and not is_mask(port.value):
                self._sharing.refuse(port.call)
        for storage in part.memory.computed_storages():
            if storage._cdata not in self._weights and storage not in self._elsewhere:
                self._elsewhere[storage] = _Elsewhere(part.call)
        part.memory.free_values()
