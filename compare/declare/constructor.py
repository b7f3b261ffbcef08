"""Finding out which of an op's options someone's constructor takes, and how its groups keep them."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from .case import Kernel
from .optimizer import Options


def _copies(params: Sequence[Tensor]) -> list[Tensor]:
    return [torch.nn.Parameter(p.clone()) for p in params]


def _options_of(group: Options) -> Options:
    return {name: x for name, x in group.items() if name != "params"}


@dataclass(frozen=True)
class Constructor:
    """How to call an optimizer's constructor for one case. Its methods may call it, on copies of the parameters."""

    kernel: Kernel
    params: Sequence[Tensor]
    passed: Options
    group: Options = field(default_factory=dict)  # the options that the optimizer then has in its group
    # The keys that every group must have, with their usual values. It is None if a plain list of parameters will do.
    required: Options | None = None
    by_group: frozenset[str] = frozenset()  # Those of `passed` that are no arguments, and that each group gets.

    def _arguments(self, options: Options) -> Options:
        return {name: x for name, x in options.items() if name not in self.by_group}

    def filled_in(self, keys: Options) -> Options:
        """The options that the optimizer puts into a group which has only these keys."""
        groups = [{"params": _copies(self.params), **keys}]
        return _options_of(self.kernel(groups, **self._arguments(self.passed)).param_groups[0])

    def completed(self, group: Options, options: Options, is_late: bool = False) -> Options:
        """A group with the required keys, and with those options in `by_group` that a group of its kind has.

        A constructor that fills in its groups itself does not see one that is added late, so that one gets them all.
        """
        if self.required is None:
            return group
        keys = {name: group.get(name, options.get(name, x)) for name, x in self.required.items()}
        filled = self.filled_in(keys)
        entries = {name: options[name] for name in self.by_group} | group
        entries = {name: x for name, x in entries.items() if name in filled or name not in self.by_group}
        if is_late:
            return filled | entries | keys
        return entries | keys

    def build(self, params: list[Tensor] | list[Options], options: Options) -> Optimizer:
        """Make an optimizer for a list of parameters or of groups."""
        if self.required is None:
            return self.kernel(params, **options)
        groups = [group for group in params if isinstance(group, dict)] or [{"params": params}]
        return self.kernel([self.completed(group, options) for group in groups], **self._arguments(options))

    def _group_with(self, changed: Options, in_group: Options | None = None) -> Options | None:
        """The group's options if the constructor, or else the group, is given other ones. None if it refuses them."""
        params = _copies(self.params)
        try:
            optimizer = self.build([{"params": params, **in_group}] if in_group else params, self.passed | changed)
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


def named_arguments(kernel: Kernel) -> dict[str, inspect.Parameter]:
    """The arguments that a constructor takes by name, after the parameters."""
    arguments = list(inspect.signature(kernel).parameters.values())[1:]
    return {x.name: x for x in arguments if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}


def _by_arguments(
    kernel: Kernel, params: Sequence[Tensor], options: Options, defaults: Options, keys: Options | None
) -> Constructor:
    """Learn which options it takes as arguments. It gets one group with these keys, or with None a plain list."""
    named = named_arguments(kernel).keys()
    takes_any = any(x.kind is x.VAR_KEYWORD for x in inspect.signature(kernel).parameters.values())
    passed = {name: x for name, x in (defaults | options).items() if name in named or (takes_any and name in options)}
    while True:
        try:
            given = _copies(params) if keys is None else [{"params": _copies(params), **keys}]
            group = _options_of(kernel(given, **passed).param_groups[0])
            break
        except TypeError as error:  # A wrapper may hand its **options on to something that takes fewer.
            rejected = set(re.findall(r"\w+", str(error))) & (passed.keys() - named)
            if not rejected:
                raise
            passed = {name: x for name, x in passed.items() if name not in rejected}
    # Many constructors swallow unknown keywords. A flag that is off by default and shows in no group was swallowed.
    swallowed = [name for name in passed if name not in {*named, *group} and defaults.get(name) is False]
    return Constructor(kernel, params, {name: x for name, x in passed.items() if name not in swallowed}, group, keys)


def _with_group_options(constructor: Constructor, offered: Options, groups: Sequence[Options]) -> Constructor:
    """Add the options that it takes in groups alone: those that it fills in for some kind of group."""
    required, filled = constructor.required or {}, dict(constructor.group)
    for group in groups:
        filled = constructor.filled_in({name: group.get(name, x) for name, x in required.items()}) | filled
    by_group = {
        name: x for name, x in (required | offered).items() if name in filled and name not in constructor.passed
    }
    return dataclasses.replace(
        constructor, passed=constructor.passed | by_group, group=filled, by_group=frozenset(by_group)
    )


def _declared_keys(kernel: Kernel, groups: Sequence[Options]) -> Options:
    """The keys that each of the case's groups sets, and that are not arguments of the constructor."""
    shared = {name: x for name, x in groups[0].items() if all(name in group for group in groups)} if groups else {}
    return {name: x for name, x in shared.items() if name not in named_arguments(kernel)}


def _guessed_keys(kernel: Kernel, offered: Options) -> Iterator[Options]:
    """What a constructor that raises on a plain list may want in its groups."""
    lacking = {name: x for name, x in offered.items() if name not in named_arguments(kernel)}
    yield {}
    yield from ({name: x} for name, x in lacking.items())
    yield lacking


def probe_constructor(
    kernel: Kernel, params: Sequence[Tensor], options: Options, defaults: Options, groups: Sequence[Options] = ()
) -> Constructor:
    """Build an optimizer on copies of the parameters, to learn which of the case's options it takes, and where.

    An option that the constructor names is always passed, since its own default may differ from the reference's.
    `groups` has the options of each of the case's groups.
    """
    offered = defaults | options

    def with_keys(keys: Options) -> Constructor:
        return _with_group_options(_by_arguments(kernel, params, options, defaults, keys), offered, groups)

    if keys := _declared_keys(kernel, groups):
        return with_keys(keys)
    try:
        return _by_arguments(kernel, params, options, defaults, None)
    except Exception as error:
        for keys in _guessed_keys(kernel, offered):
            try:
                return with_keys(keys)
            except Exception:
                continue
        raise error
