"""KDA on a pool of states, as a server calls it. Arrays cannot change, so each function returns the new pool."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .fp64 import jit64, wide
from .kda import activate, first_state, kda_recurrent, walk
from .kda_chunkwise import kda_chunkwise
from .marks import EXACT, Marks
from .packing import Packing


def _valid(index: Array, size: int) -> Array:
    return (index >= 0) & (index < size)


def _write(pool: Array, slots: Array, wanted: Array, states: Array) -> Array:
    return pool.at[jnp.where(wanted & _valid(slots, len(pool)), slots, len(pool))].set(states, mode="drop")


def _without_padding(o: Array, live: Array, packing: Packing) -> Array:
    return packing.unchunked(jnp.where(live[:, None, None, None], packing.chunked(o), 0))


@jit64
def kda_in_pool(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    initial_state: Array,
    ssm_state_indices: Array | None = None,
    num_accepted_tokens: Array | None = None,
    cu_seqlens: Sequence[int] | None = None,
    state_v_first: bool = False,
    has_initial_state: Array | None = None,
    chunkwise: bool = False,
    marks: Marks = EXACT,
    **options: Any,
) -> tuple[Array, Array]:
    """o, and the pool after the call. With no `ssm_state_indices`, sequence n has slot n. An empty one writes none.

    `chunkwise` takes the form that has a chunked kernel's rounding points. `options` are the keywords of `activate`.
    """
    pool, packing = wide(initial_state), Packing(q.shape[0], q.shape[1], None, cu_seqlens)
    slots = jnp.arange(packing.sequences) if ssm_state_indices is None else ssm_state_indices
    if slots.ndim == 1:
        live = _valid(slots, len(pool))
        o, final = (kda_chunkwise if chunkwise else kda_recurrent)(
            q, k, v, g, beta, initial_state=pool[slots], output_final_state=True, cu_seqlens=cu_seqlens,
            state_v_first=state_v_first, has_initial_state=has_initial_state, marks=marks, **options,
        )  # fmt: skip
        assert final is not None
        return _without_padding(o, live, packing), _write(pool, slots, live & (packing.lengths > 0), final)

    N, m = slots.shape
    column = jnp.zeros(N, int) if num_accepted_tokens is None else num_accepted_tokens - 1
    first = slots[np.arange(N), column]
    live = _valid(column, m) & _valid(first, len(pool))
    x = activate(q, k, v, g, beta, marks, **options)
    S = first_state(x, N, pool[first], state_v_first, has_initial_state)
    _, o, states = walk(x, S, packing, marks, keep_states=True)
    assert states is not None
    for t in range(min(m, int(packing.lengths.max()))):
        pool = _write(pool, slots[:, t], live & (t < packing.lengths), states[t].mT if state_v_first else states[t])
    return _without_padding(o, live, packing), pool
