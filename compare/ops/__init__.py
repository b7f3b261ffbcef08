"""The built-in ops, declared as a user's would be. This is the only place that imports both sides."""

from .kda import KDA_CHUNK, KDA_RECURRENT
from .moe_lora import MOE_LORA
from .psgd_quad import PSGD_QUAD
from .solve_tril import SOLVE_TRIL

OPS = {op.name: op for op in (KDA_RECURRENT, KDA_CHUNK, SOLVE_TRIL, MOE_LORA, PSGD_QUAD)}
