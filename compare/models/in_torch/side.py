"""An `nn.Module` as the model or as the reference."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ...budget.aten.recording import unfused
from ...dumps.calls import RandomState
from ...dumps.rerunning import rerun, standing_in
from ...errors import BadInput, is_out_of_room
from ..calls import RETURNED, Batch, ModuleCall, Observed, Seen
from ..cotangents import Cotangents
from ..names import without_wrappers
from ..parts import Followed
from ..sharing import Sharing
from ..values import copied, is_followed, places
from ..weights import Role, Stored, Weight
from . import compiled
from .following import Follower
from .hooking import listened_to, modules_of, own_buffers
from .in_fp64 import AtBoundaries, InFp64, widened
from .observing import Observer
from .recording import PartCalls
from .repeating import as_saved_call

_SMALL = 2**20  # Such a weight is widened beforehand, since some layers check that its dtype is their input's.


class TorchSide:
    """It is a `Side`. No method leaves a trace on the module, or on the batch."""

    def __init__(self, module: nn.Module) -> None:
        is_wrapped = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        self.module: nn.Module = module.get_submodule("module") if is_wrapped else module
        if sharded := [name for name, x in self.module.named_parameters() if hasattr(x, "_local_tensor")]:
            raise BadInput(f"{sharded[0]} is sharded. Judge the model before it is sharded, on one rank.")
        if empty := [name for name, x in self.module.named_parameters() if x.is_meta]:
            raise BadInput(f"{empty[0]} is on the meta device, and has no values")

    @property
    def kind(self) -> str:
        return type(modules_of(self.module)[""]).__name__

    def module_names(self) -> list[str]:
        return list(modules_of(self.module))

    def takes_tf32(self, in_convolutions: bool) -> bool:
        backends: Any = torch.backends
        switches = [backends.cuda.matmul, backends.cudnn.conv] if in_convolutions else [backends.cuda.matmul]
        return any(switch.fp32_precision == "tf32" for switch in switches)

    def state(self) -> dict[str, Stored]:
        state, first_names = {}, dict[int, str]()
        for name, module in self.module.named_modules(remove_duplicate=False):
            for key, x in (*module._parameters.items(), *module._buffers.items()):
                if x is None:
                    continue
                role = Role.PARAMETER if key in module._parameters else Role.BUFFER
                role = Role.TABLE if key in module._non_persistent_buffers_set else role
                path = without_wrappers(f"{name}.{key}".removeprefix("."))
                is_trained = role is Role.PARAMETER and x.requires_grad
                state[path] = Stored(x.detach(), role, first_names.setdefault(id(x), path), is_trained)
        return state

    def observe(self, batch: Batch, cotangents: Cotangents | None, device: torch.device) -> Observed:
        if not compiled.is_compiled(self.module):
            return Observed(self._observe(batch, cotangents))
        start = RandomState.now()
        with standing_in(self.module, own_buffers), torch.set_grad_enabled(cotangents is not None):
            args, kwargs = copied(batch, cotangents is not None)
            found = places({RETURNED: self.module(*args, **kwargs)})
            results = {path: x.detach().cpu() for path, x, *_ in found if isinstance(x, Tensor) and is_followed(x)}
        start.restore()
        with contextlib.suppress(torch._dynamo.exc.Unsupported), compiled.compiled_anew():
            return Observed(self._observe(batch, cotangents), results, (compiled.IN_PIECES,))
        start.restore()
        with torch.compiler.set_stance("force_eager"):
            return Observed(self._observe(batch, cotangents), results, (compiled.UNCOMPILED,))

    def _observe(self, batch: Batch, cotangents: Cotangents | None) -> ModuleCall:
        observer = Observer(self.module, cotangents is not None, cotangents.tokens if cotangents else None)
        args, kwargs = batch = copied(batch, cotangents is not None)
        given = [x for _, x, *_ in places({"batch": batch}) if isinstance(x, Tensor) and x.requires_grad]
        with listened_to(self.module, observer), torch.set_grad_enabled(cotangents is not None):
            self.module(*args, **kwargs)
            observer.is_listening = False
            if cotangents:
                pulled_back = cotangents.for_results(observer.results)
                roots = [observer.results[path] for path in pulled_back]
                torch.autograd.backward(roots, list(pulled_back.values()), inputs=[*observer.leaves, *given])
        return observer.roots[-1]

    def observe_calls(self, run: Callable[[nn.Module], object]) -> list[ModuleCall]:
        """Return each call of the model that `run` makes."""
        observer = Observer(self.module, backward=False)
        fresh = compiled.compiled_anew() if compiled.is_compiled(self.module) else contextlib.nullcontext()
        with fresh, listened_to(self.module, observer), torch.no_grad():
            run(self.module)
        return [call for call in observer.roots if not call.name]

    def follow(
        self, batch: Batch, weights: Mapping[str, Weight], sharing: Sharing, backward: bool, device: torch.device
    ) -> Followed:
        """A reference whose code is tied to its own dtypes keeps those. If it raises all the same, that is raised."""
        try:
            return self._follow(batch, Follower(weights, sharing, backward, in_own_dtypes=False), backward)
        except RuntimeError as error:
            if is_out_of_room(error) or all(x.own.dtype is x.value.dtype for x in weights.values()):
                raise
        sharing.begin_again()
        return self._follow(batch, Follower(weights, sharing, backward, in_own_dtypes=True), backward)

    def _follow(self, batch: Batch, follower: Follower, backward: bool) -> Followed:
        args, kwargs = copied(batch)
        with listened_to(self.module, follower, follower.tensors), torch.set_grad_enabled(backward), unfused():
            with follower.recorder.undoing_writes(), PartCalls(follower.recorder), follower.recorder:
                self.module(*args, **kwargs)
        choices = follower.recorder.rankings
        return Followed(follower.parts, follower.shown, [choice.ids for choice in choices if choice.is_a_topk])

    def own_gradients(self, name: str, call: ModuleCall, weights: Mapping[str, Weight]) -> dict[Weight, Tensor]:
        module = modules_of(self.module)[name]
        if call.children or any(module.children()) or call.given.tensors.keys() - call.given.nested.keys():
            return {}
        own = {key: weights[f"{name}.{key}".removeprefix(".")] for key, _ in module.named_parameters()}
        device = next((weight.value.device for weight in own.values()), torch.device("cpu"))

        def stand_in(key: str, x: Tensor) -> Tensor:
            return own[key].value.detach().requires_grad_(own[key].is_trained) if key in own else x.clone()

        with standing_in(module, stand_in) as tensors, contextlib.suppress(RuntimeError, TypeError):
            made = rerun(module, as_saved_call(call, {}, device), {key: tensors[key] for key in own})
            return {own[key]: x for key, x in made.parameter_gradients.items()}
        return {}

    def run_in_fp64(
        self,
        batch: Batch,
        weights: Mapping[str, Tensor],
        sharing: Sharing,
        rankings: Sequence[Tensor],
        at_boundary: Callable[[Seen, Tensor], Tensor],
    ) -> int:
        state, (args, kwargs) = self.state(), tree_map(widened, copied(batch))
        tensors = {
            name: x if state[name].role is Role.PARAMETER and x.numel() > _SMALL else tree_map(widened, x.clone())
            for name, x in weights.items()
        }
        with listened_to(self.module, AtBoundaries(sharing, at_boundary), tensors), torch.no_grad(), unfused():
            with InFp64(rankings) as mode, warnings.catch_warnings(action="ignore"):  # of the weights' dtypes
                self.module(*args, **kwargs)
        return mode.ranked_otherwise
