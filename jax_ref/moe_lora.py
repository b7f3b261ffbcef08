"""The forward of a mixture of experts with LoRA: every expert on every token, kept where the token chose it."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .marks import EXACT, Marks

Stages = dict[str, Array]


def _project(x: Array, W: Array, A: Array, B: Array, lora_alpha: float, marks: Marks) -> Array:
    # Widening here, inside the loop over experts, keeps one expert's weights in fp64 at a time.
    W, A, B = wide(W), wide(A), wide(B)
    low_rank = marks.dot("tsd,rd->tsr", x, A)
    return marks.stored(marks.dot("tsd,nd->tsn", x, W) + lora_alpha / len(A) * marks.dot("tsr,nr->tsn", low_rank, B))


def _expert(x: Array, w: Sequence[Array], given: Mapping[str, Array], lora_alpha: float, marks: Marks) -> Stages:
    """One expert on x [T, 1, H]. The second axis broadcasts over a token's slots."""
    gate_proj, up_proj, down_proj, gate_a, gate_b, up_a, up_b, down_a, down_b = w
    gate = _project(x, gate_proj, gate_a, gate_b, lora_alpha, marks)
    up = _project(x, up_proj, up_a, up_b, lora_alpha, marks)
    hidden = marks.single(jax.nn.silu(given.get("gate", gate))) * given.get("up", up)
    down = _project(given.get("hidden", hidden), down_proj, down_a, down_b, lora_alpha, marks)
    return {"gate": gate, "up": up, "hidden": hidden, "down": down}


@jit64
def moe_lora(
    input_data: Array,
    expert_ids: Array,
    weights: Array,
    gate_proj: Array,
    up_proj: Array,
    down_proj: Array,
    gate_lora_a: Array,
    gate_lora_b: Array,
    up_lora_a: Array,
    up_lora_b: Array,
    down_lora_a: Array,
    down_lora_b: Array,
    *,
    lora_alpha: float,
    marks: Marks = EXACT,
) -> Array:
    """y [T, H], for the arguments of `torch_impl.moe_lora`. The weights may come in any float dtype."""
    experts = (gate_proj, up_proj, down_proj, gate_lora_a, gate_lora_b, up_lora_a, up_lora_b, down_lora_a, down_lora_b)
    x = wide(input_data)

    def add_expert(y: Array, inputs: tuple[Array, Sequence[Array]]) -> tuple[Array, None]:
        chosen = (expert_ids == inputs[0])[..., None]
        down = _expert(x[:, None], inputs[1], {}, lora_alpha, marks)["down"]
        return y + jnp.where(chosen, wide(weights)[..., None] * down, 0).sum(1), None

    return jax.lax.scan(add_expert, jnp.zeros_like(x), (jnp.arange(len(gate_proj)), experts))[0]


@jit64
def moe_lora_stages(
    input_data: Array,
    expert_ids: Array,
    weights: Array,
    *,
    lora_alpha: float,
    given: Stages | None = None,
    marks: Marks = EXACT,
    **named: Array,
) -> Stages:
    """`gate`, `up`, `hidden` [T, k, I], `down` [T, k, H] and `y` [T, H]; the nine weights are passed by name.

    A stage that is in `given` is still computed and returned, but the stages after it read the given value.
    """
    projections = ("gate", "up", "down")
    experts = [named[f"{p}_proj"] for p in projections] + [named[f"{p}_lora_{f}"] for p in projections for f in "ab"]
    known = {name: wide(x) for name, x in (given or {}).items()}
    E, I, H = experts[0].shape

    def fill(stages: Stages, inputs: tuple[Array, Sequence[Array]]) -> tuple[Stages, None]:
        own = _expert(wide(input_data)[:, None], inputs[1], known, lora_alpha, marks)
        return {name: jnp.where((expert_ids == inputs[0])[..., None], own[name], x) for name, x in stages.items()}, None

    empty = {name: jnp.zeros((*expert_ids.shape, H if name == "down" else I)) for name in (*projections, "hidden")}
    stages = jax.lax.scan(fill, empty, (jnp.arange(E), experts))[0]
    routed = ((expert_ids >= 0) & (expert_ids < E))[..., None]
    terms = marks.single(wide(weights)[..., None] * known.get("down", stages["down"]))
    return stages | {"y": jnp.where(routed, terms, 0).sum(1)}
