"""The ready ops that quantise, that multiply quantised tensors, or that choose: a router and a sampler."""

from .fp4 import QUANTIZE_MXFP4, QUANTIZE_NVFP4
from .fp8 import QUANTIZE_FP8
from .int4 import AWQ_MATMUL, GPTQ_MATMUL
from .router import TOPK_ROUTER
from .sampler import SAMPLE
from .scaled_mm import SCALED_MM

_QUANTIZERS = (QUANTIZE_FP8, *QUANTIZE_MXFP4, QUANTIZE_NVFP4)
QUANTIZED = {op.name: op for op in (*_QUANTIZERS, SCALED_MM, GPTQ_MATMUL, AWQ_MATMUL, TOPK_ROUTER, SAMPLE)}
