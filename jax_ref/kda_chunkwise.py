"""KDA in its chunkwise form. It equals the recurrence, with the stages and rounding points of a chunked kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .kda import Tokens, activate, first_state, in_sequences
from .marks import EXACT, Marks
from .packing import Packing, over_chunks
from .solve import inverse_of_identity_plus

Stages = dict[str, Array]
_PER_CHUNK = {"decay": 1.0, "states": 0.0}  # with the value that a chunk of padding has


def _chunk(S: Array, x: Tokens, given: Mapping[str, Array], marks: Marks) -> tuple[Array, Stages]:
    """One chunk of one head: S is [K, V] and the tokens are [C, ...]."""
    stages: Stages = {}

    def stage(name: str, value: Array) -> Array:
        stages[name] = value
        return given.get(name, value)

    C, K = x.k.shape
    beta = stage("strength", x.beta[:, 0])[:, None]
    G = marks.single(jnp.cumsum(stage("log_decay", x.g), 0))
    q_in = stage("q_in", x.q * jnp.exp(G))
    k_in = stage("k_in", beta * x.k * jnp.exp(G))
    later = (jnp.arange(C)[:, None] > jnp.arange(C))[..., None]
    # Masked before the exponential, where the exponent would be positive; the diagonal's is exactly zero.
    between = jnp.exp(jnp.where(later, G[:, None] - G[None, :], 0))
    k_out = stage("k_out", x.k * between[-1])
    decay = stage("decay", marks.single(jnp.exp(G[-1])))

    q, k = marks.stored(x.q, K), marks.stored(x.k, K)
    Aqk = stage("Aqk", jnp.tril(marks.stored((q[:, None] * k * between).sum(-1))))
    Akk = stage("Akk", jnp.tril(beta * (k[:, None] * k * between).sum(-1), -1))
    inverse = stage("inverse", inverse_of_identity_plus(Akk, marks))
    W = stage("W", marks.dot("ij,jk->ik", inverse, k_in))
    U = stage("U", marks.dot("ij,jv->iv", inverse, beta * x.v))

    entering = stage("states", S)
    D = stage("D", (U if "U" in given else marks.stored(U)) - marks.dot("ik,kv->iv", W, entering))
    stage("o", marks.dot("ik,kv->iv", q_in, entering) + marks.dot("ij,jv->iv", Aqk, D))
    return marks.single(decay[:, None] * S + marks.stored(marks.dot("ik,iv->kv", k_out, D))), stages


def _run(
    tensors: Sequence[Array],
    given: Mapping[str, Array],
    wanted: Sequence[str] | None,
    *,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Sequence[int] | None = None,
    state_v_first: bool = False,
    has_initial_state: Array | None = None,
    chunk_size: int = 64,
    marks: Marks = EXACT,
    **options: Any,
) -> Stages:
    q, k, v, g, beta = in_sequences(tensors, cu_seqlens)
    x = activate(q, k, v, g, beta, marks, **options)
    longest = q.shape[1] if cu_seqlens is None else max(map(int.__sub__, cu_seqlens[1:], cu_seqlens))
    C = chunk_size if wanted is None else max(1, min(chunk_size, longest))
    packing = Packing(q.shape[0], q.shape[1], C, cu_seqlens)

    def chunked(y: Array) -> Array:  # [chunk, sequence, head, C, ...]
        return packing.chunked(y).swapaxes(2, 3)

    def step(S: Array, inputs: tuple[Tokens, Stages]) -> tuple[Array, Stages]:
        S, stages = jax.vmap(jax.vmap(lambda *args: _chunk(*args, marks)))(S, *inputs)  # type: ignore[call-arg]
        return S, {name: stages[name] for name in wanted or stages}

    known = {
        name: packing.unlisted(wide(y), _PER_CHUNK[name]) if name in _PER_CHUNK else chunked(wide(y))
        for name, y in given.items()
        if name != "final_state"
    }
    S = first_state(x, packing.sequences, initial_state, state_v_first, has_initial_state)
    S, stages = over_chunks(step, S, (jax.tree.map(chunked, x), known))
    out = {n: packing.listed(y) if n in _PER_CHUNK else packing.unchunked(y.swapaxes(2, 3)) for n, y in stages.items()}
    return out | {"final_state": S.mT if state_v_first else S}


@jit64
def kda_chunkwise(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *, marks: Marks = EXACT, **options: Any
) -> tuple[Array, Array | None]:
    """As `kda_recurrent`, computed `chunk_size` tokens at a time (64 by default)."""
    out = _run((q, k, v, g, beta), {}, ["o"], marks=marks, **options)
    return out["o"], out["final_state"] if options.get("output_final_state") else None


@jit64
def kda_stages(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *, given: Stages | None = None, **options: Any
) -> Stages:
    """Every stage of `kda_chunkwise` by name: [B, T, HV, ...], or [chunks, HV, ...] for `decay` and `states`.

    A stage that is in `given` is still computed and returned, but the stages after it read the given value. So with a
    kernel's own stages given, each result is the truth for that kernel's inputs to that stage.
    """
    if given and "Akk" in given:
        options = {"chunk_size": given["Akk"].shape[-1], **options}
    return _run((q, k, v, g, beta), given or {}, None, **options)
