"""Replaying one PSGD-QUAD step from a parameter, its gradient and its saved state, as an op of plain tensors.

That op's inputs are the parameter, its gradient, its state, the draws, and `options.NAME` for each option.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from jax import Array
from torch import Tensor

import jax_ref
from torch_impl import PSGDQuad, interpreter
from torch_impl.psgd_quad import draws as ours
from torch_impl.psgd_quad.options import check_options
from torch_impl.psgd_quad.state import check_saved, entry_dtype, factor_count, fourth_moment, initial_state

from ...budget.stepping.reference import machine_constants
from ...declare import BaseOp, Findings, Inputs, Kernel, Op, Replay
from ...declare.optimizer import Options
from ...dumps.entries import Entries
from ...errors import BadInput
from ..psgd_replay import spectra
from .reference import reference, state_names

_DEFAULTS = {
    name: argument.default
    for name, argument in inspect.signature(PSGDQuad).parameters.items()
    if name not in ("params", "maximize")
}
_FLAGS = ("update_preconditioner_first", "whiten_grad")
# The step always fits the preconditioner. From a parameter of zeros and with these options, it gives minus the update.
_FIXED_OPTIONS = {"lr": 1.0, "weight_decay": 0.0, "preconditioner_update_probability": 1.0}


def _options_among(inputs: Inputs) -> Options:
    return {name: inputs.get(f"options.{name}", default) for name, default in _DEFAULTS.items()} | _FIXED_OPTIONS


def _kernel(constructor: type[PSGDQuad], param: Tensor, grad: Tensor, **inputs: Any) -> tuple[Tensor, ...]:
    moved = torch.zeros_like(param)
    moved.grad = grad.clone()
    optimizer, names = constructor([moved], **_options_among(inputs)), state_names(param)
    if constructor is not PSGDQuad:  # A subclass may make state of its own in its first step, and need it afterwards.
        optimizer.step()
        moved.zero_()
        optimizer.param_groups[0]["step"] = 0
    optimizer.state[moved].update({"step": inputs["step"]} | {name: inputs[name].clone() for name in names})
    optimizer.step()
    return -moved, *(optimizer.state[moved][name] for name in names)


def _reference(
    dtype: torch.dtype, param: Any, grad: Array, *, marks: jax_ref.Marks = jax_ref.EXACT, **inputs: Any
) -> tuple[Array, ...]:
    options, names = _options_among(inputs), state_names(param)
    probes = tuple(inputs.get(f"probe{axis}") for axis in range(factor_count(param)))
    draws = jax_ref.PSGDDraws(True, ours.balance_coin(options.pop("seed"), 0, 0), inputs["noise"], probes)
    state = {"step": float(inputs["step"])} | {name: inputs[name] for name in names}
    _, update = reference(**(options | machine_constants(dtype)), marks=marks, matmul_marks=marks)
    change, new_state = update(grad, state, 0 * param, draws=draws)
    return -change, *(new_state[name] for name in names)


def _saved(entries: Entries) -> tuple[Entries, Options]:
    """Find the parameter's state. If a whole `state_dict` was saved, also find the options of its group."""
    state, groups = entries.raw("state"), entries.raw("param_groups")
    if not isinstance(state, Mapping):
        return entries, {}
    if not isinstance(groups, list):
        return Entries(state), {}
    index = entries.scalars(["index"], float).get("index", next(iter(state)) if len(state) == 1 else None)
    if index not in state:
        raise BadInput(f"it holds the state of parameters {list(state)[:20]}: choose one with --set index=N")
    return Entries(state[index]), next((group for group in groups if index in group["params"]), {})


def _param_and_grad(entries: Entries) -> tuple[Tensor, Tensor]:
    param = entries.tensor("param")
    grad = entries.tensor("grad", param.dtype)
    if not param.is_floating_point() or (grad.shape, grad.dtype) != (param.shape, param.dtype) or not param.numel():
        raise BadInput(f"grad: expected floats in the shape of param, {list(param.shape)}, got {list(grad.shape)}")
    if param.dtype == torch.float16:
        raise BadInput("param: PSGDQuad takes fp32 or bf16, since fp16 lacks the range for the preconditioner")
    return param, grad


def _factor_dtype(saved: Entries, param: Tensor) -> torch.dtype | None:
    """A state that was saved without its group still shows that its factors were narrower than its parameter."""
    Q = saved.raw("Q0")
    return torch.bfloat16 if isinstance(Q, Tensor) and Q.dtype == torch.bfloat16 != param.dtype else None


def _saved_options(entries: Entries, group: Options, saved: Entries, param: Tensor) -> Options:
    """Each option comes from an entry of its own, or else from the saved group, or else has its default."""
    options = _DEFAULTS | {name: group[name] for name in _DEFAULTS if name in group}
    for name in _DEFAULTS:
        key = name
        if name == "momentum" and not isinstance(entries.raw(name), int | float):  # The state has that name too.
            key = "options.momentum"
        if name in ("seed", "grad_clip_max_amps") and key in entries:
            value = entries.raw(key)
            options[name] = value.tolist() if isinstance(value, Tensor) else value
        elif name == "preconditioner_dtype":
            options[name] = options[name] or _factor_dtype(saved, param)
        elif found := entries.scalars([key], bool if name in _FLAGS else float):
            options[name] = found[key]
    if entries.is_none("preconditioner_init_scale"):
        options["preconditioner_init_scale"] = None
    check_options(options)
    return options | {"grad_clip_max_amps": tuple(options["grad_clip_max_amps"])}


def _state_dtypes(param: Tensor, options: Options) -> dict[str, torch.dtype]:
    return {name: entry_dtype(param, options, name) for name in state_names(param)}


def _saved_state(saved: Entries, param: Tensor, options: Options) -> tuple[dict[str, Tensor], int]:
    """The state's tensors, and its step."""
    state = {name: saved.tensor(name, dtype) for name, dtype in _state_dtypes(param, options).items()}
    if "step" not in saved:
        raise BadInput("the state has no step, which sets the momentum's warm-up: add --set step=N")
    check_saved(param, state | {"step": 0}, 0)
    return state, int(saved.scalars(["step"], float)["step"])


def _fresh_state(param: Tensor, grad: Tensor, options: Options) -> dict[str, Tensor]:
    scale = options["preconditioner_init_scale"] or (fourth_moment([grad]) + options["damping"] ** 4) ** (-1 / 8)
    limits = options["preconditioner_max_size"], options["preconditioner_max_skew"]
    state = initial_state(param, scale, *limits, options["preconditioner_dtype"])
    return {name: x for name, x in state.items() if name != "step"}


def _draws(param: Tensor, state: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """What our optimizer draws for its first parameter in its first step."""
    device = "cpu" if interpreter.is_active() else "cuda"
    key = ours.Key(seed, 0, torch.zeros(1, dtype=torch.int32, device=device))
    draws = {}
    for axis in range(factor_count(param)):
        if (Q := state[f"Q{axis}"]).ndim == 2:
            draws[f"probe{axis}"] = ours.probe(key, axis, len(Q))[0]
    return draws | {"noise": ours.noise(key, tuple(param.shape))[0]}


def _axes(param: Tensor, state: Mapping[str, Tensor]) -> dict[str, tuple[str, ...]]:
    of_param = tuple(f"axis{i}" for i in range(param.ndim))
    axes = dict.fromkeys(("param", "grad", "momentum", "noise", "update", "new_momentum"), of_param)
    with_factors = [axis for axis, size in zip(of_param, param.shape, strict=True) if size != 1]
    for factor, axis in enumerate(with_factors):
        axes[f"Q{factor}"] = (axis,) * state[f"Q{factor}"].ndim
        if state[f"Q{factor}"].ndim == 2:
            axes[f"probe{factor}"] = ("probe", axis)
    return axes


def _arguments(op: BaseOp, entries: Entries) -> tuple[Op, Inputs]:
    """Make the op of one step, and its inputs, from a dump's entries."""
    param, grad = _param_and_grad(entries)
    saved, group = _saved(entries)
    if entries.scalars(["maximize"], bool).get("maximize", group.get("maximize")):
        grad = -grad
        entries.note("grad was negated, since maximize is set")
    options = _saved_options(entries, group, saved, param)

    awaits_its_scale = options["preconditioner_init_scale"] is None and saved.scalars(["step"], float).get("step") == 0
    fresh = "Q0" not in saved or awaits_its_scale
    if fresh:
        state, step = _fresh_state(param, grad, options), 0
        entries.note("The dump has no Q0 that has been given a scale, so the step starts from a fresh state.")
    else:
        state, step = _saved_state(saved, param, options)

    names = state_names(param)
    step_op = Op(
        op.name,
        kernel=functools.partial(_kernel, PSGDQuad),
        reference=functools.partial(_reference, param.dtype),
        cases=[],
        outputs=("update", *(f"new_{name}" for name in names)),
        output_dtypes={"update": param.dtype}
        | {f"new_{name}": dtype for name, dtype in _state_dtypes(param, options).items()},
        replay=op.replay,
        own_kernel=True,
        fully_marked=True,
        axes=_axes(param, state),
    )
    inputs: Inputs = {"param": param, "grad": grad, "step": step, "fresh": fresh, **state}
    if state["Q0"].itemsize < param.itemsize:  # The first float sets the dtype whose rounding the budget allows.
        inputs = {"Q0": state["Q0"]} | inputs
    inputs |= _draws(param, state, options["seed"])
    return step_op, inputs | {f"options.{name}": x for name, x in options.items()}


def _reads(inputs: Inputs) -> dict[str, Tensor]:
    """A fresh state does not count as an input. If its automatic scale is infinite, that is the maths' doing."""
    if not inputs["fresh"]:
        return {}
    return {name: inputs["grad"].new_zeros((), dtype=torch.bool) for name in state_names(inputs["param"])}


def _adapt(constructor: object) -> Kernel:
    if not (isinstance(constructor, type) and issubclass(constructor, PSGDQuad)):
        raise BadInput(
            "--kernel: a saved state fits only a subclass of PSGDQuad. For others, use `kerntwin run psgd_quad`."
        )
    return functools.partial(_kernel, constructor)


REPLAY = Replay(
    needs=("param", "grad"),
    arguments=_arguments,
    investigate=lambda inputs, evidence: Findings(tables=[spectra(inputs)]),
    reads=_reads,
    adapt=_adapt,
    shrinks=tuple(f"axis{i}" for i in range(8)),
    shortest=2,  # An axis of size 1 has no factor.
)
