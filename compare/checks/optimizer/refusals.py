"""Telling a constructor that declines some of our options from one that is broken, and saying what to do about it."""

import itertools
from collections.abc import Callable

from ...declare import Kernel
from ...declare.constructor import named_arguments
from ...declare.optimizer import Options
from ...declare.space import as_text
from ...errors import describe
from ...harness.failure import KernelFailure, is_from_a_raise
from ...row import Kind

_MOST_CULPRITS = 2  # Any more options that it raises on are named together with all the others.


def _culprits(builds: Callable[[Options], bool], options: Options, own: Options) -> Options:
    """The fewest options without which the constructor builds. `own` has the values that it then uses."""
    differing = [name for name in options if name not in own or repr(own[name]) != repr(options[name])]
    for count in range(1, _MOST_CULPRITS + 1):
        for names in itertools.combinations(differing, count):
            rest = {name: x for name, x in options.items() if name not in names}
            if builds(rest | {name: own[name] for name in names if name in own}):
                return {name: options[name] for name in names}
    if builds(own):
        return {name: options[name] for name in differing}
    return {}


def refusal(
    error: Exception, kernel: Kernel, builds: Callable[[Options], bool], options: Options, defaults: Options
) -> KernelFailure | None:
    """The refusal that a constructor's exception stands for, or None if it is a fault.

    It is a refusal if a `raise` or an `assert` made it, and if the constructor builds with other values.

    Args:
        error: what it raised.
        kernel: the constructor.
        builds: whether it makes an optimizer when it is offered these options and no others.
        options: those that it was offered.
        defaults: the reference's, which stand in for an argument that has no default of its own.
    """
    if not is_from_a_raise(error):
        return None
    own = {}
    for name, argument in named_arguments(kernel).items():
        if name in options:
            has_default = argument.default is not argument.empty
            own[name] = argument.default if has_default else defaults.get(name, options[name])
    if not (culprits := _culprits(builds, options, own)):
        return None
    values = ", ".join(f"{name}={as_text(x)}" for name, x in culprits.items())
    pins = " ".join(f"--where {name}={as_text(own[name]) if name in own else 'VALUE'}" for name in culprits)
    reason = f"the constructor refuses {values}. Pin what it accepts, as by {pins} ({describe(error)})"
    return KernelFailure(Kind.REFUSED, reason, error=error)
