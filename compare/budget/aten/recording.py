"""Recording one call of torch code."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .nodes import Node, Untranslatable, Varying, is_inexact, needed
from .python_calls import PythonCalls
from .recorder import Recorder
from .spelling import respell

_TIGHT = 1e-9  # the relative error that is allowed between JAX and torch, which both compute in fp64
_SHARE_OF_ROUNDING = 1e-4  # Where rounding is amplified, so much of the code's own error in its own dtypes is allowed.
_SHARE_OF_TIES = 0.01  # Of a result, so many elements may have fallen the other way at an exact tie.
_JUMPS = ("floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod", "div.Tensor_mode")


@dataclass(frozen=True)
class Steps:
    """A pure function from tensors to tensors, both by name. Two are equal if they compute the same."""

    digest: str
    nodes: Sequence[Node] = field(compare=False)
    results: Mapping[str, Node] = field(compare=False)

    @classmethod
    def of(cls, nodes: Sequence[Node], results: Mapping[str, Node]) -> "Steps":
        index = {node: i for i, node in enumerate(nodes)}
        operands = [[index[x] for x in node.arguments(Node)] for node in nodes]
        numbers = [x.value for node in nodes for x in node.arguments(Varying)]
        text = repr(([node.form for node in nodes], operands, numbers, [(k, index[x]) for k, x in results.items()]))
        return cls(hashlib.sha256(text.encode()).hexdigest(), nodes, results)


@dataclass(frozen=True)
class Recording:
    """What one call did.

    Attributes:
        steps: The function that it computed.
        exact: Its results by name, as torch computes those steps in fp64.
        returned: Its results as it gave them.
        random: The names of the results that depend on random draws. The steps hold those draws as constants.
        depends_on_floats: Whether other values in its inputs of floats could lead to other steps.
    """

    steps: Steps
    exact: Mapping[str, Tensor]
    returned: Mapping[str, Tensor]
    random: frozenset[str]
    depends_on_floats: bool

    @property
    def unordered(self) -> list[str]:
        """The names of the results that are the ids of a `topk(sorted=False)`."""
        return [name for name, node in self.steps.results.items() if _are_unsorted_ids(node)]

    def disagrees(self, name: str, translated: Tensor) -> bool:
        """Return whether this is not the result of that name, as torch computes it."""
        got, exact, rounded = (
            x.to(translated.device, torch.float64) for x in (translated, self.exact[name], self.returned[name])
        )
        is_same = (got == exact) | (got.isnan() & exact.isnan())
        if is_same.all():
            return False
        size, rounding = (x.nan_to_num(0, 0, 0).square().mean().sqrt() for x in (exact, rounded - exact))
        allowed = _TIGHT * (size + exact.abs().nan_to_num(0, 0)) + _SHARE_OF_ROUNDING * rounding
        differing = (~is_same & ~((got - exact).abs() <= allowed)).sum()
        jumps = any(node.op in _JUMPS or _quantises(node) for node in self.steps.nodes)
        return bool(differing > (_SHARE_OF_TIES * got.numel() if jumps else 0))


def _are_unsorted_ids(node: Node) -> bool:
    while node.op in ("cast", "clone") and not is_inexact(node.dtype):
        node = node.args[0]
    if node.op != "item" or node.args[1] != 1 or (topk := node.args[0]).op != "topk":
        return False
    return len(topk.args) == 5 and not topk.args[4] and topk.args[2] in (-1, len(node.shape or ()) - 1)


def _quantises(node: Node) -> bool:
    if node.op != "cast" or node.dtype is None or not is_inexact(node.args[1]):
        return False
    return node.dtype.itemsize == 1 or not is_inexact(node.dtype)


def refuse_own_backwards(results: Iterable[Tensor]) -> None:
    """Gradients come from the recorded forward, so the backward of an autograd.Function would be passed over."""
    pending, seen = [x.grad_fn for x in results], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                raise Untranslatable(
                    f"its gradient comes from {type(step).__name__}, the backward of an autograd.Function. Write that "
                    "function with plain ops, and with `detach` where no gradient is to flow"
                )
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """cuDNN, oneDNN, flash attention and torch.compile would each fuse a layer into an op that cannot be decomposed."""
    with contextlib.ExitStack() as stack:
        for library in (torch.backends.cudnn, torch.backends.mkldnn):
            stack.callback(setattr, library, "enabled", library.enabled)
            setattr(library, "enabled", False)  # noqa: B010 (mypy takes it for a constant.)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # for the attention inside `nn.MultiheadAttention`
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def record(
    function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
    tensors: Mapping[str, Tensor],
    differentiable: Collection[str] = (),
    exact: Mapping[str, Tensor] | None = None,
) -> Recording:
    """Call the function on dense copies of the tensors. What it raises is not caught.

    Args:
        function: From tensors to tensors, both by name. It may write to its arguments.
        tensors: Its inputs.
        differentiable: The names of those that require a gradient.
        exact: The truth's values in fp64, for those inputs that are roundings of an earlier recording's results.
    """
    recorder, copies = Recorder(), {}
    with torch.set_grad_enabled(bool(differentiable)), torch.inference_mode(False):
        for name, x in tensors.items():
            dense = x.detach().clone(memory_format=torch.contiguous_format)
            node = recorder.memory.add("input", (name,), dense)
            node.has_gradient, node.from_floats = name in differentiable, is_inexact(x.dtype)
            copies[name] = dense.requires_grad_(node.has_gradient).clone()  # A leaf could not be written to.
            recorder.memory.write(copies[name].detach(), node, (exact or {}).get(name, dense.detach()))
        recorder.own(copies.values())
        with recorder.undoing_writes(), unfused(), PythonCalls(recorder), recorder:
            returned = dict(function(copies))
    if differentiable:
        refuse_own_backwards(returned.values())
    results = {name: recorder.node_for_autograd(x.detach(), x.requires_grad) for name, x in returned.items()}
    respell(nodes := needed(recorder.memory.nodes, results.values()))
    took_a_draw = any(node.is_random for node in recorder.took)
    return Recording(
        Steps.of(needed(nodes, results.values()), results),
        {name: recorder.memory.exact(x.detach()) for name, x in returned.items()},
        {name: x.detach() for name, x in returned.items()},
        frozenset(name for name, node in results.items() if node.is_random or took_a_draw),
        any(node.from_floats for node in recorder.took)
        or any(node.op in ("constant", "full") and node.from_floats for node in nodes),
    )
