"""Replaying one PSGD-QUAD step from a parameter, its gradient and its saved state, as an op of plain tensors."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import jax_ref
from torch_impl import PSGDQuad, interpreter
from torch_impl.psgd_quad import draws as shipped
from torch_impl.psgd_quad.options import check_options
from torch_impl.psgd_quad.state import check_saved, factor_count, fourth_moment, initial_state

from ...declare import Findings, Inputs, Op, Replay
from ...dumps.entries import Entries
from ...errors import BadInput
from ...result import Table
from .twin import STEPPER, reference, state_names

_OPTIONS = inspect.signature(PSGDQuad).parameters
_DEFAULTS = {name: p.default for name, p in _OPTIONS.items() if name not in ("params", "maximize")}
_FLAGS = ("update_preconditioner_first", "whiten_grad")


def _options(x: Mapping[str, Any]) -> dict[str, Any]:
    """The step always fits the preconditioner, and with p = 0 and lr = 1 the new parameter is minus the update."""
    fixed = {"lr": 1.0, "weight_decay": 0.0, "preconditioner_update_probability": 1.0}
    return {name: x.get(f"options.{name}", default) for name, default in _DEFAULTS.items()} | fixed


def _kernel(optimizer: Callable[..., Any], param: Tensor, grad: Tensor, **x: Any) -> tuple[Tensor, ...]:
    p = torch.zeros_like(param)
    p.grad, made = grad.clone(), optimizer([p], **_options(x))
    if optimizer is not PSGDQuad:  # A subclass may make state of its own in its first step, and need it afterwards.
        made.step()
        p.zero_()
        made.param_groups[0]["step"] = 0
    made.state[p].update({"step": x["step"]} | {name: x[name].clone() for name in state_names(p)})
    made.step()
    return -p, *(made.state[p][name] for name in state_names(p))


def _reference(dtype: torch.dtype, param: Any, grad: Any, *, marks: Any = jax_ref.EXACT, **x: Any) -> tuple[Any, ...]:
    options, names = _options(x), state_names(param)
    probes = tuple(x.get(f"probe{axis}") for axis in range(factor_count(param)))
    draws = jax_ref.PSGDDraws(True, shipped.balance_coin(options["seed"], 0, 0), x["noise"], probes)  # type: ignore[arg-type]
    state = {"step": float(x["step"])} | {name: x[name] for name in names}
    new, state = reference(0 * param, grad, state, draws, STEPPER.settings(options, 1.0, dtype), marks)
    return -new, *(state[name] for name in names)


def _saved(entries: Entries) -> tuple[Entries, dict[str, Any]]:
    """Where to find the state, and the options of a whole `state_dict` if that is what was saved."""
    holder, groups = entries.raw("state"), entries.raw("param_groups")
    if not (isinstance(holder, Mapping) and isinstance(groups, list)):
        return Entries(holder) if isinstance(holder, Mapping) else entries, {}
    index = entries.scalars(["index"], float).get("index", next(iter(holder)) if len(holder) == 1 else None)
    if index not in holder:
        raise BadInput(f"it holds the state of parameters {list(holder)[:20]}: choose one with --set index=N")
    return Entries(holder[index]), next((group for group in groups if index in group["params"]), {})


def _axes(param: Tensor, state: Mapping[str, Tensor]) -> dict[str, tuple[str, ...]]:
    whole = tuple(f"axis{i}" for i in range(param.ndim))
    axes = dict.fromkeys(("param", "grad", "momentum", "noise", "update", "new_momentum"), whole)
    for factor, axis in enumerate(axis for axis, n in zip(whole, param.shape, strict=True) if n != 1):
        axes[f"Q{factor}"] = (axis,) * state[f"Q{factor}"].ndim
        axes |= {f"probe{factor}": ("probe", axis)} if state[f"Q{factor}"].ndim == 2 else {}
    return axes


def _reads(x: Inputs) -> dict[str, Tensor]:
    """A fresh state is no input: if its automatic scale is infinite, that is the maths' doing."""
    return {name: x["grad"].new_zeros((), dtype=torch.bool) for name in state_names(x["param"]) if x["fresh"]}


def _arguments(op: Op, entries: Entries) -> tuple[Op, Inputs]:
    param = entries.tensor("param")
    grad, (saved, group) = entries.tensor("grad", param.dtype), _saved(entries)
    if not param.is_floating_point() or (grad.shape, grad.dtype) != (param.shape, param.dtype) or not param.numel():
        raise BadInput(f"grad: expected floats in the shape of param, {list(param.shape)}, got {list(grad.shape)}")
    if param.dtype == torch.float16:
        raise BadInput("param: PSGDQuad takes fp32 or bf16, since fp16 lacks the range for the preconditioner")
    if entries.scalars(["maximize"], bool).get("maximize", group.get("maximize")):
        grad = -grad
        entries.note("grad was negated, since maximize is set")
    options = _DEFAULTS | {name: group[name] for name in _DEFAULTS if name in group}
    for name in _DEFAULTS:
        key = f"options.{name}" if name == "momentum" and not isinstance(entries.raw(name), int | float) else name
        if name in ("seed", "grad_clip_max_amps") and key in entries:
            value = entries.raw(key)
            options[name] = value.tolist() if isinstance(value, Tensor) else value
        elif found := entries.scalars([key], bool if name in _FLAGS else float):
            options[name] = found[key]
    if entries.is_none("preconditioner_init_scale"):
        options["preconditioner_init_scale"] = None
    check_options(options)
    options["grad_clip_max_amps"] = tuple(options["grad_clip_max_amps"])

    primed = options["preconditioner_init_scale"] is None and saved.scalars(["step"], float).get("step") == 0
    if "Q0" in saved and not primed:
        state = {
            name: saved.tensor(name, torch.float64 if name[0] == "L" else param.dtype) for name in state_names(param)
        }
        if "step" not in saved:
            raise BadInput("the state has no step, which sets the momentum's warm-up: add --set step=N")
        check_saved(param, state | {"step": 0}, 0)
        step = int(saved.scalars(["step"], float)["step"])
    else:
        scale = options["preconditioner_init_scale"] or (fourth_moment([grad]) + options["damping"] ** 4) ** (-1 / 8)
        state = initial_state(param, scale, options["preconditioner_max_size"], options["preconditioner_max_skew"])
        step = state.pop("step")  # type: ignore[assignment]
        entries.note("The dump has no Q0 that has been given a scale, so the step starts from a fresh state.")

    device = "cpu" if interpreter.is_active() else "cuda"
    key_ = shipped.Key(options["seed"], 0, torch.zeros(1, dtype=torch.int32, device=device))
    draws = {
        f"probe{name[1:]}": shipped.probe(key_, int(name[1:]), len(Q))[0]
        for name, Q in state.items()
        if name[0] == "Q" and Q.ndim == 2
    }
    draws["noise"] = shipped.noise(key_, tuple(param.shape))[0]
    names = state_names(param)
    step_op = Op(
        op.name,
        cases=[],
        kernel=functools.partial(_kernel, PSGDQuad),
        reference=functools.partial(_reference, param.dtype),
        outputs=("update", *(f"new_{name}" for name in names)),
        output_dtypes={f"new_{name}": torch.float64 for name in names if name[0] == "L"},
        replay=op.replay,
        own_kernel=True,
        fully_marked=True,
        axes=_axes(param, state),
    )
    return step_op, {
        "param": param,
        "grad": grad,
        "step": step,
        "fresh": "Q0" not in saved or primed,
        **state,
        **draws,
        **{f"options.{n}": x for n, x in options.items()},
    }


def spectra(state: Mapping[str, Any]) -> Table:
    """The eigenvalues of each factor Q0, Q1, ... of one parameter's state."""
    rows: list[list[Any]] = []
    for name, Q in state.items():
        if name[0] == "Q" and name[1:].isdigit():
            Q = Q.double().cpu()
            kind, symmetric = "dense" if Q.ndim == 2 else "diagonal", Q.ndim < 2 or torch.equal(Q, Q.T)
            if not Q.isfinite().all():
                rows.append([name, kind, *[None] * 6, "not finite"])
                continue
            values = torch.linalg.eigvalsh((Q + Q.T) / 2) if Q.ndim == 2 else Q.flatten()
            quartiles = values.quantile(torch.linspace(0, 1, 5).double()).tolist()
            broken = ["not symmetric"] * (not symmetric) + ["not positive definite"] * (quartiles[0] <= 0)
            rows.append([name, kind, *quartiles, float(values.abs().max() / values.abs().min()), ", ".join(broken)])
    return Table(
        "The spectrum of each Q", ["factor", "kind", "min", "25%", "median", "75%", "max", "condition", "flaws"], rows
    )


def _adapt(optimizer: Callable[..., Any]) -> Callable[..., Any]:
    if not (isinstance(optimizer, type) and issubclass(optimizer, PSGDQuad)):
        raise BadInput(
            "--kernel: a saved state fits only a subclass of PSGDQuad. For others, use `kerntwin run psgd_quad`."
        )
    return functools.partial(_kernel, optimizer)


REPLAY = Replay(
    needs=("param", "grad"),
    arguments=_arguments,
    investigate=lambda x, evidence: Findings(tables=[spectra(x)]),
    reads=_reads,
    adapt=_adapt,
    shrinks=tuple(f"axis{i}" for i in range(8)),
    shortest=2,  # An axis of size 1 has no factor.
)
