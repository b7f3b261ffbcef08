"""Running the user's code again on a dump from `capture` or `watch`, as it was saved or in another dtype."""

import contextlib
import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...declare import Kernel, tree
from ...declare.slots import gradient_label
from ...dumps.arguments import arguments_in
from ...dumps.calls import Call, RandomState
from ...dumps.entries import AUTOCAST_DTYPES
from ...dumps.origin import GRADIENTS, ORIGIN, STATE, Origin
from ...dumps.paths import Values, by_path
from ...dumps.rerunning import rerun, standing_in
from ...dumps.tensors import Data, map_tensors, tensors_in
from ...errors import BadInput, describe

Runner = Callable[[torch.dtype | None], dict[str, Tensor]]  # from a dtype, or None for the saved ones, to the results


def runner_of(code: Kernel, values: Values, origin: Origin, device: str) -> Runner:
    """`code` is what --kernel names: a function, a module or its maker, or an optimizer's class."""
    if origin.phase == "step":
        if missing := [name for name in ("param", "grad", "state") if name not in values]:
            raise BadInput(f"--kernel: the step cannot be repeated, since the dump has no {missing[0]}")
        return functools.partial(_run_step, code, values, device)
    if origin.module is not None or STATE in values or inspect.isclass(code):
        code = find_module(code, origin, values.get(STATE, {}))
    return functools.partial(_run_call, code, values, origin, device)


def _converted(data: Data, device: str, dtype: torch.dtype | None) -> Data:
    return map_tensors(lambda x: x.to(device, dtype if dtype and x.is_floating_point() else x.dtype, copy=True), data)


def _run_step(optimizer_class: Kernel, values: Values, device: str, dtype: torch.dtype | None) -> dict[str, Tensor]:
    saved = _converted({name: values[name] for name in ("param", "grad", "state", "options")}, device, dtype)
    parameter, options = nn.Parameter(saved["param"]), saved["options"]
    optimizer = optimizer_class([parameter], **({"lr": options["lr"]} if "lr" in options else {}))
    # The fused and foreach paths do not take every device and dtype.
    optimizer.param_groups[0].update(options | {name: None for name in ("fused", "foreach") if name in options})
    parameter.grad, optimizer.state[parameter] = saved["grad"], saved["state"]
    optimizer.step()
    return {"new_param": parameter.detach()}


def find_module(code: Kernel, origin: Origin, state: Values) -> nn.Module:
    """Find the dump's module in `code`, which is that module, the whole model, or something that makes either."""
    try:
        made = code if isinstance(code, nn.Module) else code()
    except Exception as error:
        raise BadInput(f"--kernel: expected a module, or a function that makes one ({describe(error)})") from error
    if not isinstance(made, nn.Module):
        raise BadInput(f"--kernel: expected it to make a module, got a {type(made).__name__}")
    modules, name = dict(made.named_modules()), origin.module or ""
    saved_shapes = {key: x.shape for key, x in state.items()}
    for module in (modules.get(name, made), modules.get(name.removeprefix("module."), made), made):  # DDP's prefix
        shapes = {key: x.shape for key, x in (*module.named_parameters(), *module.named_buffers())}
        if not state or shapes == saved_shapes:
            return module
    odd = next(key for key in (*saved_shapes, *shapes) if saved_shapes.get(key) != shapes.get(key))
    raise BadInput(f"--kernel: this {type(made).__name__} is not the dump's {origin.code}: they differ in {odd}")


def _run_call(
    code: Kernel, values: Values, origin: Origin, device: str, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    stored = _converted({name: values[name] for name in (*origin.positional, *origin.keywords)}, device, dtype)
    paths = {id(x): path for path, x in by_path(stored).items() if isinstance(x, Tensor)}
    arguments = arguments_in(stored, origin, [type(code) if isinstance(code, nn.Module) else code])
    random, autocast = values.get(f"{ORIGIN}.random"), AUTOCAST_DTYPES.get(str(values.get("autocast")))
    call = Call(
        *arguments,
        RandomState(random["cpu"], random["cuda"] if device == "cuda" else None) if random else None,
        {device: autocast} if autocast and not dtype else {},
        cotangents={position: values[name] for position, name in enumerate(origin.cotangents) if name in values},
    )

    def saved_state(name: str, x: Tensor) -> Tensor:
        return _converted(values.get(STATE, {}).get(name, x.detach()), device, dtype).requires_grad_(x.requires_grad)

    with standing_in(code, saved_state) if isinstance(code, nn.Module) else contextlib.nullcontext() as parameters:
        if isinstance(code, nn.Module):
            code.train(origin.training)
        call = rerun(code, call, parameters)
    names, inputs = dict(enumerate(origin.outputs)), tensors_in(arguments)
    results = {names.get(i, f"outputs.{i}" if i else "output"): x for i, x in enumerate(call.outputs) if x is not None}
    results |= {gradient_label(paths[id(inputs[position])]): x for position, x in call.gradients.items()}
    return results | {tree.joined(GRADIENTS, name): x for name, x in call.parameter_gradients.items()}
