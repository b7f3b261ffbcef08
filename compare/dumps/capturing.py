"""`capture`: a dump of one function or module, out of a training run. This needs torch only."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files import check_writable
from . import in_graph
from .calls import Call, apart, aside, copied, loss_scale, outputs_of, repeat, standing_in, tapped
from .declared import op_of
from .describing import code_name, entries_of, owner_of, replay_command
from .finiteness import extremes, floats_in, has_nan, is_finite
from .origin import Origin, Phase, own_rank
from .tree import tensors_in
from .writing import save_as_new


@contextlib.contextmanager
def _reading(module: nn.Module | None, parameters: dict[str, Tensor]) -> Iterator[None]:
    """The module reads these in place of its parameters of the same names."""
    own = {} if module is None else dict(module.named_parameters())
    places = [] if module is None else [(each._parameters, dict(each._parameters)) for each in module.modules()]
    for table, before in places:
        table.update({key: parameters[name] for key, x in before.items() for name in parameters if own[name] is x})  # type: ignore[misc]
    try:
        yield
    finally:
        for table, before in places:
            table.update(before)


class _Capture:
    def __init__(self, kernel: Callable[..., Any], path: Path, saved: Callable[[Path], None]) -> None:
        self.kernel, self.module, self.done = kernel, owner_of(kernel), False
        self._path, self._saved = path, saved

    def parameters(self) -> dict[str, Tensor]:
        return {} if self.module is None else {n: p for n, p in self.module.named_parameters() if p.requires_grad}

    def run(self, args: Any, kwargs: Any, parameters: dict[str, Tensor]) -> Any:
        with _reading(self.module, parameters):
            return self.kernel(*args, **kwargs)

    def eagerly(self, args: Any, kwargs: Any) -> Any:
        """It saves no tensor for the backward, so checkpointing sees the same graph before and after a dump."""
        call, parameters = Call.beginning(args, kwargs), self.parameters()

        def keep_cotangent(i: int, x: Tensor) -> None:
            call.cotangents[i] = x.clone()

        def check(table: dict[Any, Tensor], key: Any, x: Tensor) -> None:
            if not self.done and not is_finite(x):
                table[key] = x
                self.check_gradients(call)

        args, kwargs = tapped((args, kwargs), tensors_in((args, kwargs)), functools.partial(check, call.gradients))
        names = list(parameters)
        parameters = tapped(
            parameters, [*parameters.values()], lambda i, x: check(call.parameter_gradients, names[i], x)
        )
        result = self.run(args, kwargs, parameters)
        call.outputs = copied(outputs_of(result))
        self.check_outputs(call)
        return tapped(result, outputs_of(result), keep_cotangent)

    def check_outputs(self, call: Call) -> None:
        ends = (map(float, extremes(x)) for x in floats_in(call.outputs) if not self.done)
        if any(not (high < torch.inf and (low > -torch.inf or high == 0)) for low, high in ends):  # 0 and -inf: a mask
            self._save("An output", "forward", call)

    def check_gradients(self, call: Call) -> None:
        if not (self.done or is_finite((call.gradients, call.parameter_gradients)) or self._is_overflow(call)):
            self._save("A gradient", "backward", call)

    def _is_overflow(self, call: Call) -> bool:
        """Whether GradScaler's scale explains it. Then the scaler skips the step, and lowers the scale."""
        if (scale := loss_scale() or 1) <= 1:
            return False

        def unscaled() -> Call:
            with contextlib.nullcontext() if self.module is None else standing_in(self.module, apart) as parameters:
                return repeat(self.kernel, call.with_cotangents(call.cotangents, scale), parameters)

        return not is_finite(call.cotangents) or not has_nan(aside(unscaled).results)

    def _save(self, what: str, phase: Phase, call: Call) -> None:
        self.done, rank = True, own_rank()
        wanted = self._path if rank is None else self._path.with_stem(f"{self._path.stem}-rank{rank}")
        entries = entries_of(self.kernel, call, Origin(phase, code_name(self.kernel)), op_of(self.kernel))
        try:
            self._saved(path := save_as_new(wanted, entries))
        except (OSError, RuntimeError) as error:  # A full disk must not end the training run as well.
            warnings.warn(f"{what} is not finite, and {wanted} could not be written: {error}", stacklevel=5)
        else:
            warnings.warn(f"{what} is not finite. To learn why, run: {replay_command(path, entries)}", stacklevel=5)


def capture(kernel: Callable[..., Any], path: str | Path) -> Callable[..., Any]:
    """`kernel`, a function or a module, which now saves its call the first time that a result is NaN or infinite.

    Until then, each call copies its inputs and waits for the GPU. The run goes on afterwards, and an existing file is
    never overwritten: the wrapper's `saved` attribute has the path that was used.
    """
    check_writable(path)
    if not callable(kernel):
        raise TypeError(f"kernel: expected a function or a module, got {type(kernel).__name__}")
    state = _Capture(kernel, Path(path), lambda used: setattr(wrapped, "saved", used))
    key = in_graph.register(state)

    @functools.wraps(kernel, updated=() if isinstance(kernel, nn.Module) else functools.WRAPPER_UPDATES)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return in_graph.checked_call(state, key, args, kwargs)
        return kernel(*args, **kwargs) if state.done else state.eagerly(args, kwargs)

    wrapped.saved = None  # type: ignore[attr-defined]
    return wrapped
