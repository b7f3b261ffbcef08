"""SGLang's Triton kernels for the dense ops. It needs `pip install sglang`, and docs/measurements.md has the results.

No constant of the gate was chosen with these kernels in view, so their passes are an independent test of it.
"""

import torch
from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd
from sglang.kernels.ops.diffusion.activation.silu_mul_bitexact import fused_silu_mul_bitexact
from sglang.kernels.ops.diffusion.norm.norm_triton import norm_infer
from sglang.kernels.ops.layernorm.fused_rmsnorm import fused_rmsnorm
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from torch import Tensor

from .foreign import under_test


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return batch_invariant_ops._matmul_persistent_triton(a, b, a.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if gate.dtype is not torch.bfloat16:
        raise NotImplementedError("this kernel takes only bf16")
    return fused_silu_mul_bitexact(gate.contiguous(), up.contiguous())


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if x.shape[1] * x.element_size() > 2**16:
        raise NotImplementedError("this kernel takes rows of at most 64 KiB")
    return norm_infer(x, weight, bias, eps)


RMS_NORM = under_test("rms_norm", "SGLang", fused_rmsnorm).forward_only()
INVARIANT_RMS_NORM = under_test("rms_norm", "SGLang invariant", batch_invariant_ops.rms_norm).forward_only()
ADD_RMS_NORM = under_test(
    "fused_add_rms_norm", "SGLang", batch_invariant_ops.fused_add_rms_norm_batch_invariant
).forward_only()
LAYER_NORM = under_test("layer_norm", "SGLang", layer_norm).forward_only()
SWIGLU = under_test("swiglu", "SGLang", swiglu).forward_only()
MATMUL = under_test("matmul", "SGLang", matmul).forward_only()
PREFILL = under_test("packed_attention", "SGLang", context_attention_fwd).forward_only()
