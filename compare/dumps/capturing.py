"""`capture`: a dump of one function or module, out of a training run. This needs torch only."""

import contextlib
import copy
import functools
import inspect
import operator
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..declare import Kernel
from ..files import check_writable
from . import in_graph
from .calls import Args, Call, Kwargs, copied, outputs_of
from .declared import op_of
from .describing import code_name, entries_of, owner_of, replay_command
from .finiteness import extremes, floats_in, has_nan, is_finite
from .gradients import LeavingGradients, tapped
from .origin import Origin, Phase, own_rank
from .rerunning import detached, in_rerun_thread, is_rerunning, loss_scale, rerun, standing_in
from .tensors import tensors_in
from .transforms import is_real_call, is_transforming
from .writing import save_as_new


def capture(kernel: Kernel, path: str | Path) -> Kernel:
    """Wrap a function or a module, so that it saves its call the first time that a result is NaN or infinite.

    Until then, each call copies its inputs and waits for the GPU. The run goes on afterwards.

    Args:
        kernel: a function, a module, or a module's method. For the last two, parameter gradients are checked too.
        path: where to save the dump. An existing file is never overwritten: the name then gets a number.

    Returns:
        A callable to use in place of `kernel`. Its `saved` attribute is None, and then the path of the dump.

    Example:
        >>> chunk_kda = compare.capture(chunk_kda, "nan.pt")
        >>> layer.forward = compare.capture(layer.forward, "layer.pt")
    """
    check_writable(path)
    if not callable(kernel):
        raise TypeError(f"kernel: expected a function or a module, got {type(kernel).__name__}")
    if inspect.ismethod(kernel):
        return types.MethodType(_as_function(kernel, Path(path)), kernel.__self__)
    if inspect.isfunction(kernel) and _is_meant_for_a_class(kernel):
        return _as_function(kernel, Path(path))
    return _Captured(kernel, Path(path))


def _is_meant_for_a_class(function: types.FunctionType) -> bool:
    """Tell whether a function may become a method, as in `Layer.forward = capture(Layer.forward, path)`."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return code.co_argcount > 0 and code.co_varnames[0] in ("self", "module")


def _as_function(kernel: Kernel, path: Path) -> Kernel:
    """Wrap a method in a real function. A deep copy binds that to the copy, and pickle saves only its name."""
    function, owner = getattr(kernel, "__func__", kernel), getattr(kernel, "__self__", None)
    checker = _Checker(kernel, path, on_saved=lambda saved: setattr(checked, "saved", saved))

    @functools.wraps(function)
    def checked(*args: object, **kwargs: object) -> object:
        if owner is None:
            return checker.call(args, kwargs)
        return checker.call(args[1:], kwargs) if args[0] is owner else function(*args, **kwargs)

    checked.saved = None  # type: ignore[attr-defined]
    return checked


class _Captured:
    """Wraps any other callable. Unlike a function, it can have a deep copy or a pickle be one of the plain kernel."""

    def __init__(self, kernel: Kernel, path: Path) -> None:
        functools.update_wrapper(self, kernel, updated=() if isinstance(kernel, nn.Module) else ("__dict__",))
        self._checker = _Checker(kernel, path, on_saved=functools.partial(setattr, self, "saved"))
        self.saved: Path | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._checker.call(args, kwargs)

    def __getattr__(self, name: str) -> object:
        """torch's exporters read these from a module's `forward`."""
        if name not in ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"):
            raise AttributeError(f"a captured function has no attribute {name!r}")
        return getattr(self._checker.kernel, name)

    def __deepcopy__(self, memo: dict[int, object]) -> Kernel:
        kernel = copy.deepcopy(self._checker.kernel, memo)
        return self if kernel is self._checker.kernel else kernel  # A function is shared, with its capture.

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # It has taken the function's own name.
            return name
        return operator.getitem, ((self._checker.kernel,), 0)


@torch.compiler.assume_constant_result
def _is_tracing_a_transform() -> bool:
    """torch.compile runs this while it traces."""
    return is_transforming()


class _Checker:
    """Checks the calls of one kernel, and saves the first that goes wrong."""

    def __init__(self, kernel: Kernel, path: Path, on_saved: Callable[[Path], None]) -> None:
        self.kernel, self.module = kernel, owner_of(kernel)
        self.is_done = False
        self.key = in_graph.register(self)
        self._path, self._on_saved = path, on_saved

    def call(self, args: Args, kwargs: Kwargs) -> object:
        if torch.compiler.is_dynamo_compiling():
            if not _is_tracing_a_transform():
                return in_graph.checked_call(self, self.key, args, kwargs)
        elif is_real_call() and not (self.is_done or is_rerunning()):
            return self._checked_call(args, kwargs)
        return self.kernel(*args, **kwargs)

    def parameters(self) -> dict[str, Tensor]:
        if self.module is None:
            return {}
        return {name: x for name, x in self.module.named_parameters() if x.requires_grad}

    def _checked_call(self, args: Args, kwargs: Kwargs) -> object:
        """Make an eager call. It saves no tensor for the backward, so checkpointing sees the graph it expects."""
        call = Call.beginning(args, kwargs)

        def keep_cotangent(position: int, x: Tensor) -> None:
            call.cotangents[position] = x.clone()

        def check_gradient(key: int | str, x: Tensor) -> None:
            if self.is_done or is_finite(x):
                return
            if isinstance(key, int):
                call.gradients[key] = x
            else:
                call.parameter_gradients[key] = x
            self.check_gradients(call)

        inputs: dict[int | str, Tensor] = dict(enumerate(tensors_in((args, kwargs))))
        gradients = LeavingGradients(inputs | self.parameters(), check_gradient)
        result = self.kernel(*args, **kwargs)
        call.result = copied(result)
        self.check_outputs(call)
        result = tapped(result, outputs_of(result), keep_cotangent)
        gradients.attach(outputs_of(result))
        return result

    def check_outputs(self, call: Call) -> None:
        if not self.is_done and not all(_is_finite_or_a_mask(x) for x in floats_in(call.outputs)):
            self._save("An output", "forward", call)

    def check_gradients(self, call: Call) -> None:
        if not (self.is_done or is_finite((call.gradients, call.parameter_gradients)) or self._is_overflow(call)):
            self._save("A gradient", "backward", call)

    def _is_overflow(self, call: Call) -> bool:
        """Tell whether GradScaler's scale explains a bad gradient. The scaler then skips the step."""
        scale = loss_scale()
        if scale == 1:
            return False

        def rerun_unscaled() -> Call:
            with contextlib.nullcontext() if self.module is None else standing_in(self.module, detached) as parameters:
                return rerun(self.kernel, call.with_cotangents(call.cotangents, scale), parameters)

        if not is_finite(call.cotangents):
            return True
        unscaled = in_rerun_thread(rerun_unscaled)
        return not has_nan((unscaled.result, unscaled.gradients, unscaled.parameter_gradients))

    def _save(self, what: str, phase: Phase, call: Call) -> None:
        rank = own_rank()
        wanted = self._path if rank is None else self._path.with_stem(f"{self._path.stem}-rank{rank}")
        entries = entries_of(self.kernel, call, Origin(phase, code_name(self.kernel)), op_of(self.kernel))
        try:
            path = save_as_new(wanted, entries)
            self._on_saved(path)
            message = f"{what} is not finite. To learn why, run: {replay_command(path, entries)}"
        except (OSError, RuntimeError) as error:  # A full disk must not end the training run as well.
            message = f"{what} is not finite, and {wanted} could not be written: {error}"
        self.is_done = True
        warnings.warn(message, stacklevel=6)


def _is_finite_or_a_mask(x: Tensor) -> bool:
    """A mask has -inf, and 0 as its greatest value."""
    least, greatest = map(float, extremes(x))
    return greatest < torch.inf and (least > -torch.inf or greatest == 0)
