"""`watch`: from a NaN anywhere in a training loop to a dump of the call that made it. This needs torch only.

While all is well, `following` records each call of the model, and `watcher` queues a few flags on the device for each
forward, backward and step. When a flag shows trouble, `blame` has `locating` rerun that call with a `probe` at every
module's boundary. `steps` keeps what a dump of an optimizer's step needs.
"""

from .watcher import Found, Watch, watch

__all__ = ["Found", "Watch", "watch"]
