"""Finding out which of an op's options someone's constructor takes, and how its groups keep them."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...declare import Kernel
from ...declare.optimizer import Options


def _copies(params: Sequence[Tensor]) -> list[Tensor]:
    return [torch.nn.Parameter(p.clone()) for p in params]


@dataclass(frozen=True)
class Constructor:
    """How to call an optimizer's constructor for one case. Its methods may call it, on copies of the parameters."""

    kernel: Kernel
    params: Sequence[Tensor]
    passed: Options
    group: Options  # the options that the optimizer then has in its group

    def _group_with(self, changed: Options, in_group: Options | None = None) -> Options | None:
        """The group's options if the constructor, or else the group, is given other ones. None if it refuses them."""
        params = _copies(self.params)
        try:
            optimizer = self.kernel([{"params": params, **in_group}] if in_group else params, **self.passed | changed)
        except Exception:
            return None
        return _options_of(optimizer.param_groups[0])

    def accepts(self, changed: Options) -> bool:
        """Whether it makes an optimizer with these arguments in place of the case's."""
        return self._group_with(changed) is not None

    def _new_in(self, group: Options | None) -> Options:
        entries = (group or {}).items()
        return {key: x for key, x in entries if key not in self.group or repr(x) != repr(self.group[key])}

    def _under_other_names(self, name: str, value: object) -> Options:
        """What this argument changes in a group that lacks its name. `betas` may become `beta1` and `beta2`."""
        changed = self._new_in(self._group_with({name: value}))
        anyway = self._new_in(self._group_with({}))  # such as a seed that it draws itself
        return {key: x for key, x in changed.items() if key not in anyway}

    def keeps(self, name: str, other_value: object) -> bool:
        """Whether the groups keep this option under any name. `other_value` is one that the case does not have."""
        return name in self.group or bool(self._under_other_names(name, other_value))

    def group_entries(self, name: str, value: object) -> Options:
        """The entries by which a group sets this option. There are none if the optimizer loudly refuses it there."""
        if name in self.group:
            return {name: value}
        is_refused = self._group_with({}, {name: value}) is None
        return self._under_other_names(name, value) | ({} if is_refused else {name: value})


def _options_of(group: Options) -> Options:
    return {name: x for name, x in group.items() if name != "params"}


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
            group = _options_of(kernel(_copies(params), **passed).param_groups[0])
            break
        except TypeError as error:  # A wrapper may hand its **options on to something that takes fewer.
            rejected = set(re.findall(r"\w+", str(error))) & (passed.keys() - named)
            if not rejected:
                raise
            passed = {name: x for name, x in passed.items() if name not in rejected}
    # Many constructors swallow unknown keywords. A flag that is off by default and shows in no group was swallowed.
    swallowed = [name for name in passed if name not in {*named, *group} and defaults.get(name) is False]
    return Constructor(kernel, params, {name: x for name, x in passed.items() if name not in swallowed}, group)
