"""Calling a function's kernel, forward and backward."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..declare import Inputs
from ..declare.calling import by_name, call
from ..declare.drawn import Drawn
from ..row import Kind
from .conditions import calling_kernel
from .device import is_usable
from .failure import KernelFailure, no_backward
from .poison import Guarded


class Run(NamedTuple):
    results: dict[str, Tensor]  # outputs, and the gradient of x as "dx"
    damage: dict[str, str]  # by input: what the kernel wrote there
    backward_failure: KernelFailure | None = None


class Caller(Protocol):
    def __call__(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
        backwards: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> Run:
        """Call the kernel on these tensors as they are, or else on guarded copies of the case's own.

        With `poison`, whatever it allocates starts as NaN. A forward that gives no usable result raises KernelFailure.
        Of several `backwards` through one graph, the last counts. `meanwhile` runs after the forward, and after them.
        """


class _Activation(torch.autograd.Function):
    """A leaf's memory, as the result of an op. In a model an input is one, and torch lets a kernel overwrite it."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Tensor:
        return gradient[0]


class TorchCaller:
    """The `Caller` of a kernel that takes torch tensors, and has its backward in torch's autograd."""

    def __init__(
        self,
        drawn: Drawn,
        shapes: Mapping[str, tuple[int, ...]],
        cotangents: Mapping[str, Tensor],
        exact: Collection[str],
    ) -> None:
        """`exact` names the outputs that are integers or booleans."""
        self._drawn, self._shapes, self._cotangents, self._exact = drawn, shapes, cotangents, exact

    def __call__(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
        backwards: int = 1,
        meanwhile: Callable[[], None] | None = None,
    ) -> Run:
        drawn, op = self._drawn, self._drawn.op
        guard_all = inputs is None and not drawn.case.window  # A windowed case is too large to copy.
        guarded: dict[str, Guarded] = {}
        may_change: set[str] = set()

        def protected(label: str, x: Any, declared_as: str, own: Any) -> Any:
            """The case's own tensors must outlive a kernel that may overwrite them."""
            if not isinstance(x, Tensor) or not (guard_all or (declared_as in op.mutates and x is own)):
                return x
            guarded[label] = Guarded(x)
            may_change.update([label] * (declared_as in op.mutates))
            return guarded[label].tensor

        arguments = {n: protected(n, x, n, drawn.inputs.get(n)) for n, x in (inputs or drawn.inputs).items()}
        cotangents = {
            n: protected(f"cotangent of {n}", x, f"d{n}", self._cotangents[n])
            for n, x in (cotangents or self._cotangents).items()
        }
        leaves = {name: arguments[name].detach().requires_grad_() for name in drawn.differentiable if backward}
        arguments |= {name: _Activation.apply(leaf) for name, leaf in leaves.items()}

        with calling_kernel(drawn, list(guarded.values()), poison):
            result = call(op.kernel, op.reference, arguments)
        outputs, failure = self._checked(result), None
        if meanwhile:
            meanwhile()
        # An output may be an overwritten input, which the backward is then free to overwrite again.
        results = {name: x.detach().clone() if op.mutates else x.detach() for name, x in outputs.items()}
        try:
            with calling_kernel(drawn, list(guarded.values()), poison):
                for _ in range(backwards - 1):
                    _gradients(outputs, leaves, {name: x.clone() for name, x in cotangents.items()}, retain=True)
                results |= _gradients(outputs, leaves, cotangents)
        except KernelFailure as error:
            failure = error
            if not is_usable(drawn.device):  # The results cannot be read any more.
                raise
        if meanwhile and leaves and not failure:
            meanwhile()
        # Copies, since a kernel may hand out a buffer that its next call writes again.
        results = {n: drawn.windowed(n, x) if drawn.case.window else x.clone() for n, x in results.items()}
        damage = {label: found for label, x in guarded.items() if (found := x.damage(label in may_change))}
        return Run(results, damage, failure)

    def _checked(self, result: Any) -> dict[str, Tensor]:
        """The outputs by name, if each is a tensor of the right shape and dtype on the right device."""
        try:
            outputs = by_name(self._drawn.op, result)
        except TypeError as error:
            raise KernelFailure(Kind.MALFORMED, str(error)) from error
        for name, shape in self._shapes.items():
            x, dtype, device = outputs.get(name), self._drawn.output_dtype(name), self._drawn.device
            if not isinstance(x, Tensor):
                raise KernelFailure(Kind.MALFORMED, f"expected a tensor, got {type(x).__name__}", name)
            if x.shape != shape:
                raise KernelFailure(Kind.MALFORMED, f"expected shape {list(shape)}, got {list(x.shape)}", name)
            if name in self._exact and name not in {**self._drawn.op.output_dtypes, **self._drawn.case.output_dtypes}:
                dtype = torch.int64 if x.is_floating_point() else x.dtype  # Any width will do, unless one is declared.
            if x.dtype != dtype:
                raise KernelFailure(Kind.MALFORMED, f"expected dtype {dtype}, got {x.dtype}", name)
            if x.device.type != device:
                raise KernelFailure(Kind.MALFORMED, f"expected a tensor on {device}, got one on {x.device}", name)
        return {name: outputs[name] for name in self._shapes}


def _gradients(
    outputs: Mapping[str, Tensor], leaves: Mapping[str, Tensor], cotangents: Mapping[str, Tensor], retain: bool = False
) -> dict[str, Tensor]:
    if not leaves:
        return {}
    live = [name for name in cotangents if outputs[name].requires_grad]
    if not live:
        raise no_backward()
    found = torch.autograd.grad(
        [outputs[name] for name in live],
        list(leaves.values()),
        [cotangents[name] for name in live],
        retain_graph=retain,
        materialize_grads=True,
    )
    return {f"d{name}": x for name, x in zip(leaves, found, strict=True)}
