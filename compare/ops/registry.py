"""The ops that have a name."""

import dataclasses

from .kda import KDA_CHUNK, KDA_DECODE, KDA_PREFILL, KDA_RECURRENT
from .moe_lora import MOE_LORA
from .optimizers import OPTIMIZERS
from .psgd_quad import PSGD_QUAD
from .ready import READY
from .solve_tril import SOLVE_TRIL

# Other people's prefill and inference kernels have no backward, and are judged against these ops all the same.
OPS = {
    op.name: dataclasses.replace(op, backward_optional=True, fully_marked=True)
    for op in (KDA_RECURRENT, KDA_CHUNK, SOLVE_TRIL, MOE_LORA, PSGD_QUAD, KDA_DECODE, KDA_PREFILL)
}
NAMED = OPS | READY | OPTIMIZERS  # Only those in OPS, which have a kernel of ours, are in the default run.
