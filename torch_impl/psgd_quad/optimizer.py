"""PSGD-QUAD as a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import interpreter
from ..arguments import FLOATS
from ..meshes import is_dtensor, is_here, local
from . import sharded
from .active import Active, fits
from .aliases import without_aliases
from .options import check_options, check_spelling, check_types
from .state import (
    FORMAT_VERSION,
    Group,
    ParameterState,
    check_saved,
    entry_dtype,
    factor_dtype,
    fourth_moment,
    initial_state,
    tensor_names,
)
from .stepper import PLAIN_TYPES, Stepper

# A group has these only if they are set: torch.distributed.checkpoint wants each key, and older checkpoints lack them.
_OPTIONAL = ("maximize", "preconditioner_dtype")


def _new_state(p: Tensor, group: Group, scale: float | Tensor) -> ParameterState:
    like = local(p).new_empty(()).expand(p.shape)
    limits = group["preconditioner_max_size"], group["preconditioner_max_skew"]
    whole = initial_state(like, scale, *limits, factor_dtype(p, group))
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
    if p.grad.dtype not in FLOATS:
        raise TypeError(f"parameter {position}: expected a gradient of 16 or 32 bits, got {p.grad.dtype}")
    if not p.is_cuda:
        interpreter.require(torch.bfloat16)  # The products of fp32 factors are made of bf16 ones.


def _as_its_parameter(x: Any) -> Active:
    """Tensor parallelism can leave a gradient as partial sums."""
    if is_dtensor(x.p) and x.grad.placements != x.p.placements:
        return x._replace(grad=x.grad.redistribute(placements=x.p.placements))
    return x


class PSGDQuad(torch.optim.Optimizer):
    """Kronecker-factored gradient whitening (Xi-Lin Li's PSGD with dQ="QUAD"), for fp32 and bf16 parameters.

    Parameters may be DTensors. Every rank of their mesh must then call `step` and `load_state_dict`.

    Args:
        params: the parameters, or groups of them with options of their own. Leave embeddings to AdamW.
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
        preconditioner_dtype: the dtype of the factors and of their products. None is the parameter's. With fp32
            parameters, torch.bfloat16 makes a step several times faster, and the momentum stays in fp32.

    Example:
        >>> matrices = [m.weight for m in model.blocks.modules() if isinstance(m, torch.nn.Linear)]
        >>> optimizer = PSGDQuad(matrices, lr=1e-3, preconditioner_dtype=torch.bfloat16)
        >>> model(batch).backward()
        >>> optimizer.step()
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
        preconditioner_dtype: torch.dtype | None = None,
    ) -> None:
        defaults: Group = {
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
        if maximize:
            defaults["maximize"] = True
        if preconditioner_dtype is not None:
            defaults["preconditioner_dtype"] = preconditioner_dtype
        check_options(defaults)
        super().__init__(params, defaults)
        self._stepper = Stepper()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stepper = Stepper()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The seed, the step and the version live in the groups, because checkpointing tools keep nothing else.
        if isinstance(param_group, dict):
            first = self.param_groups[0] if self.param_groups else {"step": 0}
            check_spelling(param_group, [*self.defaults, *_OPTIONAL])
            check_options(self.defaults | param_group)
            param_group.update(step=first["step"], format_version=FORMAT_VERSION)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The checks follow the user's pre-hooks, which may remap the state. The repairs precede their post-hooks."""
        loaded: dict[Tensor, dict[str, Tensor]] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, given: loaded.update(self._agreed_tensors(given))),
            self.register_load_state_dict_post_hook(lambda _: self._repair(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _agreed_tensors(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
        """Return each parameter's saved tensors, if `state_dict` fits these parameters on every rank."""
        with sharded.agreeing(self._params()):
            return self._saved_tensors(state_dict)

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _saved_tensors(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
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
                loaded[p] = {name: saved[name] for name in tensor_names(p)}
        return loaded

    def _repair(self, loaded: dict[Tensor, dict[str, Tensor]]) -> None:
        """torch has cast every tensor to the parameter's dtype, and may share some with the `state_dict`."""
        for group in self.param_groups:
            for p in filter(loaded.__contains__, group["params"]):
                state = self.state[p]
                state.update({name: local(x) if name[0] == "L" else x for name, x in loaded[p].items()})
                self._bring_back(p, group)
                state.update({name: x.clone() for name, x in state.items() if isinstance(x, Tensor)})
        self.defaults["seed"] = self.param_groups[0]["seed"]  # for groups that are added later

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, and return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        members = [(p, group) for group in self.param_groups for p in group["params"]]
        active = [
            Active(position, p, grad, group)
            for position, (p, group) in enumerate(members)
            if (grad := p.grad) is not None and p.numel()
        ]
        if active and active[-1].p.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("PSGDQuad.step cannot be captured in a CUDA graph: each replay would repeat its draws")
        is_plain = PLAIN_TYPES.issuperset(type(p) for p, _ in members)
        if not (is_plain and self._stepper.step_as_before(active, self.state)):
            active = self._checked(active)
            if not active:
                return loss
            if self._is_priming(active):
                for _, p, _, group in active:
                    self.state[p].update(_new_state(p, group, float(group["preconditioner_init_scale"] or 1)))
                return loss
            self._step_checked(active)
        for x in active:
            self.state[x.p]["step"] += 1
        for group in self.param_groups:
            group["step"] += 1
        return loss

    def _step_checked(self, active: list[Active]) -> None:
        self._start([x for x in active if not self.state.get(x.p) or self._awaits_its_scale(x)])
        for x in active:
            self._bring_back(x.p, x.group)
        if whole := [x for x in active if not is_dtensor(x.p)]:
            self._stepper.step(whole, self.state)
        sharded.step_sharded([x for x in active if is_dtensor(x.p)], self.state, self._stepper.launchers)

    def _checked(self, active: list[Active]) -> list[Active]:
        """Return those that this rank steps. All that can be refused is refused here, before any state changes."""
        active = [x for x in active if is_here(x.p)]
        with sharded.agreeing(self._params()) as facts:
            for group in self.param_groups:
                check_types(group)
            for x in active:
                _check(x.p, x.position)
                if state := self.state.get(x.p):
                    check_saved(x.p, state, x.position, "state")
                if is_dtensor(x.p):
                    facts[x.position] = self._facts(x)
            active = without_aliases(active, self.state)
        return [_as_its_parameter(x) for x in active]

    def _facts(self, x: Any) -> str:
        """What ranks must have alike to step a parameter together."""
        options = ("seed", "step", "preconditioner_max_size", "preconditioner_max_skew", "preconditioner_init_scale")
        found = {name: x.group[name] for name in options} | {"a fit": fits(x.group), "lr 0": not x.group["lr"]}
        found["steps of its own"] = self.state.get(x.p, {}).get("step")
        found["dtypes"] = x.p.dtype, factor_dtype(x.p, x.group)
        return f"a {x.grad.dtype} gradient {list(x.p.shape)} placed as {x.grad.placements}, with {found}"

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

    def _bring_back(self, p: Tensor, group: Group) -> None:
        """Give p's state its device and dtype again, if either has been moved or cast since the last step."""
        state = self.state[p]
        state["step"] = int(state["step"])
        for name in tensor_names(p):
            state[name] = sharded.placed(p, name, state[name].to(p.device, entry_dtype(p, group, name)))
