"""Random draws as a pure function of the seed, the step and the parameter's position. No generator is touched.

Saved runs resume with these same draws, so changing them changes the state's format.
"""

import hashlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, on_device_of

PROBE_ROWS = 32
BALANCE_PROBABILITY = 0.01
BLOCK = 1024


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
def normal(seed: tl.tensor, step: tl.tensor, position: tl.tensor, stream: tl.tensor, index: tl.tensor):
    """Standard normals from Philox. Stream 0 is the damping noise, stream 1 + i the probe of axis i."""
    counter = index.to(tl.uint32)
    zero = counter * 0
    a, b, _c, _d = tl.philox(
        seed, counter, zero + tl.cast(step, tl.uint32), zero + position.to(tl.uint32), zero + tl.cast(stream, tl.uint32)
    )
    value, _other = tl.pair_uniform_to_normal(tl.uint_to_uniform_float(a), tl.uint_to_uniform_float(b))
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
    tl.store(out + i_param * N + index, normal(seed, step, tl.load(positions + i_param), stream, index), mask=index < N)


def _normals(key: Key, stream: int, shape: tuple[int, ...]) -> Tensor:
    out = key.positions.new_empty((len(key.positions), *shape), dtype=torch.float32)
    N = out[0].numel()
    with on_device_of(out):
        normal_kernel[(len(out) * ceil_div(N, BLOCK),)](out, *key, stream, N, BLOCK)
    return out


def noise(key: Key, shape: tuple[int, ...]) -> Tensor:
    """The damping noise [batch, *shape] that the step draws inside its first kernel."""
    return _normals(key, 0, shape)


def probe(key: Key, axis: int, size: int) -> Tensor:
    """The probe [batch, 32, size] that the step draws inside the norm bound of a dense factor."""
    return _normals(key, 1 + axis, (PROBE_ROWS, size))
