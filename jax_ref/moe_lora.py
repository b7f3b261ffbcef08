"""A mixture of experts with LoRA: every expert on every token, kept where the token chose it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .marks import EXACT, Marks

Stages = dict[str, Array]
Weights = Mapping[str, Any]  # The nine weights by name. The factors of a projection with no adapter are None.
Alpha = float | Sequence[float]  # one for all, or those of gate, up and down
Total = TypeVar("Total")
PerExpert = TypeVar("PerExpert")
_PROJECTIONS = ("gate", "up", "down")
_NAMES = [f"{p}_proj" for p in _PROJECTIONS] + [f"{p}_lora_{factor}" for p in _PROJECTIONS for factor in "ab"]


@jax.custom_jvp
def _widened(x: Array, bits: Array) -> Array:
    """Convert x to fp64. Its value is read from its bits, and its derivative is x's own."""
    return wide(bits.view(x.dtype))


_widened.defjvp(lambda primals, tangents: (_widened(*primals), wide(tangents[0])))


def _over_experts(
    add: Callable[[Total, Array, Weights], tuple[Total, PerExpert]], start: Total, expert_ids: Array, stacks: Weights
) -> tuple[Total, PerExpert]:
    """Scan `add(total, chosen, weights)` over the experts, and stack what else it returns.

    `chosen` [T, k, 1] marks the slots that chose this expert. Only this expert's weights are in fp64 at a time.
    """
    # Narrow values cross the loop as integers: on a CPU, XLA would first widen whole bf16 stacks to fp32.
    bits = {name: x.view("uint16") for name, x in stacks.items() if x is not None and x.dtype.itemsize == 2}

    @jax.checkpoint
    def step(total: Total, of_expert: tuple[Array, Weights, Weights]) -> tuple[Total, PerExpert]:
        expert, w, own_bits = of_expert
        chosen = (expert_ids == expert)[..., None]
        w = {**w, **{name: _widened(w[name], x) for name, x in own_bits.items()}}
        # What is not read must not reach a gradient as zero times NaN, so it is dropped before the first product.
        return add(total, chosen, jax.tree.map(lambda x: jnp.where(chosen.any(), wide(x), 0), w))

    return jax.lax.scan(step, start, (jnp.arange(len(stacks["gate_proj"])), stacks, bits))


def _rows(x: Array, chosen: Array) -> Array:
    """Turn x [T, H] into [T, 1, H], which broadcasts over slots. Tokens that did not choose the expert get zeros."""
    return jnp.where(chosen.any(1, keepdims=True), wide(x)[:, None], 0)


def _project(name: str, x: Array, w: Weights, lora_alpha: Alpha, marks: Marks) -> Array:
    """Apply one projection with its adapter: x W^T + alpha / rank * x A^T B^T."""
    A, B = w[f"{name}_lora_a"], w[f"{name}_lora_b"]
    y = marks.dot("tsd,nd->tsn", x, w[f"{name}_proj"])
    if A is not None:
        alpha = lora_alpha[_PROJECTIONS.index(name)] if isinstance(lora_alpha, Sequence) else lora_alpha
        y += alpha / len(A) * marks.dot("tsr,nr->tsn", marks.dot("tsd,rd->tsr", x, A), B)
    return marks.stored(y)


def _activation(gate: Array, up: Array, marks: Marks) -> Array:
    return marks.single(jax.nn.silu(gate)) * up


def _expert(x: Array, w: Weights, given: Stages, lora_alpha: Alpha, marks: Marks) -> Stages:
    """Compute one expert's stages. A stage reads an earlier one from `given`, if it is there."""
    gate, up = _project("gate", x, w, lora_alpha, marks), _project("up", x, w, lora_alpha, marks)
    hidden = _activation(given.get("gate", gate), given.get("up", up), marks)
    down = _project("down", given.get("hidden", hidden), w, lora_alpha, marks)
    return {"gate": gate, "up": up, "hidden": hidden, "down": down}


@jit64
def moe_lora(
    input_data: Array,
    expert_ids: Array,
    weights: Array,
    gate_proj: Array,
    up_proj: Array,
    down_proj: Array,
    gate_lora_a: Array | None,
    gate_lora_b: Array | None,
    up_lora_a: Array | None,
    up_lora_b: Array | None,
    down_lora_a: Array | None,
    down_lora_b: Array | None,
    *,
    lora_alpha: Alpha,
    marks: Marks = EXACT,
) -> Array:
    """Compute the layer's output, for the arguments of `torch_impl.moe_lora`.

    The weights may come in any float dtype. JAX gives a gradient the dtype of its input, so widen those whose gradients
    you want.

    Args:
        input_data: the tokens [T, H].
        expert_ids: each token's k experts [T, k]. A slot whose id names no expert adds nothing.
        weights: the router's weight for each slot [T, k].
        gate_proj, up_proj: the experts' matrices [E, I, H].
        down_proj: their matrices [E, H, I].
        gate_lora_a, up_lora_a, down_lora_a: each adapter's first factor [E, rank, inputs], or None for no adapter.
        gate_lora_b, up_lora_b, down_lora_b: its second factor [E, outputs, rank], or None.
        lora_alpha: one value for all the adapters, or those of gate, up and down.
        marks: what happens at the points where a kernel must round. By default nothing does.

    Returns:
        y [T, H], in fp64.

    Example:
        >>> y = moe_lora(x, expert_ids, weights, gate, up, down, *[None] * 6, lora_alpha=1.0)  # with no adapters
    """
    stacks = (gate_proj, up_proj, down_proj, gate_lora_a, gate_lora_b, up_lora_a, up_lora_b, down_lora_a, down_lora_b)

    def add_expert(y: Array, chosen: Array, w: Weights) -> tuple[Array, None]:
        down = _expert(_rows(input_data, chosen), w, {}, lora_alpha, marks)["down"][:, 0]
        share = jnp.where(chosen, wide(weights)[..., None], 0).sum(1)
        return y + jnp.where(chosen.any(1), share * down, 0), None

    return _over_experts(add_expert, jnp.zeros(input_data.shape), expert_ids, dict(zip(_NAMES, stacks, strict=True)))[0]


def _expert_backward(
    x: Array, dy: Array, share: Array, w: Weights, given: Stages, lora_alpha: Alpha, marks: Marks
) -> tuple[Stages, Weights]:
    """Take one expert's stages backwards, each by `jax.vjp`. Return those [T, k, ...] and its weights' gradients."""

    def gate_and_up(x: Array, w: Weights) -> tuple[Array, Array]:
        return _project("gate", x, w, lora_alpha, marks), _project("up", x, w, lora_alpha, marks)

    def activation(gate: Array, up: Array) -> Array:  # A kernel keeps gate and up in its working dtype.
        return _activation(marks.stored(gate), marks.stored(up), marks)

    hidden, through_activation = jax.vjp(activation, given["gate"], given["up"])
    _, through_down = jax.vjp(lambda hidden, w: _project("down", hidden, w, lora_alpha, marks), hidden, w)
    found = {"dhidden": through_down(dy)[0]}
    dhidden = given.get("dhidden", found["dhidden"])
    found["dgate"], found["dup"] = through_activation(share * dhidden)
    found["dweights"] = marks.single(dhidden * hidden, hidden.shape[-1]).sum(-1, keepdims=True)
    found["dslots"], dw = jax.vjp(gate_and_up, x, w)[1](tuple(given.get(n, found[n]) for n in ("dgate", "dup")))
    return found, jax.tree.map(jnp.add, dw, through_down(share * dy)[1])


@jit64
def moe_lora_stages(
    input_data: Array,
    expert_ids: Array,
    weights: Array,
    *,
    lora_alpha: Alpha,
    dy: Array | None = None,
    given: Stages | None = None,
    marks: Marks = EXACT,
    **named: Array | None,
) -> Stages:
    """Compute each stage of the layer, under the names that `torch_impl.moe_lora_stages` gives them.

    Args:
        input_data, expert_ids, weights, lora_alpha, marks: as in `moe_lora`.
        dy: a cotangent of y. With it, the stages of the backward and every gradient are computed too.
        given: a kernel's own stages. Each is still computed and returned, but later stages read the given value.
        named: the nine weights of `moe_lora`, by name.

    Returns:
        `gate`, `up` and `hidden` [T, k, I], `down` [T, k, H] and `y` [T, H], and those of the backward.

    Example:
        >>> hidden = moe_lora_stages(x, expert_ids, weights, lora_alpha=16.0, **nine_weights)["hidden"]
    """
    stacks: Weights = {name: named[name] for name in _NAMES}
    known = {name: wide(x) for name, x in (given or {}).items()}
    E, I, H = stacks["gate_proj"].shape
    share = wide(weights)[..., None]
    widths = {"gate": I, "up": I, "hidden": I, "down": H}
    if dy is not None:
        widths |= {"dhidden": I, "dgate": I, "dup": I, "dweights": 1, "dslots": H}

    def fill(stages: Stages, chosen: Array, w: Weights) -> tuple[Stages, Weights]:
        own, dw = _expert(_rows(input_data, chosen), w, known, lora_alpha, marks), None
        if dy is not None:
            read = {name: x for name, x in (own | known).items() if name in widths and name != "dweights"}
            arguments = (wide(input_data)[:, None], wide(dy)[:, None], share, read)
            x, own_dy, own_share, read = jax.tree.map(lambda x: jnp.where(chosen, x, 0), arguments)
            backward, dw = _expert_backward(x, own_dy, own_share, w, read, lora_alpha, marks)
            own |= backward
        return {name: jnp.where(chosen, own[name], x) for name, x in stages.items()}, dw or {}

    empty = {name: jnp.zeros((*expert_ids.shape, width)) for name, width in widths.items()}
    stages, dw = _over_experts(fill, empty, expert_ids, stacks)

    def over_slots(terms: Array) -> Array:
        return jnp.where(((expert_ids >= 0) & (expert_ids < E))[..., None], marks.single(terms), 0).sum(1)

    stages["y"] = over_slots(share * known.get("down", stages["down"]))
    if dy is not None:
        stages["dweights"] = stages["dweights"][..., 0]
        stages["dinput_data"] = over_slots(known.get("dslots", stages["dslots"]))
    return stages | {f"d{name}": x for name, x in dw.items() if x is not None}
