"""How the trajectory check pairs a PSGD-QUAD optimizer with the reference: their states, and their random draws."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from torch import Tensor

import jax_ref
from torch_impl import PSGDQuad
from torch_impl.psgd_quad import draws as shipped
from torch_impl.psgd_quad.state import factor_count

from ...declare import Draw, Stepper
from ..naming import FP32

State = dict[str, Any]
Options = dict[str, Any]


def _flat(state: jax_ref.PSGDState) -> State:
    factors = {f"{kind}{axis}": x for kind in "QL" for axis, x in enumerate(getattr(state, kind))}
    return {"step": state.step, "momentum": state.momentum, **factors}


def _factors(state: State, kind: str = "Q") -> tuple[Any, ...]:
    return tuple(state[f"{kind}{axis}"] for axis in range(sum(name.startswith("Q") for name in state)))


def reference(
    param: Any, grad: Any, state: State, draws: Any, options: Any, marks: Any = jax_ref.EXACT
) -> tuple[Any, State]:
    # A kernel rounds the scale that its factors start from, and so errs alike in all their entries.
    gain = jnp.where(state["step"] == 0, marks.stored(jnp.ones(())), 1)
    start = jax_ref.PSGDState(
        state["step"], state["momentum"], tuple(gain * Q for Q in _factors(state)), _factors(state, "L")
    )
    param, end = jax_ref.psgd_quad_step(param, grad, start, draws, options, marks=marks)
    return param, _flat(end)


def _options(options: Options) -> jax_ref.PSGDOptions:
    known = {field.name for field in dataclasses.fields(jax_ref.PSGDOptions)}
    return jax_ref.PSGDOptions(**{name: x for name, x in options.items() if name in known})


def _settings(options: Options, lr: float, dtype: torch.dtype) -> jax_ref.PSGDOptions:
    info = torch.finfo(dtype)  # The initial scale has done its work; a None there would only cost a compilation.
    return _options(options | {"lr": lr, "eps": info.eps, "tiny": info.tiny, "preconditioner_init_scale": 1.0})


def _start(params: Sequence[Any], grads: Sequence[Any], options: Options) -> list[State]:
    return [_flat(state) for state in jax_ref.psgd_quad_init(params, _options(options), grads)]


def state_names(param: Any) -> list[str]:
    """The tensors in one parameter's state."""
    return ["momentum", *(f"{kind}{axis}" for kind in "QL" for axis in range(factor_count(param)))]


def _read(optimizer: Any, p: Tensor) -> dict[str, Tensor] | None:
    if not isinstance(optimizer, PSGDQuad) or not optimizer.state.get(p):
        return None
    known = state_names(p)  # A subclass may keep more. If that matters, it shows in these.
    return {name: x for name, x in optimizer.state[p].items() if name in known}


def _probability(options: Options) -> float:
    return float(options.get("preconditioner_update_probability", 1.0))


def _shipped_draws(optimizer: PSGDQuad, step: int, states: list[State], options: Options) -> list[jax_ref.PSGDDraws]:
    """From the same device function that the optimizer's kernels call."""
    seed, device = optimizer.param_groups[0]["seed"], optimizer.param_groups[0]["params"][0].device
    update, draws = shipped.update_coin(seed, step, _probability(options)), []
    for position, state in enumerate(states):
        key = shipped.Key(seed, step, torch.tensor([position], dtype=torch.int32, device=device))
        probes = tuple(shipped.probe(key, i, len(Q))[0] if Q.ndim == 2 else None for i, Q in enumerate(_factors(state)))
        noise = shipped.noise(key, (state["momentum"].size,))[0]
        draws.append(jax_ref.PSGDDraws(update, shipped.balance_coin(seed, step, position), noise, probes))  # type: ignore[arg-type]
    return draws


def _random_draws(draw: Draw, states: list[State], options: Options) -> list[jax_ref.PSGDDraws]:
    update, draws = float(draw.uniform(dtype=FP32)) < _probability(options), []
    for state in states:
        probes = tuple(
            draw.normal(shipped.PROBE_ROWS, len(Q), dtype=FP32) if Q.ndim == 2 else None for Q in _factors(state)
        )
        # Balancing leaves the updates as they are, and only updates are judged on such draws.
        draws.append(jax_ref.PSGDDraws(update, False, draw.normal(state["momentum"].size, dtype=FP32), probes))  # type: ignore[arg-type]
    return draws


def _matched_draws(
    recorded: list[tuple[str, Tensor]], states: list[State], options: Options, device: torch.device
) -> list[Any] | None:
    """Read the draws in upstream's order: one coin, then for each parameter its noise, its probes and its coin."""
    coins = [float(x) for kind, x in recorded if kind == "uniform" and x.numel() == 1]
    normals = [x.to(device) for kind, x in recorded if kind == "normal"]
    if not normals:
        if (coins[0] if coins else 0.0) < _probability(options):
            return None
        unused = _random_draws(Draw(0, "unused", FP32, str(device)), states, options)
        return [draws._replace(update=False) for draws in unused]  # type: ignore[arg-type]
    # An update that its coin forbade is a fault to be caught, not a draw to be followed.
    update = (0.0 if len(coins) in (0, len(states)) else coins[0]) < _probability(options)
    balance = coins[-len(states) :] if len(coins) >= len(states) else [1.0] * len(states)
    queue, draws = iter(normals), []
    for state, coin in zip(states, balance, strict=True):
        noise, probes = next(queue, None), []
        if noise is None or noise.numel() != state["momentum"].size:
            return None
        for Q in _factors(state):
            probe = next(queue, None) if Q.ndim == 2 else None
            if Q.ndim == 2 and (probe is None or probe.shape != (shipped.PROBE_ROWS, len(Q))):
                return None
            probes.append(probe)
        draws.append(jax_ref.PSGDDraws(update, coin < shipped.BALANCE_PROBABILITY, noise.flatten(), tuple(probes)))  # type: ignore[arg-type]
    return draws if next(queue, None) is None else None


def _draws(
    optimizer: Any, step: int, recorded: list[tuple[str, Tensor]], states: list[State], options: Options
) -> list[Any] | None:
    if isinstance(optimizer, PSGDQuad):
        return _shipped_draws(optimizer, step, states, options)
    params = [p for group in optimizer.param_groups for p in group["params"]]
    active = [i for i, p in enumerate(params) if p.grad is not None]
    matched = _matched_draws(recorded, [states[i] for i in active], options, params[0].device)
    return matched and [matched[active.index(i)] if i in active else None for i in range(len(states))]


def _violations(state: dict[str, Tensor]) -> list[str]:
    found = []
    for axis, Q in enumerate(_factors(state)):
        if Q.ndim == 2 and not torch.equal(Q, Q.T):
            found.append(f"Q{axis} is not symmetric")
        if not (torch.linalg.cholesky_ex(Q.double()).info == 0 if Q.ndim == 2 else (Q > 0).all()):
            found.append(f"Q{axis} is not positive definite")
    return found


_DEFAULTS = {
    name: argument.default
    for name, argument in inspect.signature(PSGDQuad).parameters.items()
    if name not in ("params", "seed", "maximize")
}
STEPPER = Stepper(_start, _settings, _read, _draws, _random_draws, _violations, _DEFAULTS)
