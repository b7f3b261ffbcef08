"""An op that kerntwin has never heard of. From this folder: `kerntwin run rmsnorm:RMSNORM`."""

import jax
import jax.numpy as jnp
import torch

from compare import Case, Draw, Op


def kernel(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)


def reference(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight


def inputs(draw: Draw) -> dict[str, torch.Tensor]:
    return {"x": draw.normal(75, 300), "weight": draw.normal(300, mean=1)}


RMSNORM = Op(
    name="rmsnorm",
    kernel=kernel,
    reference=reference,
    cases=[Case("bf16", inputs, torch.bfloat16), Case("fp32", inputs, torch.float32)],
    axes={"x": ("token", "channel"), "weight": ("channel",), "y": ("token", "channel")},
    differentiable=("x", "weight"),
)
