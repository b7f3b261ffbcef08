"""Tensor maps, from which Hopper's bulk copies learn where a bf16 tensor lies."""

import ctypes
import functools
from typing import NamedTuple

from ..buffers import Array, Size

SIDE = 64  # of the square that one copy moves. Its rows are 128 bytes long, and are swizzled.
BYTES = 128


class TensorMap(NamedTuple):
    """A stack of matrices with dense rows, as a field of a kernel's `Arguments`. A copy reads zeros outside `shape`."""

    data: Array | None  # None for a map that the kernel does not use
    shape: tuple[Size, Size, Size]
    strides: tuple[Size, Size]  # of the first two axes, in elements. They are multiples of 8.
    box_rows: int = SIDE  # that one copy moves

    @classmethod
    def of(cls, x: Array | None, box_rows: int = SIDE) -> "TensorMap":
        if x is None:
            return cls(None, (0, 0, 0), (0, 0))
        return cls(x, x.shape, x.stride()[:2], box_rows)


@functools.lru_cache(maxsize=8192)
def encoded(address: int | None, shape: tuple[int, int, int], strides: tuple[int, int], box_rows: int) -> bytes:
    """Return a `TensorMap` as the driver lays it out. That depends on nothing but these numbers, so it is cached."""
    if address is None:
        return bytes(BYTES)
    from cuda.bindings import driver  # type: ignore[import-untyped, import-not-found, unused-ignore]

    status, found = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        3,
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(2 * stride) for stride in reversed(strides)],
        [driver.cuuint32_t(size) for size in (SIDE, box_rows, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"CUDA refused a tensor map of shape {shape} with strides {strides}: {status.name}")
    return ctypes.string_at(found.getPtr(), BYTES)
