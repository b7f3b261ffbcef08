"""Finding out which of an op's options someone's constructor takes."""

import inspect
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...declare import Kernel
from ...declare.optimizer import Options


class Constructor(NamedTuple):
    """How to call an optimizer's constructor for one case."""

    passed: Options
    group_keys: frozenset[str]  # the options that the optimizer keeps in its groups


def probe_constructor(kernel: Kernel, params: Sequence[Tensor], options: Options, defaults: Options) -> Constructor:
    """Build an optimizer on copies of the parameters, to learn which of the case's options it takes.

    An option that the constructor names is always passed, since its own default may differ from the reference's.
    """
    arguments = list(inspect.signature(kernel).parameters.values())
    named = {x.name for x in arguments[1:] if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in arguments)
    passed = {name: x for name, x in (defaults | options).items() if name in named or (takes_any and name in options)}
    while True:
        try:
            group = kernel([torch.nn.Parameter(p.clone()) for p in params], **passed).param_groups[0]
            break
        except TypeError as error:  # A wrapper may hand its **options on to something that takes fewer.
            rejected = set(re.findall(r"\w+", str(error))) & (passed.keys() - named)
            if not rejected:
                raise
            passed = {name: x for name, x in passed.items() if name not in rejected}
    # Many constructors swallow unknown keywords. A flag that is off by default and shows in no group was swallowed.
    swallowed = [name for name in passed if name not in {*named, *group} and defaults.get(name) is False]
    return Constructor({name: x for name, x in passed.items() if name not in swallowed}, frozenset(group))
