"""Calling a function's kernel, forward and backward."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..declare import Inputs, Kernel, tree
from ..declare.aliases import by_allocation
from ..declare.calling import Results, WrongResults, invoke
from ..declare.drawn import DrawnCall
from ..declare.fp4 import FP4, steps_of
from ..declare.slots import Slot
from ..row import Kind
from .conditions import calling_kernel
from .device import is_usable
from .failure import KernelFailure, no_backward
from .poison import Guarded

_REPLACED = "the kernel took this tensor out of its argument. If that is meant, allow it with mutates=..."


class Run(NamedTuple):
    """What one call of a kernel gave."""

    results: dict[str, Tensor]  # The outputs and the gradients, by label.
    damage: dict[str, str]  # By input: what the kernel wrote there that it must not have.
    backward_failure: KernelFailure | None = None

    @property
    def has_no_gradient(self) -> bool:
        """Whether gradients were asked for, and the kernel has no backward to give them."""
        return self.backward_failure is not None and self.backward_failure.kind is Kind.NO_BACKWARD


class Caller(Protocol):
    def __call__(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
        backward_count: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> Run:
        """Call the kernel once. A forward that gives no usable result raises `KernelFailure`.

        Args:
            inputs: Arguments to pass as they are. By default the kernel gets guarded copies of the case's own.
            cotangents: By the path of their result. By default they are the case's own.
            poison: Whether everything that the kernel allocates starts as NaN.
            backward: Whether to ask for the gradients too.
            backward_count: How often to run the backward through one graph. The last one counts.
            meanwhile: What to run after the forward, and again after the backward.
        """


class _Activation(torch.autograd.Function):
    """A leaf's memory, as the result of an op. In a model an input is one, and torch lets a kernel overwrite it."""

    @staticmethod
    def forward(ctx: FunctionCtx, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, *gradient: Tensor) -> Tensor:
        return gradient[0]


def _make_leaves(drawn: DrawnCall, tensors: dict[str, Tensor], frozen: Collection[str] = ()) -> dict[str, Tensor]:
    """Have the tensors whose gradients are judged require them. Returns their leaves, by the gradient's label."""
    leaves = {}
    for label, slot in drawn.call.gradients.items():
        if slot.path not in frozen:
            leaves[label] = tensors[slot.path].detach().requires_grad_()
            tensors[slot.path] = _Activation.apply(leaves[label])
    return leaves


def _cotangent_name(path: str) -> str:
    return f"cotangent of {path}"


class TorchCaller:
    """The `Caller` of a kernel that takes torch tensors, and has its backward in torch's autograd."""

    def __init__(
        self,
        drawn: DrawnCall,
        expected: Results,
        cotangents: Mapping[str, Tensor],
        *,
        kernel: Kernel | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        """`kernel` stands in for the op's. `frozen` has the paths of further inputs that need no gradient."""
        self._drawn, self._expected, self._cotangents = drawn, expected, cotangents
        self._kernel, self._frozen = kernel, frozen
        call = drawn.call
        # The case's own tensors that the kernel may overwrite
        self._writable = {path: call.tensors[path] for path, slot in call.inputs.items() if slot.writable}
        for path, x in cotangents.items():
            if call.cotangent(expected.slots[path]).writable:
                self._writable[_cotangent_name(path)] = x

    def __call__(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
        backward_count: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> Run:
        drawn, op = self._drawn, self._drawn.op
        guard_all = inputs is None and not drawn.case.window  # A windowed case is too large to copy.
        inputs, cotangents = inputs or drawn.inputs, cotangents or self._cotangents
        tensors = tree.tensors_in(inputs)
        guards = self._guards(tensors | {_cotangent_name(path): x for path, x in cotangents.items()}, guard_all)
        copies = {name: x for guard in guards for name, x in guard.tensors.items()}
        tensors = {path: copies.get(path, x) for path, x in tensors.items()}
        cotangents = {path: copies.get(_cotangent_name(path), x) for path, x in cotangents.items()}

        leaves = _make_leaves(drawn, tensors, self._frozen) if backward else {}
        arguments = tree.replaced(inputs, tensors)

        with calling_kernel(drawn, guards, poison):
            returned = invoke(op.kernel if self._kernel is None else self._kernel, op.reference, arguments)
        outputs, failure = read_results(self._expected, returned, drawn.device), None
        if meanwhile:
            meanwhile()
            outputs = read_results(self._expected, returned, drawn.device)  # Those in fp4 were copied to unpack them.
        # An output may be an overwritten input, which the backward is then free to overwrite again.
        results = {path: x.detach().clone() if op.mutates else x.detach() for path, x in outputs.items()}
        try:
            with calling_kernel(drawn, guards, poison):
                for _ in range(backward_count - 1):
                    _gradients(outputs, leaves, {path: x.clone() for path, x in cotangents.items()}, retain=True)
                results |= _gradients(outputs, leaves, cotangents)
        except KernelFailure as error:
            failure = error
            if not is_usable(drawn.device):  # The results cannot be read any more.
                raise
        if meanwhile and leaves and not failure:
            meanwhile()
        return Run(self._copies_of(results), self._damage(guards, tensors, arguments), failure)

    def _guards(self, tensors: Mapping[str, Tensor], guard_all: bool) -> list[Guarded]:
        """Whatever else is asked, the case's own tensors must outlive a kernel that may overwrite them."""
        return [
            Guarded(group)
            for group in by_allocation(tensors)
            if guard_all or any(x is self._writable.get(name) for name, x in group.items())
        ]

    def _copies_of(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A kernel may hand out a buffer that its next call writes again."""
        if not self._drawn.case.window:
            return {label: x.clone() for label, x in results.items()}
        slots = self._expected.slots | self._drawn.call.gradients
        return {label: self._drawn.windowed(slots[label], x) for label, x in results.items()}

    def _damage(self, guards: list[Guarded], passed: Mapping[str, Tensor], arguments: Inputs) -> dict[str, str]:
        """What the kernel did to its inputs, in their order. `passed` has the tensors that `arguments` began with."""
        left = tree.tensors_in(arguments)
        damage = {
            path: _REPLACED for path, x in passed.items() if left.get(path) is not x and path not in self._writable
        }
        for guard in guards:
            damage |= guard.damage(self._writable)
        order = [*passed, *map(_cotangent_name, self._cotangents)]
        return {name: damage[name] for name in order if name in damage}


def call_plainly(
    drawn: DrawnCall, expected: Results, tensors: Mapping[str, Tensor], cotangents: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """The results of one call on these very tensors, with no guard and no wait. With cotangents, the gradients too."""
    passed = dict(tensors)
    leaves = {} if cotangents is None else _make_leaves(drawn, passed)
    returned = invoke(drawn.op.kernel, drawn.op.reference, drawn.call.with_tensors(passed))
    outputs = read_results(expected, returned, drawn.device)
    results = {path: x.detach().clone() for path, x in outputs.items()}  # The backward may overwrite an output.
    return results | _gradients(outputs, leaves, cotangents or {})


def read_results(expected: Results, returned: object, device: str) -> dict[str, Tensor]:
    """A kernel's outputs by path, if each is a tensor of the right shape and dtype on the right device.

    Those in fp4 are unpacked, to the steps that `declare/fp4.py` describes.
    """
    try:
        outputs = expected.read(returned)
    except WrongResults as error:
        raise KernelFailure(Kind.MALFORMED, str(error), error.path) from error
    for path, slot in expected.slots.items():
        if isinstance(outputs[path], int | float) and path not in expected.nesting:  # A record may hold plain numbers.
            outputs[path] = torch.tensor(outputs[path], dtype=slot.dtype, device=device)
        if fault := _fault_of_form(slot, outputs[path], device):
            raise KernelFailure(Kind.MALFORMED, fault, path)
        if slot.dtype is FP4:
            outputs[path] = steps_of(outputs[path])
    return outputs


def _fault_of_form(slot: Slot, x: object, device: str) -> str | None:
    if not isinstance(x, Tensor):
        return f"expected a tensor, got {type(x).__name__}"
    shape = (*slot.shape[:-1], slot.shape[-1] // 2) if slot.dtype is FP4 else slot.shape
    if x.shape != shape:
        return f"expected shape {list(shape)}, got {list(x.shape)}"
    holds_fp4 = slot.dtype is FP4 and x.dtype is torch.uint8
    if x.dtype != slot.dtype and not holds_fp4 and not (slot.any_width and not x.is_floating_point()):
        return f"expected dtype {slot.dtype}, got {x.dtype}"
    if x.device.type != device:
        return f"expected a tensor on {device}, got one on {x.device}"
    return None


def _gradients(
    outputs: Mapping[str, Tensor], leaves: Mapping[str, Tensor], cotangents: Mapping[str, Tensor], retain: bool = False
) -> dict[str, Tensor]:
    """The gradient of each leaf, under the leaf's key."""
    if not leaves:
        return {}
    live = [path for path in cotangents if outputs[path].requires_grad]
    if not live:
        raise no_backward()
    found = torch.autograd.grad(
        [outputs[path] for path in live],
        list(leaves.values()),
        [cotangents[path] for path in live],
        retain_graph=retain,
        materialize_grads=True,
    )
    return {label: x.detach() for label, x in zip(leaves, found, strict=True)}  # One may be an overwritten input.
