"""How kernels find their tensors and their options: in a table on the device, which the host fills at each step.

No address and no option is an argument of a launch. So each parameter keeps tensors of its own, one launch serves a
batch of parameters, and a CUDA graph of the launches stays right wherever the tensors are moved.

The second axis of every grid is the parameter's index in its batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Settings(NamedTuple):
    """One parameter's record in the table. The first three fields are stored as int64, and the others as fp64."""

    position: int
    seed: int
    step: int
    old_share: float  # of the momentum
    sign: float  # of the gradient
    damping: float
    betaL: float
    lr_preconditioner: float
    max_rms: float
    max_abs: float
    kept_share: float  # of the parameter, after weight decay
    lr: float


INTEGER_FIELDS = 3
RECORD_WORDS = tl.constexpr(len(Settings._fields))
POSITION, SEED, STEP, OLD_SHARE, SIGN, DAMPING, BETA_L, LR_PRECONDITIONER, MAX_RMS, MAX_ABS, KEPT_SHARE, LR = map(
    tl.constexpr, range(len(Settings._fields))
)


@triton.jit
def integer_setting(settings: tl.tensor, FIELD: tl.constexpr):
    return tl.load(settings + tl.program_id(1) * RECORD_WORDS + FIELD)


@triton.jit
def setting(settings: tl.tensor, FIELD: tl.constexpr):
    return integer_setting(settings, FIELD).to(tl.float64, bitcast=True)


@triton.jit
def own(column: tl.tensor):
    """Return the pointer to this parameter's tensor, from a column of addresses that has the tensor's own dtype."""
    address = tl.load(column.to(tl.pointer_type(tl.int64)) + tl.program_id(1))
    return tl.multiple_of(address.to(column.dtype), 16)
