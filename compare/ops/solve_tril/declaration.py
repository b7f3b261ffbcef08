"""`solve_tril`."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import jax_ref
import torch_impl
from torch_impl.kda.sequences import check_bounds
from torch_impl.kda.solve import validate

from ...declare import EXTRA_CHECKS, Case, Draw, Inputs, Op, Replay, Space
from ...dumps.entries import Entries
from ..naming import BF16, FP16, FP32, named
from ..regimes import bounds, with_special_rows
from . import plain


def _blocks(A: Tensor, cu_seqlens: Tensor | None) -> list[tuple[slice, int]]:
    """The token range of each run of blocks that start together, with the length of its blocks."""
    T, C = A.shape[1], A.shape[3]
    runs = []
    for start, end in itertools.pairwise([0, T] if cu_seqlens is None else cu_seqlens.tolist()):
        whole = start + (end - start) // C * C
        runs += [(slice(start, whole), C), (slice(whole, end), end - whole)]
    return [(tokens, n) for tokens, n in runs if tokens.stop > tokens.start]


def _square(x: Tensor, tokens: slice, n: int) -> Tensor:
    """A view [B, blocks, H, n, n]."""
    return x[:, tokens, :, :n].unflatten(1, (-1, n)).transpose(2, 3)


def residual(inputs: Inputs, outputs: Mapping[str, Tensor]) -> float:
    """The largest entry of (I + A) X - I."""
    largest = [inputs["A"].new_zeros((), dtype=torch.float64)]
    for tokens, n in _blocks(inputs["A"], inputs.get("cu_seqlens")):
        A, X = (_square(x, tokens, n).double() for x in (inputs["A"], outputs["inverse"]))
        largest.append((X + A.tril(-1) @ X - torch.eye(n, device=A.device)).abs().max())
    return float(torch.stack(largest).max())


def _arguments(op: Op, entries: Entries) -> tuple[Op, Inputs]:
    inputs = {name: entries.tensor(name) for name in ("A", "cu_seqlens") if name == "A" or name in entries}
    validate(inputs["A"], inputs.get("cu_seqlens"), FP32)
    if "cu_seqlens" in inputs:
        check_bounds(inputs["cu_seqlens"], inputs["A"].shape[1])
    return op, inputs


def _reads(inputs: Inputs) -> dict[str, Tensor]:
    read = torch.zeros_like(inputs["A"], dtype=torch.bool)
    for tokens, n in _blocks(inputs["A"], inputs.get("cu_seqlens")):
        _square(read, tokens, n).copy_(read.new_ones(n, n).tril(-1))
    return {"A": read}


def _inputs(
    draw: Draw,
    keys: str,
    shape: tuple[int, int, int, int],
    lengths: Sequence[int] | None,
    output_dtype: torch.dtype | None,
) -> Inputs:
    """A is beta_i k_i . k_j for unit keys that are independent, or nearly identical with beta near 1."""
    B, T, H, _ = shape
    k = draw.normal(B, T, H, 16, dtype=FP32)
    if keys == "repeated":
        k = draw.normal(B, 1, H, 16, dtype=FP32) + 0.02 * k
    k /= k.norm(dim=-1, keepdim=True)
    beta = draw.uniform(B, T, H, 1, low=0.95 if keys == "repeated" else 0, dtype=FP32)
    inputs: Inputs = {"A": k.new_zeros(shape, dtype=draw.dtype)}
    if lengths:
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    for tokens, n in _blocks(inputs["A"], inputs.get("cu_seqlens")):
        rows, columns = (x[:, tokens].unflatten(1, (-1, n)).transpose(2, 3) for x in (beta * k, k))
        _square(inputs["A"], tokens, n).copy_((rows @ columns.mT).tril_(-1))
    return inputs | ({"output_dtype": output_dtype} if output_dtype else {})


def _case(
    keys: str, dtype: torch.dtype, shape: tuple[int, int, int, int], lengths: Sequence[int] | None = None,
    *, output_dtype: torch.dtype | None = None, **options: Any,
) -> Case:  # fmt: skip
    name = f"{keys}-C{shape[3]}-{'packed' if lengths else f'B{shape[0]}-T{shape[1]}'}"
    options = {"checks": (), "output_dtypes": {"inverse": output_dtype or FP32}} | options
    draw = functools.partial(_inputs, keys=keys, shape=shape, lengths=lengths, output_dtype=output_dtype)
    return Case(named(name, dtype, options.get("tf32", False)), draw, dtype, **options)


def _generated(
    draw: Draw, B: int, T: int, H: int, C: int, cu_seqlens: bool, narrow_output: bool, regime: str
) -> Inputs:
    lengths = bounds(T, 3).diff().tolist() if cu_seqlens else None
    keys = "repeated" if regime == "repeated-keys" else "independent"
    inputs = _inputs(draw, keys, (B, T, H, C), lengths, draw.dtype if narrow_output else None)
    with_special_rows(inputs["A"], regime, 1)
    return inputs


_SPACE = Space(
    _generated,
    sizes={"T": (75, 1, 17, 2, 15, 16, 31, 32, 33, 63, 64, 65, 128, 129, 200), "B": (1, 2, 3), "H": (2, 1, 3)},
    options={"C": (64, 16, 32), "cu_seqlens": (False, True), "narrow_output": (False, True)},
    regimes={"regime": ("usual", "repeated-keys", "zero-rows", "tiny-rows")},
    allows=lambda c: c["C"] in (16, 32, 64) and (c["B"] == 1 or not c["cu_seqlens"]),
    fields=lambda c: {"output_dtypes": {"inverse": c["dtype"] if c["narrow_output"] else FP32}},
)

SOLVE_TRIL = Op(
    name="solve_tril",
    summary="(I + A)^-1 for strictly lower blocks: the solve of KDA's chunkwise form",
    kernel=torch_impl.solve_tril,
    reference=jax_ref.solve_tril,
    axes=dict.fromkeys(("A", "inverse"), ("batch", "token", "head", "column")),
    outputs=("inverse",),
    static=("cu_seqlens",),
    measures={"residual": residual},
    output_dtypes={"inverse": FP32},
    replay=Replay(arguments=_arguments, reads=_reads, shrinks=("batch", "head"), mend=lambda x, cut, *_: (cut, True)),
    own_kernel=True,
    fully_marked=True,
    plain=plain.solve_tril,
    cases=(
        _case("repeated", FP32, (1, 64, 2, 64), checks=("tangent",)),
        _case("independent", BF16, (2, 75, 2, 32), checks=EXTRA_CHECKS),
        _case("repeated", FP16, (1, 70, 2, 16), (32, 0, 33), output_dtype=FP16),
        _case("repeated", BF16, (1, 330, 4, 64), (128, 0, 128, 63, 1), output_dtype=BF16, quick=False),
        _case("independent", FP32, (2, 200, 4, 64), quick=False, checks=EXTRA_CHECKS),
        _case("independent", FP32, (2, 200, 4, 64), quick=False, tf32=True),
        _case("repeated", FP32, (2, 100, 4, 32), quick=False),
        _case("independent", FP32, (2048, 3, 33, 16), quick=False, gpu_gib=2),
        _case("independent", FP32, (1, 8192, 32, 64), quick=False, gpu_gib=4),
        _case(
            "independent",
            BF16,
            (8193, 128, 32, 64),
            output_dtype=BF16,
            quick=False,
            gpu_gib=24,
            window={"batch": slice(-1, None)},
        ),
        *_SPACE.cases(),
    ),
    space=_SPACE,
)
