"""PSGD-QUAD as a `torch.optim.Optimizer`."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import interpreter
from .draws import Key, balance_coin, update_coin
from .options import check_options, check_spelling
from .state import FORMAT_VERSION, Batch, check_saved, factor_count, fourth_moment, initial_state, moved_to, stack
from .step import psgd_quad_step


class _Active(NamedTuple):
    """A parameter that has a gradient in this step."""

    position: int  # among the parameters of all groups
    p: Tensor
    grad: Tensor
    group: dict[str, Any]


def _new_state(p: Tensor, group: dict[str, Any], scale: float | Tensor) -> dict[str, Any]:
    return initial_state(p, scale, group["preconditioner_max_size"], group["preconditioner_max_skew"])


class PSGDQuad(torch.optim.Optimizer):
    """Kronecker-factored gradient whitening (Xi-Lin Li's PSGD with dQ="QUAD"), for fp32 and bf16 parameters.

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
        self._batches: dict[tuple[int, ...], Batch] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._batches = {}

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
        """Each parameter's L, in fp64, if `state_dict` fits these parameters."""
        for group in state_dict["param_groups"]:
            if group.get("format_version") != FORMAT_VERSION:
                raise ValueError(
                    f"state_dict: expected PSGDQuad's format version {FORMAT_VERSION}, got "
                    f"{group.get('format_version')}. It comes from another optimizer, or from a newer kerntwin."
                )
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params = [p for group in self.param_groups for p in group["params"]]
        if len(keys) != len(params):
            raise ValueError(f"state_dict: expected {len(params)} parameters, got {len(keys)}")
        loaded = {}
        for position, (key, p) in enumerate(zip(keys, params, strict=True)):
            if saved := state_dict["state"].get(key):
                check_saved(p, saved, position)
                loaded[p] = {name: moved_to(p, name, x).clone() for name, x in saved.items() if name.startswith("L")}
        return loaded

    def _repair(self, loaded: dict[Tensor, dict[str, Tensor]]) -> None:
        for p, bounds in loaded.items():
            # torch has cast L to the parameter's dtype, and may share the other tensors with `state_dict`.
            state = self.state[p]
            state.update({name: x.clone() for name, x in state.items() if isinstance(x, Tensor)} | bounds)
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
                self.state[p].update(_new_state(p, group, group["preconditioner_init_scale"] or 1.0))
            return loss
        self._start([x for x in active if not self.state.get(x.p) or self._awaits_its_scale(x)])
        alike: dict[tuple[Any, ...], list[_Active]] = defaultdict(list)
        for x in active:
            state = self.state[x.p]
            b = min(state["step"] / (state["step"] + 1), float(x.group["momentum"]))
            kinds = tuple(state[f"Q{axis}"].ndim for axis in range(factor_count(x.p)))
            alike[b, id(x.group), x.p.shape, x.p.dtype, x.p.device, kinds].append(x)
        for (b, *_), members in alike.items():
            self._step_batch(members, b)
        for group in self.param_groups:
            group["step"] += 1
        return loss

    def _active(self) -> list[_Active]:
        """The parameters to step. Everything that can be refused is refused here, before any state changes."""
        active = []
        params = [(group, p) for group in self.param_groups for p in group["params"]]
        for position, (group, p) in enumerate(params):
            if p.grad is None or p.numel() == 0:
                continue
            if p.grad.layout != torch.strided:
                raise TypeError(f"parameter {position}: expected a dense gradient, got a sparse one ({p.grad.layout})")
            if p.dtype not in (torch.float32, torch.bfloat16):
                why = " fp16 lacks the range for the preconditioner: keep fp32 parameters under autocast."
                raise TypeError(
                    f"parameter {position}: expected dtype torch.float32 or torch.bfloat16, got {p.dtype}."
                    + (why if p.dtype == torch.float16 else "")
                )
            if not p.is_cuda:
                interpreter.require(p.dtype)
            active.append(_Active(position, p, p.grad, group))
        return active

    def _awaits_its_scale(self, x: _Active) -> bool:
        return self.state[x.p]["step"] == 0 and x.group["preconditioner_init_scale"] is None

    def _is_priming(self, active: list[_Active]) -> bool:
        """torch's `get_state_dict` gets an empty optimizer to make its state by a step with no gradient and no lr."""
        return not any(self.state.get(x.p) or x.group["lr"] for x in active) and not any(x.grad.any() for x in active)

    def _start(self, new: list[_Active]) -> None:
        automatic = [x.grad for x in new if x.group["preconditioner_init_scale"] is None]
        moment = fourth_moment(automatic) if automatic else None
        for _, p, _, group in new:
            scale = group["preconditioner_init_scale"]
            if moment is not None and scale is None:
                scale = (moment.to(p.device) + group["damping"] ** 4) ** (-1 / 8)
            self.state[p].update(_new_state(p, group, scale))

    def _batch(self, members: list[_Active]) -> Batch:
        positions, states = tuple(x.position for x in members), [self.state[x.p] for x in members]
        if positions not in self._batches or not self._batches[positions].holds(states, members[0].p):
            params = [p for group in self.param_groups for p in group["params"]]
            for old in [old for old in self._batches if set(old) & set(positions)]:
                # One view that is left behind would keep the whole of the old batch alive.
                for position, views in zip(old, self._batches.pop(old).views, strict=True):
                    state = self.state[params[position]]
                    if position not in positions:
                        state.update({name: x.clone() for name, x in views.items() if state.get(name) is x})
            self._batches[positions] = stack(states, positions, members[0].p)
        return self._batches[positions]

    def _step_batch(self, members: list[_Active], b: float) -> None:
        batch, group = self._batch(members), members[0].group
        seed, step, lr = group["seed"], group["step"], float(group["lr"])
        update = update_coin(seed, step, group["preconditioner_update_probability"])
        balanced = [i for i, x in enumerate(members) if balance_coin(seed, step, x.position)]
        grads = torch.stack([x.grad for x in members]).contiguous()
        if group.get("maximize"):
            grads.neg_()
        updates = psgd_quad_step(grads, batch.state, group, b, Key(seed, step, batch.positions), update, balanced)
        params = [x.p for x in members]
        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
        torch._foreach_add_(params, updates.unbind(), alpha=-lr)
        for p in params:
            self.state[p]["step"] += 1
