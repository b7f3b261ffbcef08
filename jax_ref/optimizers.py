"""AdamW, Lion, Muon and Adafactor, with the options of torch's classes.

Each function returns `(init, update)` for one parameter, with optax's signatures. Use them with x64 on. The arguments
after `*` are not options of the optimizer. They select the known mistakes that a report can name, and the other forms
that it accepts.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

State = dict[str, Array]
# "decoupled" is right. The others add the decay to the gradient, leave out lr, or decay the updated parameter.
Decay = Literal["decoupled", "coupled", "unscaled", "after"]


class Transformation(NamedTuple):
    """An optimizer in optax's form: `init(param) -> state`, and `update(grad, state, param) -> (update, state)`."""

    init: Callable[[Array], State]
    update: Callable[[Array, State, Array], tuple[Array, State]]


def _descent(direction: Transformation, lr: float, weight_decay: float, maximize: bool, decay: Decay) -> Transformation:
    """Step by p <- p - lr (direction + weight_decay p), or apply the decay in one of the other ways."""

    def update(g: Array, state: State, p: Array) -> tuple[Array, State]:
        if maximize:
            g = -g
        if decay == "coupled":
            g = g + weight_decay * p
        u, state = direction.update(g, state, p)
        decayed: dict[Decay, Array | float] = {
            "decoupled": lr * p,
            "coupled": 0.0,
            "unscaled": p,
            "after": lr * (p - lr * u),
        }
        return -lr * u - weight_decay * decayed[decay], state

    return Transformation(direction.init, update)


def _adam(b1: float, b2: float, eps: float, amsgrad: bool, variant: str) -> Transformation:
    """Adam's direction, written out. optax's amsgrad takes the maximum after the bias correction, torch's before."""

    def init(p: Array) -> State:
        moments = ("mu", "nu", "nu_max") if amsgrad else ("mu", "nu")
        return {"t": jnp.zeros((), int), **dict.fromkeys(moments, jnp.zeros_like(p))}

    def folded_update(g: Array, old: State, p: Array) -> tuple[Array, State]:
        """Keep the moments corrected. With constant betas, that is the same maths."""
        t = old["t"] + 1
        mu = old["mu"] + (1 - b1) / (1 - b1**t) * (g - old["mu"])
        nu = old["nu"] + (1 - b2) / (1 - b2**t) * (g * g - old["nu"])
        return mu / (jnp.sqrt(nu) + eps), old | {"t": t, "mu": mu, "nu": nu}

    def update(g: Array, old: State, p: Array) -> tuple[Array, State]:
        new = {"t": old["t"] + 1, "mu": b1 * old["mu"] + (1 - b1) * g, "nu": b2 * old["nu"] + (1 - b2) * g * g}
        t = new["t"] + 1 if variant == "late" else new["t"]
        mu_correction = 1 if variant in ("uncorrected", "mu uncorrected") else 1 - b1**t
        nu_correction = 1 if variant in ("uncorrected", "nu uncorrected") else 1 - b2**t
        nu = new["nu"] / nu_correction
        if amsgrad and variant == "maximum after":
            nu = new["nu_max"] = jnp.maximum(old["nu_max"], nu)
        elif amsgrad:
            new["nu_max"] = jnp.maximum(old["nu_max"], new["nu"])
            nu = new["nu_max"] / nu_correction
        mu = new["mu"] / mu_correction
        if variant == "eps floor":
            return mu / jnp.maximum(jnp.sqrt(nu), eps), new
        if variant == "eps inside":
            return mu / jnp.sqrt(nu + eps), new
        return mu / (jnp.sqrt(nu) + eps / (jnp.sqrt(nu_correction) if variant == "eps before" else 1)), new

    return Transformation(init, folded_update if variant == "folded" else update)


def adamw(
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    *,
    variant: str = "",
    decay: Decay = "decoupled",
) -> Transformation:
    """AdamW. Its direction is optax's, unless `amsgrad` or a variant is asked for.

    Args:
        lr, betas, eps, weight_decay, amsgrad, maximize: as in `torch.optim.AdamW`.
        variant: a known mistake. It is "eps inside", "eps floor", "eps before", "uncorrected", "mu uncorrected",
            "nu uncorrected", "late", "folded" or "maximum after".
        decay: how the weight decay is applied.

    Returns:
        `(init, update)`.

    Example:
        >>> init, update = adamw(lr=0.1)
        >>> change, state = update(grad, init(param), param)
    """
    import optax

    direction = _adam(*betas, eps, amsgrad, variant) if amsgrad or variant else optax.scale_by_adam(*betas, eps)
    return _descent(direction, lr, weight_decay, maximize, decay)


def lion(
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    *,
    variant: str = "",
    decay: Decay = "decoupled",
) -> Transformation:
    """Lion, whose direction is optax's.

    Args:
        lr: the learning rate.
        betas: the momentum's weight inside the sign, and its weight in the next momentum.
        weight_decay: as in AdamW.
        variant: a known mistake. It is "swapped", "momentum first" or "first beta".
        decay: how the weight decay is applied.

    Returns:
        `(init, update)`.

    Example:
        >>> init, update = lion(lr=0.1)
        >>> change, state = update(grad, init(param), param)
    """
    import optax

    b1, b2 = betas
    used = {"": (b1, b2), "swapped": (b2, b1), "momentum first": (b1 * b2, b2), "first beta": (b1, b1)}[variant]
    return _descent(optax.scale_by_lion(*used), lr, weight_decay, False, decay)


def muon(
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    summed: bool = False,
    eps_added: bool = False,
    variant: str = "",
    decay: Decay = "decoupled",
) -> Transformation:
    """Muon, as torch has it. optax's corrects the momentum's bias and reads a matrix as [in, out]; torch's does not.

    Args:
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: as in `torch.optim.Muon`.
        summed: keep the momentum as a sum, as torch's documentation does. Its class keeps a running mean.
        eps_added: add `eps` to the norm. Otherwise it is the norm's floor.
        variant: a known mistake. It is "unadjusted", "transposed" or "adjusted decay".
        decay: how the weight decay is applied.

    Returns:
        `(init, update)`, for a matrix.

    Example:
        >>> init, update = muon(lr=0.02)
        >>> change, state = update(grad, init(param), param)
    """

    def newton_schulz(i: int, X: Array) -> Array:
        A = X @ X.T
        a, b, c = (jnp.asarray(x).astype(X.dtype) for x in ns_coefficients)
        return a * X + (b * A + c * (A @ A)) @ X

    def gain_for(rows: int, columns: int) -> float:
        if adjust_lr_fn == "match_rms_adamw":
            return 0.2 * max(rows, columns) ** 0.5
        return max(1, columns / rows if variant == "transposed" else rows / columns) ** 0.5

    def init(p: Array) -> State:
        return {"momentum": jnp.zeros_like(p)}

    def update(g: Array, state: State, p: Array) -> tuple[Array, State]:
        rows, columns = g.shape
        if not summed:
            g = (1 - momentum) * g
        buffer = momentum * state["momentum"] + g
        X = g + momentum * buffer if nesterov else buffer
        X = (X.T if rows > columns else X).astype(jnp.bfloat16)  # The truth ignores this cast. The noise follows it.
        norm = jnp.sqrt(jnp.sum(X * X))
        X = X / (norm + eps if eps_added else jnp.maximum(norm, eps)).astype(X.dtype)
        X = lax.fori_loop(0, ns_steps, newton_schulz, X)
        gain = gain_for(rows, columns)
        u = (X.T if rows > columns else X).astype(jnp.float64) * (1 if variant == "unadjusted" else gain)
        if variant == "adjusted decay":
            u = u + (gain - 1) * weight_decay * p
        return u, {"momentum": buffer}

    return _descent(Transformation(init, update), lr, weight_decay, False, decay)


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x * x))


def adafactor(
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
    maximize: bool = False,
    *,
    machine_eps: float = 2.0**-23,
    summed: bool = False,
    variant: str = "",
    decay: Decay = "decoupled",
) -> Transformation:
    """Adafactor, as torch has it. optax's adds eps to the squares, does not cap lr at t^-1/2, and factors other axes.

    Args:
        lr, beta2_decay, eps, d, weight_decay, maximize: as in `torch.optim.Adafactor`.
        machine_eps: that of the parameter's dtype. It stands in for a first `eps` of None.
        summed: keep the sums of rows and columns, as torch's documentation does. Its class keeps their means.
        variant: a known mistake. It is "unclipped", "absolute" or "uncapped".
        decay: how the weight decay is applied.

    Returns:
        `(init, update)`.

    Example:
        >>> init, update = adafactor()
        >>> change, state = update(grad, init(param), param)
    """
    floor = machine_eps if eps[0] is None else eps[0]
    total = jnp.sum if summed else jnp.mean

    def squares(g: Array) -> State:
        if g.ndim < 2:
            return {"variance": g * g}
        return {"rows": total(g * g, -1, keepdims=True), "columns": total(g * g, -2, keepdims=True)}

    def init(p: Array) -> State:
        return {"t": jnp.zeros((), int), **squares(jnp.zeros_like(p))}

    def update(g: Array, old: State, p: Array) -> tuple[Array, State]:
        t = old["t"] + 1
        new = {name: old[name] + t**beta2_decay * (x - old[name]) for name, x in squares(g).items()}
        if g.ndim < 2:
            V = new["variance"]
        else:
            V = new["rows"] * new["columns"] / jnp.maximum(total(new["rows"], -2, keepdims=True), floor)
        U = g / jnp.maximum(jnp.sqrt(V), floor)
        if variant != "unclipped":
            U = U / jnp.maximum(1, _rms(U) / d)
        scale = 1 if variant == "absolute" else jnp.maximum(eps[1], _rms(p))
        capped = 1 if variant == "uncapped" else 1 / jnp.maximum(1, lr * t**0.5)  # min(lr, t^-1/2) / lr
        return scale * capped * U, new | {"t": t}

    return _descent(Transformation(init, update), lr, weight_decay, maximize, decay)
