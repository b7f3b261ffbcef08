import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import torch
from helpers import relative_error, to_numpy

import jax_ref
from compare import Draw
from compare.ops.moe_lora import WEIGHTS, MoeInputs

SIZES = MoeInputs(T=11, E=4, H=12, I=10, k=3, r=2, routing="hostile")


def test_it_agrees_with_densely_merged_weights():
    x = to_numpy(SIZES(Draw(0, "", torch.float32, "cpu")))
    W = {p: x[f"{p}_proj"] + x["lora_alpha"] / 2 * x[f"{p}_lora_b"] @ x[f"{p}_lora_a"] for p in ("gate", "up", "down")}
    expected = np.zeros_like(x["input_data"])
    for (t, slot), e in np.ndenumerate(x["expert_ids"]):
        if 0 <= e < 4:
            gate, up = W["gate"][e] @ x["input_data"][t], W["up"][e] @ x["input_data"][t]
            expected[t] += x["weights"][t, slot] * W["down"][e] @ (gate / (1 + np.exp(-gate)) * up)
    assert relative_error(jax_ref.moe_lora(**x), expected) < 1e-13
    assert relative_error(jax_ref.moe_lora_stages(**x)["y"], expected) < 1e-13


def gradients(x, dy):
    floats = {name: each for name, each in x.items() if name not in ("expert_ids", "lora_alpha")}
    with jax.enable_x64(True):
        return jax.vjp(lambda own: jax_ref.moe_lora(**x | own), floats)[1](dy)[0]


def test_each_gradient_is_the_limit_of_differences_and_the_stages_end_in_it():
    x = to_numpy(dataclasses.replace(SIZES, r=(2, 0, 3), lora_alpha=(4.0, 1.0, 9.0))(Draw(0, "", torch.float32, "cpu")))
    generator = np.random.default_rng(0)
    dy = generator.normal(size=x["input_data"].shape)
    stages, found = jax_ref.moe_lora_stages(**x, dy=dy), gradients(x, dy)
    assert [name for name in found if found[name] is None] == ["up_lora_a", "up_lora_b"]
    for name in (name for name in found if x[name] is not None):
        step = 1e-6 * generator.normal(size=x[name].shape)
        after, before = (np.asarray(jax_ref.moe_lora(**x | {name: x[name] + each})) for each in (step, -step))
        np.testing.assert_allclose(np.vdot(found[name], step), np.vdot(after - before, dy) / 2, 1e-6)
        assert relative_error(stages[f"d{name}"], found[name]) < 1e-13


def test_weights_in_bf16_have_gradients_and_what_is_not_read_reaches_none():
    x, spoiled = (
        to_numpy(dataclasses.replace(SIZES, unread_nan=nan)(Draw(0, "", torch.bfloat16, "cpu")))
        for nan in (False, True)
    )
    dy = x["input_data"]
    truth, found = (
        gradients(x, dy),
        gradients(spoiled | {n: jnp.asarray(spoiled[n], jnp.bfloat16) for n in WEIGHTS}, dy),
    )
    assert all(relative_error(np.asarray(found[name], float), truth[name]) < 2**-8 for name in truth)


def test_scalars_in_closed_form():
    """Each projection multiplies by 1 + 2 * 1 * 1 = 3. The expert is named twice, beside two ids that are skipped."""
    ids, weights = np.array([[0, -1, 0, 1]]), np.array([[0.5, np.nan, 0.25, np.inf]])
    y = jax_ref.moe_lora(np.ones((1, 1)), ids, weights, *[np.ones((1, 1, 1))] * 9, lora_alpha=2)
    np.testing.assert_allclose(y, [[0.75 * 3 * (3 / (1 + np.exp(-3))) * 3]], 1e-15)


def test_lora_counts_in_each_projection_of_the_cases():
    x = to_numpy(SIZES(Draw(0, "", torch.float32, "cpu")))
    for name in ("gate_lora_b", "up_lora_b", "down_lora_b"):
        assert relative_error(jax_ref.moe_lora(**x | {name: 0 * x[name]}), jax_ref.moe_lora(**x)) > 0.3


def test_it_never_holds_every_experts_weights_in_fp64():
    n = {"expert": 64, "hidden": 2048, "intermediate": 1408, "rank": 8}
    weights = [jax.ShapeDtypeStruct([n[axis] for axis in axes], jnp.bfloat16) for axes in WEIGHTS.values()]
    with jax.enable_x64(True):
        tokens = jnp.zeros((48, 2048)), jnp.zeros((48, 6), int), jnp.zeros((48, 6))
        compiled = jax.jit(lambda *args: jax_ref.moe_lora(*args, lora_alpha=16)).lower(*tokens, *weights).compile()
    # On a CPU, XLA makes one copy of the bf16 stacks. In fp64, any one of the three would be larger than that.
    one_projection_in_fp64 = 64 * 2048 * 1408 * 8
    assert compiled.memory_analysis().temp_size_in_bytes < one_projection_in_fp64


def test_its_backward_keeps_nothing_of_the_tokens_size_for_each_expert():
    n = {"expert": 128, "hidden": 64, "intermediate": 64, "rank": 2}
    with jax.enable_x64(True):
        x, ids, weights = jnp.zeros((4096, 64)), jnp.zeros((4096, 2), int), jnp.zeros((4096, 2))
        stacks = [jnp.zeros([n[axis] for axis in axes]) for axes in WEIGHTS.values()]
        loss = jax.grad(lambda x, rest: jax_ref.moe_lora(x, ids, *rest, lora_alpha=16).sum(), (0, 1))
        compiled = jax.jit(loss).lower(x, [weights, *stacks]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * x.nbytes
