"""PSGD-QUAD as a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import interpreter
from ..meshes import is_dtensor, is_here, local
from . import sharded
from .aliases import without_aliases
from .batches import Active, alike, apply_updates, fits, momentum_factor, run_batch
from .options import check_constants, check_options, check_spelling
from .state import (
    FORMAT_VERSION,
    check_saved,
    factor_names,
    fourth_moment,
    initial_state,
    moved_to,
    positions_on,
    tensor_names,
)
from .step import State


def _new_state(p: Tensor, group: dict[str, Any], scale: float | Tensor) -> dict[str, Any]:
    like = local(p).new_empty(()).expand(p.shape)
    whole = initial_state(like, scale, group["preconditioner_max_size"], group["preconditioner_max_skew"])
    return {name: sharded.placed(p, name, x) for name, x in whole.items()}


def _check(p: Tensor, position: int) -> None:
    assert p.grad is not None
    if is_dtensor(p):
        sharded.check_parameter(p, position)
    if p.grad.layout != torch.strided:
        raise TypeError(f"parameter {position}: expected a dense gradient, got a sparse one ({p.grad.layout})")
    if (p.grad.shape, p.grad.device) != (p.shape, p.device):
        raise ValueError(
            f"parameter {position}: expected a gradient {list(p.shape)} on {p.device}, like the parameter, "
            f"got {list(p.grad.shape)} on {p.grad.device}"
        )
    if p.dtype not in (torch.float32, torch.bfloat16):
        why = " fp16 lacks the range for the preconditioner: keep fp32 parameters under autocast."
        raise TypeError(
            f"parameter {position}: expected dtype torch.float32 or torch.bfloat16, got {p.dtype}."
            + (why if p.dtype == torch.float16 else "")
        )
    if not p.is_cuda:
        interpreter.require(p.dtype)


def _as_its_parameter(x: Any) -> Active:
    """Tensor parallelism can leave a gradient as partial sums."""
    if is_dtensor(x.p) and x.grad.placements != x.p.placements:
        return x._replace(grad=x.grad.redistribute(placements=x.p.placements))
    return x


class PSGDQuad(torch.optim.Optimizer):
    """Kronecker-factored gradient whitening (Xi-Lin Li's PSGD with dQ="QUAD"), for fp32 and bf16 parameters.

    Parameters may be DTensors. Every rank of their mesh must then call `step` and `load_state_dict`.

    Args:
        lr: the step size. Whitened gradients have an RMS near 1, so Adam's values are a fair start.
        momentum: a parameter's step t uses min(t / (t + 1), momentum).
        lr_preconditioner: the step size of the factors.
        preconditioner_init_scale: the factors' product starts as this times I. None takes it from the first gradients.
        preconditioner_max_size, preconditioner_max_skew: an axis of size n, in a parameter of N elements, gets a
            diagonal factor if n > max_size or n^2 > max_skew * N, and otherwise a dense one.
        betaL: the decay of the bound L that limits the factors' step.
        damping: the noise added to the fitted sample, which keeps the preconditioner below 1 / damping.
        grad_clip_max_amps: the update is scaled down to the first as its RMS, then clamped to the second.
        preconditioner_update_probability: the chance that a step fits the factors.
        update_preconditioner_first: fit them before they are applied, not after.
        whiten_grad: fit them to the gradient, not to the momentum.
        weight_decay: decoupled, as in AdamW.
        seed: with the step and a parameter's position, it fixes every random draw.
        maximize: step up the gradient, not down.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        *,
        lr_preconditioner: float = 0.1,
        preconditioner_init_scale: float | None = 1.0,
        preconditioner_max_size: float = math.inf,
        preconditioner_max_skew: float = 1.0,
        betaL: float = 0.9,
        damping: float = 1e-9,
        grad_clip_max_amps: tuple[float, float] = (2.0, 10.0),
        preconditioner_update_probability: float = 1.0,
        update_preconditioner_first: bool = True,
        whiten_grad: bool = True,
        weight_decay: float = 0.0,
        seed: int = 0,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "lr_preconditioner": lr_preconditioner,
            "preconditioner_init_scale": preconditioner_init_scale,
            "preconditioner_max_size": preconditioner_max_size,
            "preconditioner_max_skew": preconditioner_max_skew,
            "betaL": betaL,
            "damping": damping,
            "grad_clip_max_amps": grad_clip_max_amps,
            "preconditioner_update_probability": preconditioner_update_probability,
            "update_preconditioner_first": update_preconditioner_first,
            "whiten_grad": whiten_grad,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        if maximize:  # torch.distributed.checkpoint wants every key of a group, and older checkpoints lack this one.
            defaults["maximize"] = True
        check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The seed, the step and the version live in the groups, because checkpointing tools keep nothing else.
        if isinstance(param_group, dict):
            first = self.param_groups[0] if self.param_groups else {"step": 0}
            check_spelling(param_group, [*self.defaults, "maximize"])
            check_options(self.defaults | param_group)
            param_group.update(step=first["step"], format_version=FORMAT_VERSION)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The checks follow the user's pre-hooks, which may remap the state. The repairs precede their post-hooks."""
        bounds: dict[Tensor, dict[str, Tensor]] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, given: bounds.update(self._checked_bounds(given))),
            self.register_load_state_dict_post_hook(lambda _: self._repair(bounds), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_bounds(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
        """Each parameter's L, in fp64, if `state_dict` fits these parameters on every rank."""
        with sharded.agreeing(self._params()):
            found = self._bounds(state_dict)
        return {p: {name: local(x) for name, x in bounds.items()} for p, bounds in found.items()}

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _bounds(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
        for group in state_dict["param_groups"]:
            if group.get("format_version") != FORMAT_VERSION:
                raise ValueError(
                    f"state_dict: expected PSGDQuad's format version {FORMAT_VERSION}, got "
                    f"{group.get('format_version')}. It comes from another optimizer, or from a newer kerntwin."
                )
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params = self._params()
        if len(keys) != len(params):
            raise ValueError(f"state_dict: expected {len(params)} parameters, got {len(keys)}")
        loaded = {}
        for position, (key, p) in enumerate(zip(keys, params, strict=True)):
            if saved := state_dict["state"].get(key):
                check_saved(p, saved, position)
                sharded.check_placed(p, saved, position)
                loaded[p] = {name: moved_to(p, name, x).clone() for name, x in saved.items() if name.startswith("L")}
        return loaded

    def _repair(self, loaded: dict[Tensor, dict[str, Tensor]]) -> None:
        for p, bounds in loaded.items():
            # torch has cast L to the parameter's dtype, and may share the other tensors with `state_dict`.
            state = self.state[p]
            state.update({name: x.clone() for name, x in state.items() if isinstance(x, Tensor)} | bounds)
            state.update({name: sharded.placed(p, name, x) for name, x in state.items() if name != "step"})
            state["step"] = int(state["step"])
        self.defaults["seed"] = self.param_groups[0]["seed"]  # for groups that are added later

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, and return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        active = self._active()
        if not active:
            return loss
        if self._is_priming(active):
            for _, p, _, group in active:
                self.state[p].update(_new_state(p, group, float(group["preconditioner_init_scale"] or 1)))
            return loss
        self._start([x for x in active if not self.state.get(x.p) or self._awaits_its_scale(x)])
        for x in active:
            self._bring_back(x.p)
        for members in alike([x for x in active if not is_dtensor(x.p)], self.state):
            self._step_batch(members)
        sharded.step_sharded([x for x in active if is_dtensor(x.p)], self.state)
        for x in active:
            self.state[x.p]["step"] += 1
        for group in self.param_groups:
            group["step"] += 1
        return loss

    def _active(self) -> list[Active]:
        """The parameters to step. Everything that can be refused is refused here, before any state changes."""
        active = []
        params = [(group, p) for group in self.param_groups for p in group["params"]]
        with sharded.agreeing([p for _, p in params]) as facts:
            for group in self.param_groups:
                check_constants(group)
            for position, (group, p) in enumerate(params):
                if p.grad is None or p.numel() == 0 or not is_here(p):
                    continue
                _check(p, position)
                if state := self.state.get(p):
                    check_saved(p, state, position, "state")
                active.append(Active(position, p, p.grad, group))
                if is_dtensor(p):
                    facts[position] = self._facts(active[-1])
            active = without_aliases(active, self.state)
        return [_as_its_parameter(x) for x in active]

    def _facts(self, x: Any) -> str:
        """What ranks must have alike to step a parameter together."""
        options = ("seed", "step", "preconditioner_max_size", "preconditioner_max_skew", "preconditioner_init_scale")
        found = {name: x.group[name] for name in options} | {"a fit": fits(x.group), "lr 0": not x.group["lr"]}
        found["steps of its own"] = self.state.get(x.p, {}).get("step")
        return f"a {x.p.dtype} gradient {list(x.p.shape)} placed as {x.grad.placements}, with {found}"

    def _awaits_its_scale(self, x: Active) -> bool:
        return self.state[x.p]["step"] == 0 and x.group["preconditioner_init_scale"] is None

    def _is_priming(self, active: list[Active]) -> bool:
        """torch's `get_state_dict` gets an empty optimizer to make its state by a step with no gradient and no lr."""
        if any(self.state.get(x.p) or x.group["lr"] for x in active):
            return False
        return not sharded.anywhere(any(local(x.grad).any() for x in active), [x.p for x in active])

    def _start(self, new: list[Active]) -> None:
        automatic = [x.grad for x in new if x.group["preconditioner_init_scale"] is None]
        moment = fourth_moment(automatic) if automatic else torch.zeros(())
        scale: float | Tensor
        for _, p, _, group in new:
            if group["preconditioner_init_scale"] is not None:
                scale = float(group["preconditioner_init_scale"])
            else:
                scale = (moment.to(p.device) + float(group["damping"]) ** 4) ** (-1 / 8)
            self.state[p].update(_new_state(p, group, scale))

    def _bring_back(self, p: Tensor) -> None:
        """Give p's state its device and dtype again, if either has been moved or cast since the last step."""
        state = self.state[p]
        state["step"] = int(state["step"])
        state.update({name: sharded.placed(p, name, moved_to(p, name, state[name])) for name in tensor_names(p)})

    def _step_batch(self, members: list[Active]) -> None:
        p, states = members[0].p, [self.state[x.p] for x in members]
        stacked = {name: torch.stack([state[name] for state in states]).contiguous() for name in tensor_names(p)}
        batch = State(stacked["momentum"], *([stacked[name] for name in factor_names(p, kind)] for kind in "QL"))
        grads = torch.stack([x.grad for x in members]).contiguous()
        positions = positions_on(p, [x.position for x in members])
        updates = run_batch(members, grads, batch, positions, momentum_factor(members[0], states[0]))
        for name, values in stacked.items():
            torch._foreach_copy_([state[name] for state in states], values.unbind())
        apply_updates([x.p for x in members], updates.unbind(), members[0].group)
