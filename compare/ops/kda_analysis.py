"""Whether a KDA input is stable, and how well conditioned. Each function takes `chunk_kda`'s arguments as a dict."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

import jax_ref
from jax_ref.kda import activate, first_state
from jax_ref.packing import Packing

from ..budget.bridge import to_jax
from ..declare import Findings, Inputs
from ..result import Table

_ORDERS_OF_MAGNITUDE = 100  # times the most that a stable recurrence could reach
_FOCUS_TOKENS = 4096
_HELD_BY_A_CHUNKED_KERNEL = {
    "Akk and Aqk": ("Aqk",),
    "solve": ("inverse",),
    "W and U": ("W", "U"),
    "state": ("states", "D"),
}
_NOT_ACTIVATION = ("initial_state", "output_final_state", "cu_seqlens", "state_v_first")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rounding(jax_ref.Marks):
    """Marks that really round."""

    dtype: torch.dtype

    def stored(self, x: jax.Array, terms: int = 1) -> jax.Array:
        return jax.lax.reduce_precision(
            x, 5 if self.dtype == torch.float16 else 8, round(-math.log2(torch.finfo(self.dtype).eps))
        )

    def single(self, x: jax.Array, terms: int = 1) -> jax.Array:
        return jax.lax.reduce_precision(x, 8, 23)

    def dot(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.single(jnp.einsum(spec, self.stored(a), self.stored(b)))


class Growth(NamedTuple):
    """Figures [B, T, HV] for each token and head."""

    state: np.ndarray  # the state's Frobenius norm
    bound: np.ndarray  # the most that it could be if no step expanded
    key_norm: np.ndarray
    gain: np.ndarray  # beta |k|^2
    log_decay: np.ndarray  # the largest over the channels


def _arrays(inputs: Inputs) -> Inputs:
    return {name: to_jax(y) if isinstance(y, Tensor) else y for name, y in inputs.items()}


def growth(inputs: Inputs) -> Growth:
    bounds, arrays = inputs["cu_seqlens"].tolist() if "cu_seqlens" in inputs else None, _arrays(inputs)
    traced = {name: y for name, y in arrays.items() if isinstance(y, jax.Array)}

    def token(carry: Any, t: Any) -> tuple[Any, Any]:
        S, bound = jnp.exp(t.g)[..., None] * carry[0], carry[1]
        S += (t.beta * t.k)[..., None] * (t.v - (S * t.k[..., None]).sum(-2))[..., None, :]
        key_norm, beta = jnp.linalg.norm(t.k, axis=-1), t.beta[..., 0]
        bound += jnp.abs(beta) * key_norm * jnp.linalg.norm(t.v, axis=-1)
        figures = jnp.linalg.norm(S, axis=(-2, -1)), bound, key_norm, beta * key_norm**2, t.g.max(-1)
        return (S, bound), jnp.stack(figures, -1)

    @jax.jit
    def run(traced: Inputs) -> jax.Array:
        given = arrays | traced
        tokens = activate(**{name: y for name, y in given.items() if name not in _NOT_ACTIVATION}, marks=jax_ref.EXACT)
        packing = Packing(*inputs["q"].shape[:2], 1, bounds)  # type: ignore[call-arg]
        S = first_state(tokens, packing.sequences, given.get("initial_state"), bool(inputs.get("state_v_first")))
        steps = jax.tree.map(lambda y: packing.chunked(y)[:, :, 0], tokens)
        return packing.unchunked(jax.lax.scan(token, (S, jnp.linalg.norm(S, axis=(-2, -1))), steps)[1][:, :, None])

    with jax.enable_x64(True):
        return Growth(*np.moveaxis(np.asarray(run(traced)), -1, 0))


def one_head(inputs: Inputs, batch: int, token: int, head: int) -> Inputs:
    """The start of the sequence that holds this token, for one head."""
    bounds = inputs["cu_seqlens"].tolist() if "cu_seqlens" in inputs else [0, inputs["q"].shape[1]]
    spans = [(n, a, b) for n, (a, b) in enumerate(itertools.pairwise(bounds)) if a <= token < b]
    n, start, end = spans[0] if spans else (0, 0, 1)
    key_head, K = head // (inputs["v"].shape[2] // inputs["q"].shape[2]), inputs["q"].shape[3]
    cut = {name: y for name, y in inputs.items() if name not in ("cu_seqlens", "output_final_state")}
    for name in ("q", "k", "v", "g", "beta"):
        cut[name] = inputs[name][batch, start : min(end, start + _FOCUS_TOKENS), key_head if name in "qk" else head][
            None, :, None
        ]
    parts = {
        "A_log": np.s_[head : head + 1],
        "dt_bias": np.s_[head * K : (head + 1) * K],
        "initial_state": np.s_[n + batch, head, None, None],
    }
    return cut | {name: inputs[name][part] for name, part in parts.items() if name in inputs}


def forms(inputs: Inputs) -> Table:
    """Run the recurrence and the chunkwise form, in fp64 and with every rounding of the working precision.

    Args:
        inputs: The arguments of `chunk_kda`, by name.

    Returns:
        A table with each one's largest output, and its difference from the recurrence in fp64.

    Example:
        >>> from compare.ops import kda_analysis
        >>> table = kda_analysis.forms(compare.load_dump("kda.pt"))
    """
    arrays, dtype, rows = _arrays(inputs), inputs["q"].dtype, []
    truth = np.asarray(jax_ref.kda_recurrent(**arrays)[0])
    for form, function in (("recurrence", jax_ref.kda_recurrent), ("chunkwise", jax_ref.kda_chunkwise)):
        for precision, marks in (("fp64", jax_ref.EXACT), (str(dtype), _Rounding(dtype))):
            with jax.enable_x64(True), np.errstate(all="ignore"):
                o = np.asarray(marks.stored(function(**arrays, marks=marks)[0]))
                rows.append(
                    [form, precision, float(np.abs(o).max()), float(np.linalg.norm(o - truth) / np.linalg.norm(truth))]
                )
    return Table(
        "The two forms", ["form", "precision", "max abs o", "relative difference from the fp64 recurrence"], rows
    )


def conditioning(inputs: Inputs, stages: dict[str, np.ndarray] | None = None) -> Table:
    """Measure how hard the chunkwise solve is in the first head. It inverts M = I + Akk, with rows scaled by beta.

    Args:
        inputs: The arguments of `chunk_kda`, by name.
        stages: What `jax_ref.kda_stages` gives for them, if the caller has that already.

    Returns:
        A table with the worst chunk's infinity norms, for chunks of 4 to 64 tokens.

    Example:
        >>> from compare.ops import kda_analysis
        >>> table = kda_analysis.conditioning(compare.load_dump("kda.pt"))
    """
    stages = stages or _stages(inputs)
    pad = [(0, -stages["Akk"].shape[1] % 64), (0, 0)]
    Akk, inverse = (np.pad(stages[name][0, :, 0], pad).reshape(-1, 64, 64) for name in ("Akk", "inverse"))
    rows = []
    for C in (4, 8, 16, 32, 64):  # A diagonal block of M^-1 is the inverse of that block of M.
        A, X = (np.abs(np.einsum("naiaj->naij", y.reshape(-1, 64 // C, C, 64 // C, C))) for y in (Akk, inverse))
        norm = X.sum(-1).max(-1)
        with np.errstate(all="ignore"):
            rows.append([C, float(A.max()), float(norm.max()), float((norm * (1 + A.sum(-1).max(-1))).max())])
    columns = ["chunk length", "largest entry of Akk", "norm of M^-1", "condition of M"]
    return Table("The solve (M = I + Akk, rows scaled by beta, infinity norms)", columns, rows, curve=True)


def _stages(inputs: Inputs) -> dict[str, np.ndarray]:
    return {name: np.asarray(y) for name, y in jax_ref.kda_stages(**_arrays(inputs)).items()}


def key_norms(figures: Growth) -> Table:
    rows = [
        [head, *map(float, (norms.min(), norms.mean(), norms.max(), gain.max())), int((gain > 2).sum())]
        for head, (norms, gain) in enumerate(
            zip(*(np.moveaxis(y, 2, 0) for y in (figures.key_norm, figures.gain)), strict=True)
        )
    ]
    columns = ["head", "min |k|", "mean |k|", "max |k|", "max beta |k|^2", "tokens above 2"]
    return Table("Key norms, outliers first", columns, sorted(rows, key=lambda row: -np.nan_to_num(row[4], nan=np.inf)))


def state_growth(figures: Growth, batch: int, head: int) -> Table:
    tokens = np.unique(np.linspace(0, figures.state.shape[1] - 1, 16).astype(int)).tolist()
    rows = [[t, float(figures.state[batch, t, head]), float(figures.bound[batch, t, head])] for t in tokens]
    return Table("The state's growth", ["token", "norm of the state", "most that is stable"], rows, curve=True)


def _instability(figures: Growth, batch: int, token: int, head: int) -> str:
    state, bound, _, gain, log_decay = (y[batch, : token + 1, head] for y in figures)
    start = int(np.flatnonzero(state <= bound * (1 + 1e-9)).max(initial=-1)) + 1
    if (gain > 2).any():
        since = f"from token {np.argmax(gain > 2)} (up to {gain.max():.3g})"
        why = f"beta times k's squared norm is above 2 {since}, so normalise k"
    elif (log_decay > 0).any():
        since = f"from token {np.argmax(log_decay > 0)} (up to {log_decay.max():.3g})"
        why = f"the log decay g is positive {since}; if g is raw, set use_gate_in_kernel"
    else:
        why = "beta is negative; if it is a logit, set use_beta_sigmoid_in_kernel"
    peak = np.nan_to_num(figures.state[batch, :, head], nan=np.inf, posinf=np.inf).max()
    state_grows = f"the state of batch {batch}, head {head} grows from token {start} on, to {peak:.1e}"
    return f"in fp64 too, {state_grows}, because {why}"


def investigate(inputs: Inputs, evidence: bool = True, chunked: bool = True) -> Findings:
    """Find whether the recurrence blows up, and examine the head in which the state grows most.

    Args:
        inputs: The arguments of `chunk_kda`, by name.
        evidence: Whether to make the tables.
        chunked: Whether the kernel holds the chunkwise form's intermediates, which may then overflow too.

    Returns:
        `Findings`: why the maths is `unstable` or None, the `peaks` of the stages, and the `tables`.

    Example:
        >>> from compare.ops import kda_analysis
        >>> print(kda_analysis.investigate(compare.load_dump("kda.pt")).unstable)
    """
    figures = growth(inputs)
    blown = ~(figures.state <= _ORDERS_OF_MAGNITUDE * figures.bound)
    if blown.any():
        token, batch, head = map(int, np.argwhere(blown.swapaxes(0, 1))[0])
    else:
        batch, token, head = map(int, np.unravel_index(figures.state.argmax(), blown.shape))
    focus = one_head(inputs, batch, token, head)
    stages = functools.cache(lambda: _stages(focus))
    peaks = {}
    if chunked and not blown.any():
        for stage, names in _HELD_BY_A_CHUNKED_KERNEL.items():
            peaks[f"{stage} (head {head})"] = float(np.max([np.abs(stages()[name]).max() for name in names]))
    tables = []
    if evidence:
        of_head = [forms(focus), conditioning(focus, stages()), state_growth(figures, batch, head)]
        tables = [
            key_norms(figures),
            *(dataclasses.replace(t, title=f"{t.title}: batch {batch}, head {head}") for t in of_head),
        ]
    return Findings(_instability(figures, batch, token, head) if blown.any() else None, peaks, tables)
