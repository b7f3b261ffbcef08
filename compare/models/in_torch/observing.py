"""Running a model as it is, and keeping what each module got and gave."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...declare import tree
from ...dumps.calls import RandomState, autocast_dtypes
from ...harness.poison import same_bits
from ..calls import RETURNED, WRITTEN, Crossing, ModuleCall, Seen
from ..masks import spread_over
from ..names import without_wrappers
from ..values import Place, as_real, is_followed, places, plain_values, replaced_in_place
from .hooking import Named


class _Tap(torch.autograd.Function):
    """The same memory under another name, so that the gradient of this one use can be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.keep = keep
        ctx.set_materialize_grads(False)
        return x.data

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[Tensor | None, None]:
        return None if gradient[0] is None else ctx.keep(gradient[0]), None


class _Open(NamedTuple):
    call: ModuleCall
    arguments: Named
    passed: dict[str, tuple[Tensor, Tensor, int]]  # by path: the caller's tensor, the module's, and that one's version
    parameters: list[tuple[dict[str, Any], str, Tensor]]  # The tables to be put back, each with a key and its value.


class Observer:
    """A `Listener` that keeps copies on the host, where a large model's fit.

    Attributes:
        roots: The calls that lie in no other.
        results: What the last of those returned, by path, inside autograd's graph.
        leaves: The stand-ins for the trained parameters. Each call has its own, so that their gradients stay apart.
    """

    def __init__(self, model: nn.Module, backward: bool, tokens: Tensor | None = None) -> None:
        self._backward, self._tokens, self._clock = backward, tokens, itertools.count()
        self._names = {id(x): without_wrappers(name) for name, x in model.named_parameters()}
        self._open: list[_Open] = []
        self._latest: dict[object, Tensor] = {}
        self.roots: list[ModuleCall] = []
        self.results: dict[str, Tensor] = {}
        self.leaves: list[Tensor] = []
        self.is_listening = True  # A checkpoint calls modules again in the backward.

    def _copy(self, x: Tensor, on_device: bool = False) -> Tensor:
        """One tensor often crosses many boundaries, and is then kept once. A cache's stays on its device."""
        x = as_real(x.detach())
        key = (x.data_ptr(), x.shape, x.dtype, on_device)
        if key not in self._latest or not same_bits(self._latest[key].to(x.device), x):
            self._latest[key] = x.to(x.device if on_device else "cpu", copy=True)
        return self._latest[key]

    def _keep_gradient(self, seen: Seen, gradient: Tensor) -> Tensor:
        """Return what goes on. A loss may read a padded token, whose values two honest models need not agree on."""
        seen.gradient = seen.cotangent = self._copy(gradient)
        if (read := spread_over(self._tokens, gradient.shape)) is not None and gradient.where(
            ~read.to(gradient.device), 0
        ).any():
            gradient = gradient.where(read.to(gradient.device), 0)
            seen.cotangent = self._copy(gradient)
        return gradient

    def _cross(self, named: Named, found: list[Place]) -> tuple[Crossing, dict[str, Tensor]]:
        """Return the crossing of these leaves, and a tap in place of each tensor that has a gradient."""
        state = RandomState(torch.get_rng_state(), torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None)
        crossing, taps = Crossing(next(self._clock), plain=plain_values(found), random_state=state), {}
        for path, x, in_object, _ in found:
            if isinstance(x, Tensor) and is_followed(x):
                seen = crossing.tensors[path] = Seen(self._copy(x, in_object), in_object)
                if self._backward and x.requires_grad and torch.is_grad_enabled():
                    seen.requires_grad = True
                    taps[path] = _Tap.apply(x, functools.partial(self._keep_gradient, seen))
        complexes = {place.path for place in found if isinstance(place.leaf, Tensor) and place.leaf.is_complex()}
        copies = {
            path: torch.view_as_complex(seen.value) if path in complexes else seen.value
            for path, seen in crossing.tensors.items()
            if not seen.in_object
        }
        crossing.nested = tree.replaced(named, copies)
        return crossing, taps

    def _with_own_parameters(self, call: ModuleCall, module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
        def keep(name: str, leaf: Tensor) -> None:
            assert leaf.grad is not None
            call.weight_gradients[name], leaf.grad = leaf.grad.cpu(), None

        before, own = [], dict[str, nn.Parameter]()
        for table in (each._parameters for each in module.modules()):
            for key, x in table.items():
                if x is not None and x.requires_grad and (name := self._names.get(id(x))):
                    if name not in own:
                        leaf = own[name] = nn.Parameter(x.detach())
                        vars(leaf).update(vars(x))
                        leaf.register_post_accumulate_grad_hook(functools.partial(keep, name))
                        self._names[id(leaf)] = name
                        self.leaves.append(leaf)
                    before.append((table, key, x))
                    table[key] = own[name]
        return before  # type: ignore[return-value]

    def enter(self, name: str, module: nn.Module, arguments: Named, positional: int) -> Named:
        if not self.is_listening:
            return arguments
        found = list(places(arguments))
        given, taps = self._cross(arguments, found)
        autocast = next(iter(autocast_dtypes().values()), None)
        call = ModuleCall(name, type(module).__name__, given, positional=positional, autocast=autocast)
        (self._open[-1].call.children if self._open else self.roots).append(call)
        passed = {}
        for path, x, _, can_be_replaced in found:
            if isinstance(x, Tensor) and path in given.tensors and not can_be_replaced:
                passed[path] = x, taps.get(path, x), taps.get(path, x)._version
        arguments = replaced_in_place(arguments, taps)
        parameters = self._with_own_parameters(call, module) if self._backward else []
        self._open.append(_Open(call, arguments, passed, parameters))
        return arguments

    def leave(self, returned: object) -> object:
        if not self.is_listening:
            return returned
        call, arguments, passed, parameters = self._open.pop()
        for table, key, x in parameters:
            table[key] = x
        changed = {path for path, (_, x, version) in passed.items() if x._version != version}
        named, found = results_of(arguments, returned, changed)
        call.made, taps = self._cross(named, found)
        call.made.nested = {RETURNED: call.made.nested[RETURNED]}
        for path in changed:  # The caller's tensor has the new values, and must get their history too.
            if (tap := taps.pop(f"{WRITTEN}.{path}", None)) is not None and passed[path][0] is not passed[path][1]:
                passed[path][0].copy_(tap)
        if not self._open:
            self.results = {path: x for path, x in taps.items() if not call.made.tensors[path].in_object}
        return replaced_in_place(named, taps)[RETURNED]


def results_of(arguments: Named, returned: object, changed: set[str]) -> tuple[Named, list[Place]]:
    """Return a call's results by name, and their leaves. `changed` has the arguments that it wrote in place."""
    named: Named = {f"{WRITTEN}.{name}": x for name, x in arguments.items()} | {RETURNED: returned}
    found = [
        place
        for place in places(named)
        if place.can_be_replaced
        or not place.path.startswith(f"{WRITTEN}.")
        or place.path.removeprefix(f"{WRITTEN}.") in changed
    ]
    return named, found
