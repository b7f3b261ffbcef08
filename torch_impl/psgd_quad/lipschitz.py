"""The running bound L that sets a factor's step size."""

import triton
import triton.language as tl

from .table import BETA_L, LR_PRECONDITIONER, own, setting


@triton.jit
def step_size(L: tl.tensor, latest: tl.tensor, settings: tl.tensor):
    """Advance this parameter's bound in the column L with this step's, and return h.

    L is fp64: it grows with the square of the gradient, so fp32 would overflow on gradients above 1e19.
    """
    L, betaL = own(L), setting(settings, BETA_L)
    blended = betaL * tl.load(L) + (1 - betaL) * latest
    new = tl.where(blended > latest, blended, latest)
    tl.debug_barrier()  # Every thread reads L before one of them writes it.
    tl.store(L, new)
    return setting(settings, LR_PRECONDITIONER) / (2 * new)
