"""A kernel or a reference as a function of named inputs, among which are its module's parameters and buffers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...declare import Inputs, Kernel
from ...dumps.describing import owner_of
from ...dumps.rerunning import detached, standing_in
from ...errors import BadInput
from ...harness.poison import same_bits

PARAMETERS, BUFFERS = "parameters", "buffers"


def _plain(name: str) -> str:
    """Return a tensor's name without what torch.compile's wrappers add to it."""
    return name.replace("_orig_mod.", "")


def _by_name(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {_plain(name): x for name, x in named}


def shared_state(kernel: Kernel, reference: Kernel) -> Inputs:
    """Return the parameters and the buffers of two modules, paired by name. Anything else shares none."""
    ours, theirs = owner_of(kernel), owner_of(reference)
    if ours is None or theirs is None:
        return {}
    parameters, expected = _by_name(ours.named_parameters()), _by_name(theirs.named_parameters())
    if unpaired := sorted(parameters.keys() ^ expected.keys()):
        whose = "kernel" if unpaired[0] in parameters else "reference"
        raise BadInput(f"the two modules' parameters are paired by name, but only the {whose} has {unpaired[0]!r}")
    expected |= _by_name(theirs.named_buffers())
    buffers = {name: x for name, x in _by_name(ours.named_buffers()).items() if name in expected}
    for name, x in (parameters | buffers).items():
        if (x.shape, x.dtype) != (expected[name].shape, expected[name].dtype):
            forms = (f"{each.dtype} {list(each.shape)}" for each in (x, expected[name]))
            raise BadInput("{} is {} in the kernel and {} in the reference".format(name, *forms))
        if not same_bits(x.detach(), expected[name].detach().to(x.device)):
            raise BadInput(
                f"the two modules differ in the values of {name} before the call. "
                "Give them the same with `kernel.load_state_dict(reference.state_dict())`."
            )
    return {name: tensors for name, tensors in ((PARAMETERS, parameters), (BUFFERS, buffers)) if tensors}


@dataclass(frozen=True)
class Side:
    """A kernel or a reference. A call of it leaves its module as it was."""

    function: Kernel
    positional: Sequence[str]  # the names of the inputs that it takes by position
    keywords: Sequence[str]

    @contextlib.contextmanager
    def _holding(self, module: nn.Module, inputs: Inputs) -> Iterator[None]:
        shared: dict[str, dict[str, Tensor]] = {
            kind: inputs.get(kind, {}) if kind not in (*self.positional, *self.keywords) else {}
            for kind in (PARAMETERS, BUFFERS)
        }
        given: Mapping[str, Tensor] = shared[PARAMETERS] | shared[BUFFERS]

        def stand_in(name: str, x: Tensor) -> Tensor:
            if _plain(name) in given:
                return given[_plain(name)]
            with torch.no_grad():
                return detached(name, x).requires_grad_(False)

        with standing_in(module, stand_in):
            yield
            # The forward may have put a new tensor in a buffer's place.
            buffers = _by_name(module.named_buffers())
            shared[BUFFERS].update({name: buffers[name] for name in shared[BUFFERS] if name in buffers})

    def __call__(self, inputs: Inputs) -> object:
        module = owner_of(self.function)
        with contextlib.nullcontext() if module is None else self._holding(module, inputs):
            return self.function(*(inputs[name] for name in self.positional), **{k: inputs[k] for k in self.keywords})
