"""Random draws as a pure function of the seed, the step and the parameter's position. No generator is touched.

Saved runs resume with these same draws, so changing them changes the state's format.
"""

import hashlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .. import interpreter
from ..launch import ceil_div, on_device_of
from .table import POSITION, SEED, STEP, integer_setting

PROBE_ROWS = 32
BALANCE_PROBABILITY = 0.01
_BLOCK = 1024
_ON_NVIDIA = tl.constexpr(not interpreter.is_active() and not torch.version.hip)


class Key(NamedTuple):
    """What the draws of a batch of parameters depend on."""

    seed: int
    step: int
    positions: Tensor  # int32 [batch], on the parameters' device


def _uniform(*words: object) -> float:
    digest = hashlib.blake2b(" ".join(map(str, words)).encode(), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48


def update_coin(seed: int, step: int, probability: float) -> bool:
    return _uniform("update", seed, step) < probability


def balance_coin(seed: int, step: int, position: int) -> bool:
    return _uniform("balance", seed, step, position) < BALANCE_PROBABILITY


@triton.jit
def own_key(settings: tl.tensor):
    return integer_setting(settings, SEED), integer_setting(settings, STEP), integer_setting(settings, POSITION)


@triton.jit
def wide_product(x: tl.tensor, MULTIPLIER: tl.constexpr):
    product = x.to(tl.uint64) * MULTIPLIER
    return (product >> 32).to(tl.uint32), product.to(tl.uint32)


@triton.jit
def philox(key: tl.tuple, stream: tl.tensor, index: tl.tensor):
    """Return the first two words of `tl.philox`, which takes two multiplications for each one here."""
    seed, step, position = key
    c0, c1, c2, c3 = index.to(tl.uint32), tl.cast(step, tl.uint32), position.to(tl.uint32), tl.cast(stream, tl.uint32)
    k0, k1 = seed.to(tl.uint64), seed.to(tl.uint64) >> 32
    for i in tl.static_range(10):
        high0, low0 = wide_product(c0, 0xD2511F53)
        high2, low2 = wide_product(c2, 0xCD9E8D57)
        c0, c2 = high2 ^ c1 ^ (k0 + i * 0x9E3779B9).to(tl.uint32), high0 ^ c3 ^ (k1 + i * 0xBB67AE85).to(tl.uint32)
        c1, c3 = low2, low0
    return c0, c1


@triton.jit
def normal(key: tl.tuple, stream: tl.tensor, index: tl.tensor, FOR_BF16: tl.constexpr):
    """Return standard normals from Philox. Stream 0 is the damping noise, stream 1 + i the probe of axis i.

    Values that will be rounded to bf16 take the hardware's logarithm and cosine, which are far finer than that.
    """
    a, b = philox(key, stream, index)
    u, turns = tl.uint_to_uniform_float(a), tl.uint_to_uniform_float(b)
    if FOR_BF16 and _ON_NVIDIA:
        radius = tl.sqrt(tl.abs(2.0 * libdevice.fast_logf(tl.maximum(u, 1e-7))))  # Near 1, its sign can be wrong.
        value = radius * libdevice.fast_cosf(6.283185307179586 * turns)
    else:
        value, _other = tl.pair_uniform_to_normal(u, turns)
    return value


@triton.jit(do_not_specialize=["seed", "step", "stream"])
def normal_kernel(
    out: tl.tensor,
    seed: tl.tensor,
    step: tl.tensor,
    positions: tl.tensor,
    stream: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    i_param, index = pid // tl.cdiv(N, BLOCK), pid % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    values = normal((seed, step, tl.load(positions + i_param)), stream, index, False)
    tl.store(out + i_param * N + index, values, mask=index < N)


def _normals(key: Key, stream: int, shape: tuple[int, ...]) -> Tensor:
    out = key.positions.new_empty((len(key.positions), *shape), dtype=torch.float32)
    N = out[0].numel()
    with on_device_of(out):
        normal_kernel[(len(out) * ceil_div(N, _BLOCK),)](out, *key, stream, N, _BLOCK, enable_fp_fusion=True)
    return out


def noise(key: Key, shape: tuple[int, ...]) -> Tensor:
    """The damping noise [batch, *shape] that the step draws inside its first kernel."""
    return _normals(key, 0, shape)


def probe(key: Key, axis: int, size: int) -> Tensor:
    """The probe [batch, 32, size] that the step draws inside the norm bound of a dense factor."""
    return _normals(key, 1 + axis, (PROBE_ROWS, size))
