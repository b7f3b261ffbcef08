"""Ops that many people write kernels for, declared so that they need not. torch's own kernel stands in for ours."""

from .attention import ATTENTION
from .cache_write import CACHE_WRITE
from .causal_conv1d import CAUSAL_CONV1D
from .cross_entropy import CROSS_ENTROPY
from .fused_add_rms_norm import FUSED_ADD_RMS_NORM
from .gated_delta_rule import GATED_DELTA_RULE
from .linear_cross_entropy import LINEAR_CROSS_ENTROPY
from .matmul import MATMUL
from .norms import LAYER_NORM, RMS_NORM
from .packed_attention import PACKED_ATTENTION
from .paged_attention import PAGED_ATTENTION
from .rope import ROPE
from .swiglu import SWIGLU

_DENSE = (ATTENTION, RMS_NORM, LAYER_NORM, SWIGLU, CROSS_ENTROPY, ROPE, MATMUL, GATED_DELTA_RULE)
_SERVING = (PAGED_ATTENTION, PACKED_ATTENTION, CACHE_WRITE, LINEAR_CROSS_ENTROPY, CAUSAL_CONV1D, FUSED_ADD_RMS_NORM)
READY = {op.name: op for op in (*_DENSE, *_SERVING)}
