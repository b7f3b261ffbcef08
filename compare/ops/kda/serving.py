"""`kda_decode` and `kda_prefill`: the two KDA functions as a server calls them, in place on a pool of states."""

import dataclasses
import functools
from typing import Any

import torch

import torch_impl
from torch_impl.kda.scan_paths import ONE_SCAN

from ...declare import Case, Op
from ..naming import BF16, FP16, FP32, named
from . import paths, plain, pools
from .inputs import KdaInputs as X
from .pool_space import V_FIRST, on_a_pool
from .pools import PoolInputs as Pool
from .replay import replay
from .space import CHUNK, RECURRENT

_KEYS, _VALUES = ("batch", "token", "head", "key"), ("batch", "token", "head", "value")
_AXES = {
    **dict.fromkeys(("q", "k", "g"), _KEYS),
    **dict.fromkeys(("v", "o", "out"), _VALUES),
    **dict.fromkeys(("initial_state", "pool"), ("slot", "head", "key", "value")),
    "beta": _KEYS[:3],
    "has_initial_state": ("sequence",),
    "A_log": ("head",),
    "dt_bias": ("head*key",),
    "other_slots": ("slot",),
}
_ALL = ("determinism", "layout", "stale")


def _case(name: str, dtype: torch.dtype, x: Pool, *checks: str, quick: bool = True, **options: Any) -> Case:
    axes = dict(V_FIRST) if x.tokens.v_first else {}
    axes |= {"beta": _VALUES} if x.beta_per_channel else {}
    dtypes = {"pool": x.pool_dtype} | options.pop("output_dtypes", {})
    return Case(named(name, dtype), x, dtype, quick, checks, axes=axes, output_dtypes=dtypes, **options)


def _op(name: str, summary: str, kernel: Any, chunked: bool, **fields: Any) -> Op:
    return Op(
        name=name,
        summary=summary,
        kernel=pools.observed(kernel),
        reference=pools.reference,
        axes=_AXES,
        outputs=("o", "pool", "other_slots"),
        output_dtypes={"other_slots": FP32},
        static=("cu_seqlens",),
        mutates=("initial_state", "out"),
        tile={"key": 128, "value": 128},
        replay=replay(chunked, pooled=True),
        own_kernel=True,
        fully_marked=True,
        plain=pools.observed(functools.partial(plain.in_pool, plain.kda_chunk if chunked else plain.kda_recurrent)),
        **fields,
    )


# Slots are no constants to the reference, so cases that differ only in them share its compiled code.
_STEP, _DRAFTS = X("model", 1, 1, 20, 40, B=4, group=2), X("bounded", 12, 2, 16, 24, lengths=(3, 1, 0, 3, 2, 2))
_TABLE = ((4, 0, 9), (7, 12, 2), (1, 3, 5), (-1, -1, -1), (11, 6, -1), (8, 10, 13))
_PAST = ((4, 14, 9), (7, 12, 2), (1, 3, 5), (0, 15, 6), (11, 6, -1), (8, 10, 13))
_REAL = tuple(-1 if n % 9 == 4 else n * 37 % 80 for n in range(64))
_REAL_TABLE = tuple(tuple((4 * n + t) * 37 % 80 for t in range(4)) for n in range(16))
# A server pads a batch with empty sequences, whose stale indices name live slots or idle ones. None may be written.
_PADDED, _STALE = X("model", 9, 1, 16, 24, lengths=(0, 3, 2, 0, 0, 4, 0)), (2, 2, 0, 0, 4, 1, 1)
_FRESH = dataclasses.replace(_PADDED, fresh=(1, 3, 4, 6))
_PADDED_CASES = (
    _case("empty-sequences", BF16, Pool(_PADDED, 5, _STALE, pool_dtype=BF16)),
    _case("fresh-states", BF16, Pool(_FRESH, 5, _STALE), optional=True),
)
# With these, a kernel that stores what an empty sequence read races with the update of the last live slot.
_RACE = Pool(X("model", 4, 8, 128, 128, lengths=(1,) * 4 + (0,) * 28), 4, (0, 1, 2, *[3] * 29))

KDA_DECODE = _op(
    "kda_decode",
    "Kimi Delta Attention, token by token, in place on a pool of states",
    torch_impl.fused_recurrent_kda,
    chunked=False,
    cases=(
        _case("in-place", FP32, Pool(X("unnormed", 3, 1, 16, 16, B=2), 2)),
        _case("one-token", BF16, Pool(_STEP, 6, (5, -1, 0, 2), out=True), *_ALL),
        _case("slot-past-the-pool", BF16, Pool(_STEP, 6, (6, 3, 2**20, -7), out=True)),
        _case("speculative", BF16, Pool(_DRAFTS, 14, _TABLE, (2, 3, 1, 1, 1, 3)), *_ALL),
        *_PADDED_CASES,
        _case(
            "speculative-fresh-states",
            BF16,
            Pool(dataclasses.replace(_DRAFTS, fresh=(0, 2, 5)), 14, _TABLE, (2, 3, 1, 1, 1, 3)),
            optional=True,
        ),
        _case("stale-slots", BF16, _RACE, "determinism", quick=False, gpu_gib=2),
        _case("speculative-out-of-range", BF16, Pool(_DRAFTS, 14, _PAST, (3, 0, 2, 2, 4, 1))),
        _case(
            "narrow-pool",
            FP16,
            Pool(X("model", 6, 2, 16, 24, lengths=(2, 0, 3), v_first=True), 4, (3, 0, 1), None, BF16),
        ),
        _case(
            "beta-per-channel-V260",
            BF16,
            Pool(X("model", 3, 1, 16, 260, B=2), 2, v_dtype=FP32, beta_per_channel=True),
            output_dtypes={"o": FP32},
            optional=True,
        ),
        _case("B64", BF16, Pool(X("model", 1, 32, 128, 128, B=64), 80, _REAL), "determinism", quick=False, gpu_gib=8),
        _case(
            "speculative-B16",
            BF16,
            Pool(X("bounded", 4, 12, 128, 128, B=16, v_first=True), 80, _REAL_TABLE, (1, 2, 3, 4) * 4, BF16),
            "determinism",
            quick=False,
            gpu_gib=4,
        ),
        on_a_pool(RECURRENT, "per-sequence", "per-token"),
    ),
)

_PACK = X("model", 84, 1, 16, 40, group=2, lengths=(70, 0, 5, 6))
_TUNED = X("bounded", 180, 2, 128, 128, lengths=(140, 0, 5, 17, 3), v_first=True)
_LONG = X("bounded", 6200, 1, 128, 128, lengths=(4100, 50, 2049), v_first=True)

KDA_PREFILL = _op(
    "kda_prefill",
    "Kimi Delta Attention, chunkwise, in place on a pool of states",
    torch_impl.chunk_kda,
    chunked=True,
    kernel_form=pools.chunkwise,
    configs=paths.configs(ONE_SCAN),
    path=paths.path,
    cases=(
        _case("in-place", FP32, Pool(X("unnormed", 35, 1, 16, 16, B=2), 2)),
        _case("packed", BF16, Pool(_PACK, 6, (4, 1, -1, 0), out=True), "layout"),
        _case("slot-past-the-pool", BF16, Pool(_PACK, 6, (2, 6, 2**20, 5), pool_dtype=BF16, out=True)),
        *_PADDED_CASES,
        _case("stale-slots", BF16, _RACE, "determinism", quick=False, gpu_gib=2),
        _case(
            "tuned-fresh-states",
            BF16,
            Pool(dataclasses.replace(_TUNED, fresh=(1, 2)), 6, (4, 4, 2, 0, 1), out=True),
            "configs",
            quick=False,
            optional=True,
        ),
        _case("V260", BF16, Pool(X("model", 20, 1, 16, 260, B=2), 2, v_dtype=FP32), optional=True),
        _case("tuned-packed", BF16, Pool(_TUNED, 6, (4, 1, -1, 0, 6), out=True), "configs", quick=False),
        _case("tuned-K96-V72", BF16, Pool(dataclasses.replace(_TUNED, K=96, V=72), 6, (4, 1, -1, 0, 6)), quick=False),
        _case("tuned-narrow-pool", BF16, Pool(_TUNED, 6, (2, 5, 0, 3, 1), pool_dtype=BF16, out=True), quick=False),
        _case("long-packed", BF16, Pool(_LONG, 4, (2, -1, 0), out=True), quick=False, gpu_gib=2),
        on_a_pool(CHUNK, "per-sequence"),
    ),
)
