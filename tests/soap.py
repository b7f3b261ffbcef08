"""SOAP as a user would write it, with its reference: Adam in the eigenbases of the first gradient's Gram matrices.

SOAP renews those bases only after more steps than a case has. The gradient is not square, so one of them is partly
arbitrary, and rounding decides it. The first step has no bases yet, and a vector never has any.
"""

import jax.numpy as jnp
import torch

import compare

B1, B2, EPS = 0.95, 0.95, 1e-8


def reference(lr=3e-3):
    def init(p):
        bases = {"QL": jnp.eye(p.shape[0]), "QR": jnp.eye(p.shape[1])} if p.ndim == 2 else {}
        return {"t": jnp.zeros((), int), "m": jnp.zeros_like(p), "v": jnp.zeros_like(p), **bases}

    def update(g, state, p):
        def rotated(x):
            return state["QL"].T @ x @ state["QR"] if p.ndim == 2 else x

        t, m = state["t"] + 1, B1 * state["m"] + (1 - B1) * g
        v = B2 * state["v"] + (1 - B2) * rotated(g) ** 2
        u = rotated(m) / (jnp.sqrt(v) + EPS) * jnp.sqrt(1 - B2**t) / (1 - B1**t)
        new = {"t": t, "m": m, "v": v}
        if p.ndim == 2:
            u = state["QL"] @ u @ state["QR"].T
            for name, gram in {"QL": g @ g.T, "QR": g.T @ g}.items():
                new[name] = jnp.where(t == 1, jnp.linalg.eigh(gram)[1], state[name])
        return -lr * u, new

    return init, update


class Unpreconditioned(torch.optim.AdamW):
    """A SOAP that never rotates is Adam."""

    def __init__(self, params, lr=3e-3):
        super().__init__(params, lr, (B1, B2), EPS, weight_decay=0)


SOAP = compare.optimizer_op("soap", Unpreconditioned, reference)
