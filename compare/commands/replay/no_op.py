"""A captured call with no op, and so no reference: its tensors' statistics, and the user's code run in more digits."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...dumps.calls import Call, RandomState
from ...dumps.finiteness import floats_in, has_nan_or_plus_infinity, is_finite
from ...dumps.origin import GRADIENTS, ORIGIN, STATE, Origin
from ...dumps.rerunning import rerun, standing_in
from ...dumps.tree import by_path, map_tensors, tensors_in
from ...errors import BadInput, describe
from ...result import Table
from .places import places
from .work import Work

Run = Callable[[torch.dtype | None], dict[str, Tensor]]  # in that dtype, or as it was saved: the results by name
_AS_SAVED = "as saved"


def _tensors(values: Mapping[str, Any], names: list[str]) -> dict[str, Tensor]:
    inside = (path for path in values if any(f"{path}.".startswith(f"{name}.") for name in names))
    return {path: values[path] for path in inside if isinstance(values[path], Tensor)}


def _in_and_out(values: Mapping[str, Any], origin: Origin) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    if origin.phase == "step":
        return _tensors(values, ["grad", "param", "state"]), _tensors(values, ["new_param", "new_state"])
    came_out = [*origin.outputs, *(f"d{path}" for path in origin.differentiable), GRADIENTS]
    return _tensors(values, [*origin.positional, *origin.keywords, STATE, *origin.cotangents]), _tensors(
        values, came_out
    )


def _statistics(title: str, tensors: Mapping[str, Tensor]) -> Table:
    rows = []
    for name, x in tensors.items():
        values = (x.to_dense() if x.is_sparse else x).double().flatten()
        finite = values[values.isfinite()]
        figures = (finite.min(), finite.max(), finite.mean(), finite.std(correction=0)) if len(finite) else ()
        counts = [int(mask.count_nonzero()) for mask in (values.isnan(), values.isinf(), values == 0)]
        rows.append(
            [name, str(x.dtype), str(list(x.shape)), *counts, *(map(float, figures) if figures else [None] * 4)]
        )
    columns = ["tensor", "dtype", "shape", "NaN", "infinite", "zeros", "min", "max", "mean", "deviation"]
    return Table(
        f"{title}, with the range of the finite values", columns, sorted(rows, key=lambda row: not sum(row[3:5]))
    )


def _spoiled(tensors: Mapping[str, Tensor], is_spoiled: Callable[[Tensor], bool]) -> str:
    masks = {name: ~floats_in(x)[0].double().isfinite() for name, x in tensors.items() if is_spoiled(x)}
    said = [
        f"{name} has {int(x.count_nonzero()):,} NaN or infinite value(s) ({places(x, None)})"
        for name, x in masks.items()
    ]
    return ", and ".join(said[:3]) + f", and {len(said) - 3} more tensors have some" * (len(said) > 3)


def _moved(data: Any, device: str, dtype: torch.dtype | None) -> Any:
    return map_tensors(lambda x: x.to(device, dtype if dtype and x.is_floating_point() else x.dtype, copy=True), data)


def _step(kernel: Any, values: Mapping[str, Any], device: str, dtype: torch.dtype | None) -> dict[str, Tensor]:
    param, grad, state, options = _moved(
        [values[name] for name in ("param", "grad", "state", "options")], device, dtype
    )
    optimizer = kernel([param := nn.Parameter(param)], **{name: options[name] for name in ("lr",) if name in options})
    optimizer.param_groups[0].update(options | {name: None for name in ("fused", "foreach") if name in options})
    param.grad, optimizer.state[param] = grad, state
    optimizer.step()
    return {"new_param": param.detach()}


def _module(kernel: Any, origin: Origin, state: Mapping[str, Tensor]) -> nn.Module:
    """`kernel` is the module, the whole model, or something that makes either from no arguments."""
    try:
        made = kernel if isinstance(kernel, nn.Module) else kernel()
    except Exception as error:
        raise BadInput(f"--kernel: expected a module, or a function that makes one ({describe(error)})") from error
    if not isinstance(made, nn.Module):
        raise BadInput(f"--kernel: expected it to make a module, got a {type(made).__name__}")
    inside, name = dict(made.named_modules()), origin.module or ""
    for module in filter(lambda x: x is not None, (inside.get(name), inside.get(name.removeprefix("module.")), made)):
        assert module is not None
        own = {key: x.shape for key, x in (*module.named_parameters(), *module.named_buffers())}
        if not state or own == {key: x.shape for key, x in state.items()}:
            return module
    odd = next(key for key in (*state, *own) if key not in state or own.get(key) != state[key].shape)
    raise BadInput(f"--kernel: this {type(made).__name__} is not the dump's {origin.code}: they differ in {odd}")


def _call(
    kernel: Any, values: Mapping[str, Any], origin: Origin, device: str, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    arguments = _moved({name: values[name] for name in (*origin.positional, *origin.keywords)}, device, dtype)
    paths = {id(x): path for path, x in by_path(arguments).items() if isinstance(x, Tensor)}
    map_tensors(lambda x: x.requires_grad_(paths[id(x)] in origin.differentiable), arguments)
    order = [paths[id(x)] for x in tensors_in(arguments)]
    random = values.get(f"{ORIGIN}.random")
    autocast = {"torch.bfloat16": torch.bfloat16, "torch.float16": torch.float16}.get(str(values.get("autocast")))
    call = Call(
        tuple(arguments[name] for name in origin.positional),
        {name.removeprefix("inputs."): arguments[name] for name in origin.keywords},
        RandomState(random["cpu"], random["cuda"] if device == "cuda" else None) if random else None,
        {device: autocast} if autocast and not dtype else {},
        cotangents={i: values[name] for i, name in enumerate(origin.cotangents) if name in values},
    )

    def saved(name: str, x: Tensor) -> Tensor:
        return _moved(values.get(STATE, {}).get(name, x.detach()), device, dtype).requires_grad_(x.requires_grad)

    with standing_in(kernel, saved) if isinstance(kernel, nn.Module) else contextlib.nullcontext() as parameters:
        if isinstance(kernel, nn.Module):
            kernel.train(origin.training)
        call = rerun(kernel, call, parameters)
    outputs = {f"outputs.{i}" if i else "output": x for i, x in enumerate(call.outputs) if x is not None}
    gradients = {f"{GRADIENTS}.{name}": x for name, x in call.parameter_gradients.items()}
    return outputs | {f"d{order[i]}": x for i, x in call.gradients.items()} | gradients


def _runner(kernel: Any, values: Mapping[str, Any], origin: Origin, device: str) -> Run:
    if origin.phase == "step":
        if missing := [name for name in ("param", "grad", "state") if name not in values]:
            raise BadInput(f"--kernel: the step cannot be repeated, since the dump has no {missing[0]}")
        return functools.partial(_step, kernel, values, device)
    if origin.module is not None or STATE in values or inspect.isclass(kernel):
        kernel = _module(kernel, origin, values.get(STATE, {}))
    return functools.partial(_call, kernel, values, origin, device)


def _rerun(run: Run, work: Work) -> dict[str, bool]:
    """Whether every result is finite, for each precision in which the code runs."""
    finite, rows = {}, []
    for name, dtype in ((_AS_SAVED, None), ("fp32", torch.float32), ("fp64", torch.float64)):
        work.now(f"running the code {'in ' * bool(dtype)}{name}")
        try:
            results = run(dtype)
        except Exception as error:
            work.notes.append(f"The code did not run {'in ' * bool(dtype)}{name}: {describe(error)}")
            continue
        bad = [key for key, x in results.items() if not is_finite(x)]
        peaks = (float(x.double().nan_to_num(0, 0, 0).abs().max()) for x in floats_in(results))
        rows.append([name, ", ".join(bad[:6]) or "none", max(peaks, default=None)])
        finite[name] = not bad
    work.tables.insert(
        0, Table("The code, run again", ["precision", "results that are not finite", "largest finite value"], rows)
    )
    return finite


def diagnose_call(values: Mapping[str, Any], origin: Origin, kernel: Any, device: str, work: Work) -> tuple[str, str]:
    """The diagnosis, and its sentence."""
    went_in, came_out = _in_and_out(values, origin)
    work.tables += [_statistics("What went in", went_in), *[_statistics("What came out", came_out)] * bool(came_out)]
    run = None if kernel is None else _runner(kernel, values, origin, device)
    given = {name: x for name, x in went_in.items() if name not in origin.cotangents}
    if bad := _spoiled(given, has_nan_or_plus_infinity) or _spoiled(
        _tensors(went_in, origin.cotangents), lambda x: not is_finite(x)
    ):
        return "bad_input", f"The input is bad before the code runs: {bad}."
    spoiled = _spoiled(came_out, lambda x: not is_finite(x))
    seen = f"The inputs are clean, and {spoiled or 'the bad value showed only in the training run'}."
    if not (finite := _rerun(run, work) if run else {}):
        what = (
            "optimizer's class"
            if origin.phase == "step"
            else "function"
            if origin.module is None
            else "module or model"
        )
        return "not_finite", seen + f" To rerun it in fp32 and fp64, name the {what}: --kernel MODULE:NAME." * (
            run is None
        )
    if finite.get(_AS_SAVED):
        return (
            "recorded_output_wrong",
            f"{seen} The same call is finite here: look for a race, or for what differs here.",
        )
    if enough := next((name for name in ("fp32", "fp64") if finite.get(name)), None):
        return (
            "dtype_overflow",
            f"{seen} It is finite in {enough}, so a value on the way is past its dtype's range or digits.",
        )
    if "fp64" in finite:
        return "unstable_math", f"{seen} It is not finite in fp64 either, so no precision helps."
    return "not_finite", f"{seen} It repeats, and the code does not run in fp64."
