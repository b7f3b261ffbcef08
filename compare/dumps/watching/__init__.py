"""`watch`: from a NaN anywhere in a training loop to a dump of the call that made it. This needs torch only.

While all is well, `loop` keeps each call of the model, and a few flags on the device. When a flag shows trouble, `hunt`
makes that call again with a `probe` on every module. `steps` does the same for the optimizer.
"""

from .loop import Found, Watch, watch

__all__ = ["Found", "Watch", "watch"]
