"""The paths that `moe_lora` takes as T changes."""

import dataclasses

import pytest
import torch
from moe_gradients import LORA, gradients

from compare.ops.moe_lora import MoeInputs
from torch_impl import nvrtc
from torch_impl.moe_lora.operands import Operands
from torch_impl.moe_lora.paths import fastest
from torch_impl.moe_lora.project import project_kernel

SIZES = MoeInputs(T=128, E=4, H=96, I=80, k=2, r=8)  # 64 rows for each expert


@pytest.mark.parametrize(("dtype", "many"), [(torch.bfloat16, "cuda"), (torch.float16, "tall tiles")])
def test_short_tiles_serve_while_one_holds_an_experts_rows(launched, draw, dtype, many):
    calls = [dataclasses.replace(SIZES, T=T)(draw(dtype)) for T in (33, 128, 129)]
    found = [fastest(Operands(*(x[name] for name in Operands._fields))) for x in calls]
    assert found == ["short tiles", "short tiles", many]


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "later"), [((70, 81, 99), (300, 513)), ((300, 513, 640), (70, 128))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_product_compiles_after_three_lengths(draw, dtype, first, later):
    """Each order has an H of its own, and so kernels of its own."""

    def compiled_after(lengths):
        for T in lengths:
            gradients(dataclasses.replace(SIZES, T=T, H=96 + 16 * (first[0] > 128))(draw(dtype)), names=LORA)
        return nvrtc.load.cache_info().currsize, len(project_kernel.device_caches[0][0])

    before, ahead = compiled_after(first[:2]), compiled_after(first[2:])
    assert before != ahead == compiled_after(later)
