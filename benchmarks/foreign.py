"""Released kernels that we did not write, as ops for `kerntwin alarms` and `kerntwin mutate`.

`python -m benchmarks.foreign` prints their names. docs/measurements.md has the results.
"""

import dataclasses
import importlib

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from compare.harness.patches import autotuners_take
from compare.ops.ready import READY


def under_test(op, who, kernel=None):
    made = READY[op] if kernel is None else READY[op].with_kernel(kernel)
    return dataclasses.replace(made, name=f"{op}, {who}", plain=None)


def attention_by(backend):
    def kernel(*tensors, **options):
        try:
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(*tensors, **options)
        except RuntimeError as error:
            if "No available kernel" in str(error):
                raise NotImplementedError("torch has no such kernel for these arguments") from error
            raise

    return under_test("attention", backend.name.lower(), kernel)


def liger(op):
    def kernel(*args, **options):
        return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{op}")(*args, **options)

    return under_test(op, "Liger", kernel)


class FirstConfigs(torch.autograd.Function):
    """fla-core tunes for minutes. Its backward needs the same treatment as its forward, so it is run from here."""

    @staticmethod
    def forward(ctx, call, *tensors):
        ctx.leaves = [x.detach().requires_grad_() for x in tensors]
        with torch.enable_grad(), autotuners_take(0, []):
            ctx.outputs = [y for y in call(*ctx.leaves) if y is not None]
        return tuple(y.detach() for y in ctx.outputs)

    @staticmethod
    def backward(ctx, *cotangents):
        try:
            with autotuners_take(0, []):
                return None, *torch.autograd.grad(ctx.outputs, ctx.leaves, cotangents)
        except RuntimeError as error:
            if "Please upgrade Triton" in str(error):
                raise NotImplementedError("fla-core has no backward on this Triton and this card") from error
            raise


def fla_chunked(q, k, v, g, beta, initial_state=None, **options):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def call(q, k, v, g, beta, state=None):
        return chunk_gated_delta_rule(q, k, v, g, beta, initial_state=state, **options)

    return (*FirstConfigs.apply(call, q, k, v, g, beta, *[initial_state] * (initial_state is not None)), None)[:2]


FLASH = attention_by(SDPBackend.FLASH_ATTENTION)
EFFICIENT = attention_by(SDPBackend.EFFICIENT_ATTENTION)
CUDNN = attention_by(SDPBackend.CUDNN_ATTENTION)
FLA = under_test("gated_delta_rule", "fla-core", fla_chunked)
FLA = dataclasses.replace(FLA, cases=[dataclasses.replace(case, checks=()) for case in FLA.cases])
# Tensor cores truncate as they accumulate, which shows only in an fp32 result.
FP32_RESULT = dataclasses.replace(
    under_test("matmul", "torch with an fp32 result", lambda a, b: torch.mm(a, b, out_dtype=torch.float32)),
    cases=[case for case in READY["matmul"].cases if case.dtype.itemsize == 2],
    output_dtypes={"y": torch.float32},
    differentiable=(),
)
for name in ("rms_norm", "layer_norm", "swiglu", "cross_entropy", "rope", "matmul"):
    globals()[f"TORCH_{name.upper()}"] = under_test(name, "torch")
    if name != "matmul":
        globals()[f"LIGER_{name.upper()}"] = liger(name)

if __name__ == "__main__":
    print(*(f"benchmarks.foreign:{name}" for name, x in list(globals().items()) if isinstance(x, type(FLA))))
