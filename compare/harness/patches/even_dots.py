"""A `tl.dot` that sums every element in the same order, as a GPU's does.

The interpreter's is numpy's, whose BLAS has other code for some rows and columns of a tile. That is within any budget,
but a row's bits then depend on its place.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

from torch_impl.interpreter.patches import Patches

from .proof import Patch, proven


class _NumpyWithEvenMatmul:
    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def matmul(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if not np.issubdtype(dtype, np.floating):
            return np.matmul(a, b, dtype=dtype)
        a, b = (x.astype(np.promote_types(dtype, np.float32)) for x in (a, b))
        total = a[..., :1] * b[..., :1, :]
        for k in range(1, a.shape[-1]):
            total += a[..., k : k + 1] * b[..., k : k + 1, :]
        return total.astype(dtype)


def _probe(x: tl.tensor, out: tl.tensor) -> None:
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + tile, tl.dot(tl.load(x + tile), tl.load(x + 256 + tile), input_precision="ieee"))


def _holds(patch: Patch) -> bool:
    x = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    out, in_order = torch.zeros_like(x[0]), torch.zeros_like(x[0])
    with patch():
        stock.InterpretedFunction(_probe)[(1,)](x, out)
    for k in range(16):
        in_order += x[0, :, k, None] * x[1, k]
    return torch.equal(out, in_order)


@proven("sum every element of a dot in the same order", _holds)
def even_dots() -> Iterator[None]:
    """Make the bits of a dot's row or column the same in every place of its tile."""
    with Patches() as patches:
        patches.replace(stock, "np", _NumpyWithEvenMatmul())
        yield
