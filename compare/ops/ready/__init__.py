"""Ops that many people write kernels for, declared so that they need not. torch's own kernel stands in for ours."""

from .attention import ATTENTION
from .causal_conv1d import CAUSAL_CONV1D
from .cross_entropy import CROSS_ENTROPY
from .gated_delta_rule import GATED_DELTA_RULE
from .linear_cross_entropy import LINEAR_CROSS_ENTROPY
from .matmul import MATMUL
from .norms import LAYER_NORM, RMS_NORM
from .rope import ROPE
from .swiglu import SWIGLU

_DENSE = (ATTENTION, RMS_NORM, LAYER_NORM, SWIGLU, CROSS_ENTROPY, ROPE, MATMUL, GATED_DELTA_RULE)
_SERVING = (LINEAR_CROSS_ENTROPY, CAUSAL_CONV1D)
READY = {op.name: op for op in (*_DENSE, *_SERVING)}
