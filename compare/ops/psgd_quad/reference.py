"""PSGD-QUAD's reference in optax's form, and how to read the same state off a `PSGDQuad`."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor
from torch.optim import Optimizer

import jax_ref
from torch_impl import PSGDQuad
from torch_impl.psgd_quad.state import factor_count

State = dict[str, Array]  # under the names that `PSGDQuad.state` has
# The first three shape the state at the start. The last decides a coin, which the reference gets among its draws.
NOT_FOR_UPDATE = (
    "preconditioner_init_scale",
    "preconditioner_max_size",
    "preconditioner_max_skew",
    "preconditioner_update_probability",
)


def _by_name(state: jax_ref.PSGDState) -> State:
    factors = {f"Q{axis}": Q for axis, Q in enumerate(state.Q)}
    bounds = {f"L{axis}": L for axis, L in enumerate(state.L)}
    return {"step": state.step, "momentum": state.momentum, **factors, **bounds}


def factor_axes(state: Mapping[str, object]) -> range:
    return range(sum(name.startswith("Q") for name in state))


def reference(
    lr: float = 1e-3,
    momentum: float = 0.95,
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
    preconditioner_dtype: torch.dtype | None = None,
    *,
    machine_eps: float,
    machine_tiny: float,
    marks: jax_ref.Marks = jax_ref.EXACT,
    matmul_marks: jax_ref.Marks = jax_ref.EXACT,
) -> tuple[Callable[..., State], Callable[..., tuple[Array, State]]]:
    """Make `(init, update)` from the options of `PSGDQuad`. `update` takes a `jax_ref.PSGDDraws` as `draws`."""
    options = jax_ref.PSGDOptions(
        lr=lr,
        momentum=momentum,
        lr_preconditioner=lr_preconditioner,
        preconditioner_init_scale=preconditioner_init_scale,
        preconditioner_max_size=preconditioner_max_size,
        preconditioner_max_skew=preconditioner_max_skew,
        betaL=betaL,
        damping=damping,
        grad_clip_max_amps=grad_clip_max_amps,
        update_preconditioner_first=update_preconditioner_first,
        whiten_grad=whiten_grad,
        weight_decay=weight_decay,
        eps=torch.finfo(preconditioner_dtype).eps if preconditioner_dtype else machine_eps,
        tiny=machine_tiny,
    )

    def init(param: Array, first_grads: Sequence[Array]) -> State:
        return _by_name(jax_ref.psgd_quad_init([param], options, first_grads)[0])

    def update(grad: Array, state: State, param: Array, *, draws: jax_ref.PSGDDraws) -> tuple[Array, State]:
        # A kernel rounds the scale that its factors start from, and so errs alike in all their entries.
        gain = jnp.where(state["step"] == 0, matmul_marks.stored(jnp.ones(())), 1)
        Q = tuple(gain * state[f"Q{axis}"] for axis in factor_axes(state))
        L = tuple(state[f"L{axis}"] for axis in factor_axes(state))
        before = jax_ref.PSGDState(state["step"], state["momentum"], Q, L)
        new_param, after = jax_ref.psgd_quad_step(
            param, grad, before, draws, options, marks=marks, factor_marks=matmul_marks
        )
        return new_param - param, _by_name(after)

    return init, update


def state_names(param: Tensor) -> list[str]:
    """The names of the tensors in one parameter's state."""
    return ["momentum", *(f"{kind}{axis}" for kind in "QL" for axis in range(factor_count(param)))]


def read_state(optimizer: Optimizer, param: Tensor) -> dict[str, Tensor] | None:
    """Only a `PSGDQuad` can be read. A subclass may keep more tensors, and if those matter it shows in these."""
    if not isinstance(optimizer, PSGDQuad) or not optimizer.state.get(param):
        return None
    names = state_names(param)
    return {name: x for name, x in optimizer.state[param].items() if name in names}


def state_flaws(state: Mapping[str, Tensor]) -> list[str]:
    """Each factor must be symmetric and positive definite."""
    flaws = []
    for axis in factor_axes(state):
        Q = state[f"Q{axis}"]
        if Q.ndim == 2 and not torch.equal(Q, Q.T):
            flaws.append(f"Q{axis} is not symmetric")
        is_positive = torch.linalg.cholesky_ex(Q.double()).info == 0 if Q.ndim == 2 else (Q > 0).all()
        if not is_positive:
            flaws.append(f"Q{axis} is not positive definite")
    return flaws
