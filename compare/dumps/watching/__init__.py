"""`watch`: from a NaN or a jump in a training loop to a dump of the call that made it. This needs torch only.

While all is well, `following` records each call of the model, and `checker` queues a few flags on the device for each
forward, backward and step. When a flag shows trouble, `blame` has `locating` rerun that call with a `probe` at every
module's boundary. `steps` keeps what a dump of an optimizer's step needs. `jumps` tells a finite jump, and `surveying`
then finds the module that has left its usual `ranges`. The ranks of a sharded model are a `team`, and rerun `together`.
"""

from .callback import WatchCallback
from .findings import Found
from .watcher import Watch, watch

__all__ = ["Found", "Watch", "WatchCallback", "watch"]
