"""AdamW, Lion, Muon and Adafactor, with the options of torch's classes. Each function returns `(init, update)`.

The arguments after `*` are no options. They select the variants that a report can name.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

Rule = tuple[Any, Any]  # as in an optax GradientTransformation
State = dict[str, Array]


def _adam(b1: float, b2: float, eps: float, amsgrad: bool, variant: str) -> Rule:
    """optax's amsgrad takes the maximum after the bias correction, and torch's takes it before."""

    def init(p: Array) -> State:
        return {"t": jnp.zeros((), int), **dict.fromkeys(("mu", "nu", "nu_max")[: 2 + amsgrad], jnp.zeros_like(p))}

    def update(g: Array, old: State, p: Array) -> tuple[Array, State]:
        new = {"t": old["t"] + 1, "mu": b1 * old["mu"] + (1 - b1) * g, "nu": b2 * old["nu"] + (1 - b2) * g * g}
        t = new["t"] + (variant == "late")
        if variant == "folded":  # The moments are kept corrected. With constant betas, that is the same maths.
            mu, nu = (old[x] + (1 - b) / (1 - b**t) * (y - old[x]) for x, b, y in (("mu", b1, g), ("nu", b2, g * g)))
            return mu / (jnp.sqrt(nu) + eps), old | {"t": t, "mu": mu, "nu": nu}
        c1 = 1 if variant in ("uncorrected", "mu uncorrected") else 1 - b1**t
        c2 = 1 if variant in ("uncorrected", "nu uncorrected") else 1 - b2**t
        nu = new["nu"] / c2
        if amsgrad:
            after = variant == "maximum after"
            new["nu_max"] = jnp.maximum(old["nu_max"], nu if after else new["nu"])
            nu = new["nu_max"] / (1 if after else c2)
        if variant == "eps floor":
            return new["mu"] / c1 / jnp.maximum(jnp.sqrt(nu), eps), new
        if variant == "eps inside":
            return new["mu"] / c1 / jnp.sqrt(nu + eps), new
        return new["mu"] / c1 / (jnp.sqrt(nu) + eps / (jnp.sqrt(c2) if variant == "eps before" else 1)), new

    return init, update


def _descent(direction: Rule, lr: float, weight_decay: float, maximize: bool, decay: str) -> Rule:
    """p <- p - lr (direction + weight_decay p), or one of the other ways to apply the decay."""

    def update(g: Array, state: Any, p: Array) -> tuple[Array, Any]:
        g = -g if maximize else g
        u, state = direction[1](g + weight_decay * p if decay == "coupled" else g, state, p)
        shrunk = {"decoupled": lr * p, "coupled": 0.0, "unscaled": p, "after": lr * (p - lr * u)}[decay]
        return -lr * u - weight_decay * shrunk, state

    return direction[0], update


def adamw(
    lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 1e-2,
    amsgrad: bool = False, maximize: bool = False, *, variant: str = "", decay: str = "decoupled",
) -> Rule:  # fmt: skip
    import optax

    own = amsgrad or variant
    direction = _adam(*betas, eps, amsgrad, variant) if own else optax.scale_by_adam(*betas, eps)
    return _descent(direction, lr, weight_decay, maximize, decay)


def lion(
    lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0,
    *, variant: str = "", decay: str = "decoupled",
) -> Rule:  # fmt: skip
    import optax

    b1, b2 = betas
    used = {"": (b1, b2), "swapped": (b2, b1), "momentum first": (b1 * b2, b2), "first beta": (b1, b1)}[variant]
    return _descent(optax.scale_by_lion(*used), lr, weight_decay, False, decay)


def muon(
    lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95, nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315), eps: float = 1e-7, ns_steps: int = 5,
    adjust_lr_fn: str | None = None, *, summed: bool = False, eps_added: bool = False, variant: str = "",
    decay: str = "decoupled",
) -> Rule:  # fmt: skip
    """optax's Muon corrects the momentum's bias, and reads a matrix as [in, out]. torch's does neither.

    torch's class keeps the momentum as a running mean, where its documentation has a sum: see `summed`.
    """

    def newton_schulz(i: int, X: Array) -> Array:
        (a, b, c), A = (jnp.asarray(x).astype(X.dtype) for x in ns_coefficients), X @ X.T
        return a * X + (b * A + c * (A @ A)) @ X

    def update(g: Array, state: State, p: Array) -> tuple[Array, State]:
        g = g if summed else (1 - momentum) * g
        buffer = momentum * state["momentum"] + g
        X, (rows, columns) = g + momentum * buffer if nesterov else buffer, g.shape
        X = (X.T if rows > columns else X).astype(jnp.bfloat16)  # The truth ignores this cast. The noise follows it.
        norm = jnp.sqrt(jnp.sum(X * X))
        X = X / (norm + eps if eps_added else jnp.maximum(norm, eps)).astype(X.dtype)
        X = lax.fori_loop(0, ns_steps, newton_schulz, X)
        gain = max(1, columns / rows if variant == "transposed" else rows / columns) ** 0.5
        gain = 0.2 * max(rows, columns) ** 0.5 if adjust_lr_fn == "match_rms_adamw" else gain
        u = (X.T if rows > columns else X).astype(jnp.float64) * (1 if variant == "unadjusted" else gain)
        return u + (gain - 1) * weight_decay * p if variant == "adjusted decay" else u, {"momentum": buffer}

    return _descent((lambda p: {"momentum": jnp.zeros_like(p)}, update), lr, weight_decay, False, decay)


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x * x))


def adafactor(
    lr: float = 1e-2, beta2_decay: float = -0.8, eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0,
    weight_decay: float = 0.0, maximize: bool = False, *, machine_eps: float = 2.0**-23, summed: bool = False,
    variant: str = "", decay: str = "decoupled",
) -> Rule:  # fmt: skip
    """optax's Adafactor adds eps to the squares, does not cap lr at t^-1/2, and factors only the two longest axes.

    torch's class keeps the rows' and columns' means, where its documentation has sums: see `summed`.
    """
    floor, total = machine_eps if eps[0] is None else eps[0], jnp.sum if summed else jnp.mean

    def squares(g: Array) -> State:
        if g.ndim < 2:
            return {"variance": g * g}
        return {"rows": total(g * g, -1, keepdims=True), "columns": total(g * g, -2, keepdims=True)}

    def update(g: Array, old: State, p: Array) -> tuple[Array, State]:
        t = old["t"] + 1
        new = {name: old[name] + t**beta2_decay * (x - old[name]) for name, x in squares(g).items()}
        if g.ndim < 2:
            V = new["variance"]
        else:
            V = new["rows"] * new["columns"] / jnp.maximum(total(new["rows"], -2, keepdims=True), floor)
        U = g / jnp.maximum(jnp.sqrt(V), floor)
        U = U if variant == "unclipped" else U / jnp.maximum(1, _rms(U) / d)
        scale = 1 if variant == "absolute" else jnp.maximum(eps[1], _rms(p))
        capped = 1 if variant == "uncapped" else 1 / jnp.maximum(1, lr * t**0.5)  # min(lr, t^-1/2) / lr
        return scale * capped * U, new | {"t": t}

    def init(p: Array) -> State:
        return {"t": jnp.zeros((), int), **squares(jnp.zeros_like(p))}

    return _descent((init, update), lr, weight_decay, maximize, decay)
