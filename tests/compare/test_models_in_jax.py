"""`verify_model` with a JAX model on either side."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import ROOT
from tiny_models import WIDTH, WORDS, blamed, pair

import compare
from compare.report.terminal import as_text


def linear(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def norm(weights, x, eps):
    return weights["scale"] * x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


def attention(weights, x):
    q, k, v = (linear(weights[name], x) for name in "qkv")
    return jax.nn.softmax(jnp.where(jnp.tri(x.shape[-2], dtype=bool), q @ k.mT / 4, -jnp.inf)) @ v


def block(weights, x, eps):
    return x + linear(weights["out"], jax.nn.silu(attention(weights["attention"], norm(weights["norm"], x, eps))))


@functools.partial(jax.jit, static_argnames="eps")
def apply(weights, tokens, eps=(1e-6, 1e-6)):
    x = weights["embed"]["embedding"][tokens]
    for own, its_eps in zip(weights["blocks"], eps, strict=True):
        x = block(own, x, its_eps)
    return x @ weights["embed"]["embedding"].T


def as_tree(model):
    def array(x):
        return jnp.asarray(x.detach().cpu().numpy())

    def of_linear(module):
        return {"kernel": array(module.weight.T), "bias": array(module.bias)}

    blocks = [
        {
            "norm": {"scale": array(each.norm.weight)},
            "attention": {name: of_linear(each.attention.get_submodule(name)) for name in "qkv"},
            "out": of_linear(each.out),
        }
        for each in model.blocks
    ]
    return {"embed": {"embedding": array(model.embed.weight)}, "blocks": blocks}


@pytest.mark.parametrize("role", ["model", "reference"])
def test_functions_with_a_tree_of_parameters_on_either_side(device, role):
    original, _, args = pair(device)
    weights = as_tree(original)

    def judged(ported, **options):
        return compare.verify_model(*((ported, original) if role == "model" else (original, ported)), args, **options)

    report = judged((apply, weights), backward=True)
    assert report.ok, as_text(report)
    assert {"blocks.1.norm", "blocks.0.attention.q"} <= {row.case for row in report.rows if row.check == "gradients"}
    weights["blocks"][1]["out"]["kernel"] = weights["blocks"][1]["out"]["kernel"].T
    report = judged(functools.partial(apply, weights, eps=(1e-3, 1e-6)))
    assert blamed(report) == ["blocks.1.out", "blocks.0.norm"] and "transposed" in report.failures[0].reason


@pytest.mark.slow
def test_a_wrong_custom_derivative_is_laid_to_its_module(device, monkeypatch):
    @jax.custom_vjp
    def silu(x):
        return x * jax.nn.sigmoid(x)

    silu.defvjp(lambda x: (silu(x), x), lambda x, dy: (dy * jax.nn.sigmoid(x),))
    original, _, args = pair(device)
    monkeypatch.setattr(jax.nn, "silu", silu)
    report = compare.verify_model((apply, as_tree(original)), original, args, backward=True)
    assert blamed(report) == ["blocks.1", "blocks.0"] and {row.check for row in report.failures} == {"gradients"}


@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_equinox_modules_under_vmap_pair_with_batched_ones(device, dtype):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        norm: eqx.nn.RMSNorm
        head: eqx.nn.Linear

        @eqx.filter_jit
        def __call__(self, tokens):
            return jax.vmap(self.head)(jax.vmap(self.norm)(jax.vmap(self.embed)(tokens)))

    def ported(eps):
        key = jax.random.key(0)
        parts = (
            eqx.nn.Embedding(WORDS, WIDTH, key=key),
            eqx.nn.RMSNorm(WIDTH, eps, use_bias=False),
            eqx.nn.Linear(WIDTH, 8, key=key),
        )
        model = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, Model(*parts))
        return (lambda model, tokens: jax.vmap(model)(tokens)), model

    original = torch.nn.Sequential()
    original.embed, original.norm = torch.nn.Embedding(WORDS, WIDTH), torch.nn.RMSNorm(WIDTH, 1e-5)
    original.head = torch.nn.Linear(WIDTH, 8)
    for name, x in original.to(device).named_parameters():
        x.data.copy_(
            torch.from_numpy(np.array(functools.reduce(getattr, name.split("."), ported(1e-5)[1]), np.float32))
        )
    tokens = jnp.arange(24).reshape(2, 12)
    report = compare.verify_model(ported(1e-5), original, tokens)
    assert report.ok and list(report.run["modules"]) == ["(model)", "embed", "norm", "head"], as_text(report)
    assert blamed(compare.verify_model(ported(1e-3), original, tokens)) == ["norm"]


def test_the_example_finds_both_faults_of_a_port_to_flax():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    example = runpy.run_path(ROOT / "examples/port_to_flax.py")
    assert blamed(compare.verify_model(**example["careless_port"]())) == ["blocks.1.attn.out", "blocks.0"]


@pytest.mark.slow
@pytest.mark.parametrize("roles", ["flax against torch", "torch against flax", "flax alone"])
def test_the_examples_port_passes_with_its_backward(roles):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    given = runpy.run_path(ROOT / "examples/port_to_flax.py")["port"]()
    if roles == "torch against flax":
        given |= {"model": given["reference"], "reference": given["model"], "names": {"attention": "attn"}}
    if roles == "flax alone":
        given |= {"reference": None, "names": None}
    report = compare.verify_model(**given, backward=True)
    assert report.ok and len(report.run["modules"]) == 19, as_text(report)
