"""Released kernels that we did not write, as ops for `kerntwin alarms` and `kerntwin mutate`.

`python -m benchmarks.foreign` prints their names. docs/measurements.md has the results.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from compare import Op
from compare.declare import Kernel
from compare.harness.patches import autotuners_take
from compare.ops.ready import READY


def under_test(op: str, who: str, kernel: Kernel | None = None) -> Op:
    """The ready op of that name, with someone's kernel in the place of torch's."""
    made = READY[op] if kernel is None else READY[op].with_kernel(kernel)
    return dataclasses.replace(made, name=f"{op}, {who}", plain=None)


def attention_by(backend: SDPBackend) -> Op:
    def kernel(*tensors: Tensor, **options: object) -> Tensor:
        try:
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(*tensors, **options)
        except RuntimeError as error:
            if "No available kernel" in str(error):
                raise NotImplementedError("torch has no such kernel for these arguments") from error
            raise

    return under_test("attention", backend.name.lower(), kernel)


@functools.wraps(varlen_attn)
def varlen_in_16_bits(query: Tensor, *args: Any, **options: Any) -> object:
    if query.dtype is torch.float32:
        raise NotImplementedError("flash attention takes no fp32")
    return varlen_attn(query, *args, **options)


def liger(op: str, prefix: str = "liger_", **fixed: object) -> Op:
    def kernel(*args: object, **options: object) -> object:
        function = getattr(importlib.import_module("liger_kernel.transformers.functional"), prefix + op)
        return function(*args, **options, **fixed)

    return under_test(op, "Liger", kernel)


class FirstConfigs(torch.autograd.Function):
    """Runs both passes of a call with the first config of each autotuner. fla-core would tune for minutes."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., tuple[Tensor | None, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.leaves = [x.detach().requires_grad_() for x in tensors]
        with torch.enable_grad(), autotuners_take(0, []):
            ctx.outputs = [y for y in call(*ctx.leaves) if y is not None]
        return tuple(y.detach() for y in ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        try:
            with autotuners_take(0, []):
                return None, *torch.autograd.grad(ctx.outputs, ctx.leaves, cotangents)
        except RuntimeError as error:
            if "Please upgrade Triton" in str(error):
                raise NotImplementedError("fla-core has no backward on this Triton and this card") from error
            raise


def with_first_configs(function: Kernel, **arguments: object) -> tuple[Tensor, Tensor | None]:
    """Call one of fla-core's functions through `FirstConfigs`. Returns its output, and its final state or None."""
    floats = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}

    def call(*leaves: Tensor) -> tuple[Tensor | None, ...]:
        return function(**arguments | dict(zip(floats, leaves, strict=True)))

    output, *final_state = FirstConfigs.apply(call, *floats.values())
    return output, final_state[0] if final_state else None


def fla_chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: object
) -> tuple[Tensor, Tensor | None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return with_first_configs(chunk_gated_delta_rule, q=q, k=k, v=v, g=g, beta=beta, **options)


def bounds_of(seq_idx: Tensor) -> Tensor:
    """The `cu_seqlens` of all the rows of a batch, one after another."""
    is_first = F.pad(seq_idx.diff() != 0, (1, 0), value=True).flatten()
    return F.pad(is_first, (0, 1), value=True).nonzero()[:, 0]


def fla_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    activation: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """fla-core has the tokens before the channels, packs one row by its bounds, and keeps one more token in a state."""
    from fla.modules.causal_conv1d import causal_conv1d

    tokens, options = x.mT, {"output_final_state": return_final_states, "activation": activation}
    if initial_states is not None:
        options["initial_state"] = F.pad(initial_states, (1, 0))
    if seq_idx is not None:
        options["cu_seqlens"] = bounds_of(seq_idx)
        tokens = tokens.flatten(0, 1)[None]
    y, state = causal_conv1d(tokens, weight, bias, **options)
    return y.reshape(x.mT.shape).mT, None if state is None else state[..., 1:]


def fla_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from fla.modules.norm.layernorm import rms_norm

    return rms_norm(x, weight, None, residual, eps, prenorm=True)


FLASH = attention_by(SDPBackend.FLASH_ATTENTION)
EFFICIENT = attention_by(SDPBackend.EFFICIENT_ATTENTION)
CUDNN = attention_by(SDPBackend.CUDNN_ATTENTION)
FLA = under_test("gated_delta_rule", "fla-core", fla_chunked)
FLA = dataclasses.replace(FLA, cases=[dataclasses.replace(case, checks=()) for case in FLA.cases])
# Tensor cores truncate as they accumulate, which shows only in an fp32 result.
FP32_RESULT = dataclasses.replace(
    under_test(
        "matmul", "torch with an fp32 result", lambda a, b: torch.mm(a, b, out_dtype=torch.float32)
    ).forward_only(),
    cases=[case for case in READY["matmul"].cases if case.dtype.itemsize == 2],
    output_dtypes={"y": torch.float32},
)
TORCH_RMS_NORM, LIGER_RMS_NORM = under_test("rms_norm", "torch"), liger("rms_norm")
TORCH_LAYER_NORM, LIGER_LAYER_NORM = under_test("layer_norm", "torch"), liger("layer_norm")
TORCH_SWIGLU, LIGER_SWIGLU = under_test("swiglu", "torch"), liger("swiglu")
TORCH_CROSS_ENTROPY, LIGER_CROSS_ENTROPY = under_test("cross_entropy", "torch"), liger("cross_entropy")
TORCH_ROPE, LIGER_ROPE = under_test("rope", "torch"), liger("rope")
TORCH_MATMUL = under_test("matmul", "torch")
LIGER_LINEAR_CROSS_ENTROPY = liger("linear_cross_entropy", "liger_fused_")
LIGER_LINEAR_CROSS_ENTROPY_IN_FP32 = dataclasses.replace(
    liger("linear_cross_entropy", "liger_fused_", accum_dtype=torch.float32),
    name="linear_cross_entropy, Liger with sums in fp32",
)
if hasattr(F, "linear_cross_entropy"):  # torch 2.11 lacks it.
    TORCH_LINEAR_CROSS_ENTROPY = under_test("linear_cross_entropy", "torch", F.linear_cross_entropy)
LIGER_ADD_RMS_NORM = liger("fused_add_rms_norm")
FLA_ADD_RMS_NORM = under_test("fused_add_rms_norm", "fla-core", fla_add_rms_norm)
TORCH_PACKED_ATTENTION = under_test("packed_attention", "torch")
TORCH_VARLEN = under_test("packed_attention", "torch's varlen_attn", varlen_in_16_bits)
FLA_CONV = under_test("causal_conv1d", "fla-core", fla_conv)

if __name__ == "__main__":
    print(*(f"benchmarks.foreign:{name}" for name, x in list(globals().items()) if isinstance(x, Op)))
