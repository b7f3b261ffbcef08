"""Which of an op's options someone's constructor takes."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...declare.optimizer import Options


class Constructor(NamedTuple):
    passed: Options
    by_group: frozenset[str]  # the options that the optimizer keeps in its groups


def fitted(kernel: Callable[..., Any], like: list[torch.Tensor], options: Options, defaults: Options) -> Constructor:
    """It builds one optimizer to find out. What it names is always passed, since its own default may be another."""
    arguments = list(inspect.signature(kernel).parameters.values())
    named = {p.name for p in arguments[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in arguments)
    passed = {name: x for name, x in (defaults | options).items() if name in named or (takes_any and name in options)}
    while True:
        try:
            group = kernel([torch.nn.Parameter(p.clone()) for p in like], **passed).param_groups[0]
            break
        except TypeError as error:  # A wrapper may hand its **options on to something that takes fewer.
            if not (unknown := set(re.findall(r"\w+", str(error))) & (passed.keys() - named)):
                raise
            passed = {name: x for name, x in passed.items() if name not in unknown}
    # Many constructors swallow unknown keywords. A feature that is off by default, and leaves no trace, is not there.
    absent = [name for name in passed if name not in {*named, *group} and defaults.get(name) is False]
    return Constructor({name: x for name, x in passed.items() if name not in absent}, frozenset(group))
