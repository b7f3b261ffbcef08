"""Adapters from the quantising ops to released kernels that we did not write. Each is a `--kernel`.

They need SGLang 1.0.1, torchao 0.18 or transformers. docs/quantized-ops.md has the commands and the results.
"""

import importlib
from types import ModuleType

import torch
from torch import Tensor


def _sglang(name: str) -> ModuleType:
    return importlib.import_module(f"sglang.kernels.ops.{name}")


def sglang_fp8(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    return _sglang("quantization.fp8_kernel")._per_token_group_quant_8bit_raw(x, group_size)


def sglang_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    return _sglang("quantization.mxfp4_quant_rows").mxfp4_quant_rows(x)


def sglang_router(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return _sglang("moe.moe_fused_gate").moe_fused_gate(logits, None, k, "softmax", renormalize=renormalize)


def sglang_block_gemm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block_size: list[int], out_dtype: torch.dtype
) -> Tensor:
    return _sglang("gemm.fp8_kernel").w8a8_block_fp8_matmul_triton(a, b, scale_a, scale_b, block_size, out_dtype)


def sglang_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    return _sglang("gemm.fp8_kernel").triton_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)


def sglang_gptq(a: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor | None, group_size: int) -> Tensor:
    """It takes everything by columns, and has a kernel that repacks the weights so."""
    module, zeros = _sglang("quantization.gptq_triton"), None if qzeros is None else qzeros.T.contiguous()
    repacked = module.repack_gptq_w4_to_skinny(qweight.contiguous(), a.shape[1])
    size = -1 if len(scales) == 1 else group_size
    return module.gptq_w4a16_skinny_gemm(a, repacked, scales.T.contiguous(), size, zeros)


def sglang_awq(a: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    return a @ _sglang("quantization.awq_triton").awq_dequantize_triton(qweight, scales, qzeros)


def _torchao_mxfp4(x: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    if x.dtype is torch.float16:
        raise NotImplementedError("torchao takes no fp16")
    return to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode(rule))[::-1]


def torchao_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    return _torchao_mxfp4(x, "floor")


def torchao_mxfp4_even(x: Tensor) -> tuple[Tensor, Tensor]:
    return _torchao_mxfp4(x, "even")


def torchao_mxfp4_rceil(x: Tensor) -> tuple[Tensor, Tensor]:
    return _torchao_mxfp4(x, "rceil")


def torchao_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    if x.dtype is torch.float16:
        raise NotImplementedError("torchao takes no fp16")
    return nvfp4_quantize(x, 16, 1 / global_scale)[::-1]


def transformers_sample(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Its cuts take one k and one p, so each row gets its own."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    rows = zip(logits.float().split(1), top_k.tolist(), top_p.tolist(), strict=True)
    kept = torch.cat([TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row)) for row, k, p in rows])
    return torch.multinomial(kept.softmax(-1), 1)[:, 0]
