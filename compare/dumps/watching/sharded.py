"""What a rerun of a sharded model needs. FSDP keeps hold of its own parameters, so nothing can stand in for them."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..calls import Args, Kwargs
from ..describing import MOST_STATE_BYTES, state_of
from ..finiteness import is_finite
from ..rerunning import detached, standing_in
from ..tensors import local_part
from .modules import uses_fsdp
from .probe import Probe


def _fsdp_units(module: nn.Module) -> list[Any]:
    """List the modules that `fully_shard` was called on."""
    return [x for x in module.modules() if hasattr(x, "_get_fsdp_state")]


def reshard(module: nn.Module) -> None:
    """After a forward, FSDP leaves the root's parameters gathered. It gathers them again when it needs them."""
    for unit in _fsdp_units(module):
        unit.reshard()


def _deferring_groups(module: nn.Module) -> list[Any]:
    """List FSDP's groups of parameters that are told to keep their gradients unreduced."""
    groups: list[Any] = []
    for unit in _fsdp_units(module):
        state = unit._get_fsdp_state()
        groups += getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # torch 2.11 has only one.
    return [group for group in dict.fromkeys(groups) if group is not None and not group.all_reduce_grads]


def defers_gradients(module: nn.Module) -> bool:
    """Tell whether FSDP keeps gradients unreduced. The backward of a rerun would add to those."""
    return bool(_deferring_groups(module))


def deferred_gradients(module: nn.Module) -> list[Tensor | None]:
    """List the gradients that FSDP keeps to itself until the last backward of a step."""
    gradients = []
    for group in _deferring_groups(module):
        gradients.append(group._partial_reduce_output)
        for p in group.fsdp_params:
            gradients += [
                p.unsharded_accumulated_grad,
                p._unsharded_param.grad if hasattr(p, "_unsharded_param") else None,
            ]
    return gradients


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """As `standing_in` with `detached`. Under FSDP the parameters stay, and their gradients and hooks are put aside."""
    if not any(map(uses_fsdp, module.modules())):
        with standing_in(module, detached) as parameters:
            yield parameters
        return

    def own_or_copy(name: str, x: Tensor) -> Tensor:
        return x if isinstance(x, nn.Parameter) else detached(name, x)

    reshard(module)
    with contextlib.ExitStack() as stack:
        for p in module.parameters():
            stack.callback(setattr, p, "grad", p.grad)
            p.grad = None
            for hooks in filter(None, (p._backward_hooks, p._post_accumulate_grad_hooks)):
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        parameters = stack.enter_context(standing_in(module, own_or_copy))
        stack.callback(reshard, module)
        yield parameters


@contextlib.contextmanager
def swapped(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Exchange the values in each pair for a while. Autograd does not see it."""

    def swap(a: Tensor, b: Tensor) -> None:
        kept = a.data.clone()
        a.data.copy_(b.data)
        b.data.copy_(kept)

    with contextlib.ExitStack() as stack:
        for a, b in pairs:
            swap(a, b)
            stack.callback(swap, a, b)
        yield


@torch.no_grad()
def whole_state(module: nn.Module, is_wanted: bool) -> dict[str, Tensor]:
    """Gather the parameters and buffers, one at a time. Every rank calls this, and those that want them get them."""
    state = state_of(module)
    if sum(x.nbytes for x in state.values()) > MOST_STATE_BYTES:
        return state  # A dump leaves them out.
    whole = {}
    for name, x in state.items():
        gathered = x.full_tensor() if hasattr(x, "full_tensor") else x
        if is_wanted:
            whole[name] = gathered.to("cpu", copy=True)
    return whole


@contextlib.contextmanager
def state_as_used(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that gets the parameters as this rank computes with them: gathered by FSDP, and split otherwise."""
    state = state_of(module)

    def keep(prefix: str, unit: nn.Module) -> None:
        for name, x in state_of(unit).items():
            if (path := f"{prefix}.{name}".lstrip(".")) in state:
                state[path] = local_part(x).detach().to("cpu", copy=True)

    with contextlib.ExitStack() as stack:
        if sum(x.nbytes for x in state.values()) <= MOST_STATE_BYTES:
            units = {module, *_fsdp_units(module)}
            for prefix, unit in module.named_modules():
                if unit in units:  # An inner unit is gathered later, and then replaces its shards.
                    hook = unit.register_forward_pre_hook(lambda unit, args, prefix=prefix: keep(prefix, unit))
                    stack.enter_context(hook)
        yield state


class Traffic(TorchDispatchMode):
    """Counts a rerun's collectives. That is a clock which the ranks share: a bad value arrives after it was sent."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe
        self._crossings_before: list[int] = []  # for each collective
        self._first_bad: int | None = None  # the first collective to which this rank gave a bad value

    def time_of(self, position: int) -> int:
        """Count the collectives before a crossing."""
        return bisect.bisect_right(self._crossings_before, position)

    def time_of_trouble(self, position: int) -> int:
        """As `time_of` for the first bad crossing, unless this rank had sent a bad value before it."""
        return self.time_of(position) if self._first_bad is None else min(self._first_bad, self.time_of(position))

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # A DTensor's op then comes back as its collectives and its local op.
        if "c10d" in func.namespace:
            names = [argument.name for argument in func._schema.arguments]
            sent = [x for name, x in zip(names, args, strict=False) if name.startswith("input") or name == "tensors"]
            if sent:
                if self._first_bad is None and not is_finite(sent):
                    self._first_bad = len(self._crossings_before)
                self._crossings_before.append(self._probe.count)
        return func(*args, **(kwargs or {}))
