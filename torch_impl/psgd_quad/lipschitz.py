"""The running bound L that sets a factor's step size."""

import triton
import triton.language as tl


@triton.jit
def step_size(L: tl.tensor, norm: tl.tensor, c: tl.tensor, betaL: tl.tensor, rest: tl.tensor, lr: tl.tensor):
    """Advance the bound at pointer L with the fp64 norm of this step's A, and return h. `rest` is 1 - betaL.

    L is fp64: it grows with the square of the gradient, so fp32 would overflow on gradients above 1e19.
    """
    latest = norm + c
    blended = betaL * tl.load(L) + rest * latest
    new = tl.where(blended > latest, blended, latest)
    tl.debug_barrier()  # Every thread reads L before one of them writes it.
    tl.store(L, new)
    return lr / (2 * new)
