"""The forward of a mixture of experts with LoRA: every expert on every token, kept where the token chose it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .marks import EXACT, Marks

Stages = dict[str, Array]
Total = TypeVar("Total")


def _over_experts(add: Callable[[Total, Array, list[Array]], Total], start: Total, stacks: Sequence[Array]) -> Total:
    """Fold add(total, e, expert e's weights in fp64) over the experts. One expert's weights are wide at a time."""
    # They cross the loop as integers: on a CPU, XLA would first widen whole bf16 stacks to fp32.
    bits = [x.view(f"uint{8 * x.dtype.itemsize}") for x in stacks]

    def step(e: Array, total: Total) -> Total:
        return add(total, e, [wide(b[e].view(x.dtype)) for b, x in zip(bits, stacks, strict=True)])

    return jax.lax.fori_loop(0, len(stacks[0]), step, start)


def _project(x: Array, W: Array, A: Array, B: Array, lora_alpha: float, marks: Marks) -> Array:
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

    def add_expert(y: Array, e: Array, w: list[Array]) -> Array:
        chosen = (expert_ids == e)[..., None]
        down = _expert(x[:, None], w, {}, lora_alpha, marks)["down"]
        return y + jnp.where(chosen, wide(weights)[..., None] * down, 0).sum(1)

    return _over_experts(add_expert, jnp.zeros_like(x), experts)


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

    def fill(stages: Stages, e: Array, w: list[Array]) -> Stages:
        own = _expert(wide(input_data)[:, None], w, known, lora_alpha, marks)
        return {name: jnp.where((expert_ids == e)[..., None], own[name], x) for name, x in stages.items()}

    empty = {name: jnp.zeros((*expert_ids.shape, H if name == "down" else I)) for name in (*projections, "hidden")}
    stages = _over_experts(fill, empty, experts)
    routed = ((expert_ids >= 0) & (expert_ids < E))[..., None]
    terms = marks.single(wide(weights)[..., None] * known.get("down", stages["down"]))
    return stages | {"y": jnp.where(routed, terms, 0).sum(1)}
