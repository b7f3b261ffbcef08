"""A small transformer in torch, its port to flax NNX, and the check of that port.

kerntwin model port_to_flax:port --backward        # passes
kerntwin model port_to_flax:careless_port          # finds both of its faults
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flax import nnx
from jax import Array
from torch import Tensor, nn

WORDS, WIDTH, HEADS, LAYERS = 64, 32, 2, 2


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class FlaxAttention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.qkv, self.out = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        q, k, v = jnp.moveaxis(self.qkv(x).reshape(*x.shape[:2], 3, HEADS, -1), 2, 0)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(WIDTH // HEADS)
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))
        return self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))


class FlaxBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = FlaxAttention(rngs)
        self.up, self.down = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.approximates = False

    def __call__(self, x: Array) -> Array:
        x = x + self.attn(self.norm1(x))
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x)), approximate=self.approximates))


class FlaxTransformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed, self.head = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, WORDS, rngs=rngs)
        self.blocks = nnx.List([FlaxBlock(rngs) for _ in range(LAYERS)])

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def port() -> dict[str, Any]:
    """Return the arguments of `verify_model`."""
    torch.manual_seed(0)
    original, ported = Transformer(), FlaxTransformer(nnx.Rngs(0))
    for (*keys, last), variable in nnx.to_flat_state(nnx.state(ported)):
        module = original.get_submodule(".".join(map(str, keys)).replace("attn", "attention"))
        values = module.get_parameter("bias" if last == "bias" else "weight").detach().numpy()
        variable[...] = jnp.asarray(values.T if last == "kernel" else values)
    tokens = torch.randint(WORDS, (2, 24))
    return {"model": ported, "reference": original, "args": (tokens,), "names": {"attn": "attention"}}


def careless_port() -> dict[str, Any]:
    """One square matrix was not transposed, and one block has JAX's default GELU, which is the tanh form."""
    arguments = port()
    first, second = arguments["model"].blocks
    first.approximates = True
    second.attn.out.kernel[...] = second.attn.out.kernel[...].T
    return arguments
