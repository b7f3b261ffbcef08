"""The ops that have a name."""

from ..declare import BaseOp
from .kda import KDA_CHUNK, KDA_DECODE, KDA_PREFILL, KDA_RECURRENT
from .moe_lora import MOE_LORA
from .optimizers import OPTIMIZERS
from .psgd_quad import PSGD_QUAD
from .quantized import QUANTIZED
from .ready import READY
from .solve_tril import SOLVE_TRIL

OPS: dict[str, BaseOp] = {
    op.name: op for op in (KDA_RECURRENT, KDA_CHUNK, SOLVE_TRIL, MOE_LORA, PSGD_QUAD, KDA_DECODE, KDA_PREFILL)
}
# Only those in OPS, which have a kernel of ours, are in the default run.
NAMED = OPS | READY | QUANTIZED | OPTIMIZERS
