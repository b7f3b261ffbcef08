"""Judging a whole model, for `verify_model` and `kerntwin model`."""

import contextlib
import dataclasses
import functools
import inspect
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

from ..budget.bridge import to_torch
from ..declare import tree
from ..dumps.arguments import read_call
from ..dumps.calls import random_streams_kept
from ..dumps.rerunning import standing_in
from ..errors import BadInput, CannotJudge, describe
from ..files import check_writable
from ..harness import patches
from ..harness.device import require_backends, require_dtype
from ..harness.machine import describe_machine
from ..models import decoding
from ..models.calls import Batch, Observed
from ..models.cotangents import Cotangents
from ..models.dumping import save_call
from ..models.findings import THE_MODEL, Cut, Finding
from ..models.in_jax import JaxSide, is_jax_model
from ..models.in_jax.structure import is_array
from ..models.in_torch import TorchSide
from ..models.masks import tokens_that_are_read
from ..models.names import Names, renaming, without_wrappers
from ..models.parts import Side
from ..models.reporting import as_report
from ..models.session import Session
from ..models.values import places
from ..report.progress import Progress
from ..result import Report

_MOST_DUMPS = 16
_MOST_BYTES_UNASKED = 2**28  # of a module's weights, for a dump in a temporary folder


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `verify_model`."""

    model: object
    reference: object
    args: Sequence[object] | Tensor | str | Path
    kwargs: Mapping[str, object] | None = None
    backward: bool = False
    names: Names | None = None
    mask: Tensor | None = None
    decode: decoding.Decode | None = None
    tf32: bool | None = None
    dumps: str | Path | None = None
    seed: int = 0

    @classmethod
    def from_users_code(cls, spec: str, found: Any, overrides: Mapping[str, Any]) -> "ModelRequest":
        """`found` is those arguments as a tuple or a dict, or a function that returns them."""
        given = found() if inspect.isfunction(found) or isinstance(found, functools.partial) else found
        names = [field.name for field in dataclasses.fields(cls)]
        if isinstance(given, tuple | list) and 2 <= len(given) <= 4:
            given = dict(zip(names, given, strict=False))
        expected = "(model, reference, args), or a dict of verify_model's arguments"
        if not isinstance(given, Mapping) or "model" not in given:
            raise BadInput(f"{spec}: expected it to be or to return {expected}, got a {type(given).__name__}")
        if unknown := sorted(set(given) - set(names)):
            raise BadInput(f"{spec}: verify_model has no argument {unknown[0]!r}")
        if "args" not in (given := {"reference": None, **given, **overrides}) and "kwargs" not in given:
            raise BadInput(f"{spec} gives no batch: expected {expected}, or --batch")
        return cls(**{"args": (), **given})


def _as_side(model: object, role: str) -> Side:
    if isinstance(model, nn.Module):
        return TorchSide(model)
    if is_jax_model(model):
        return JaxSide(model)
    raise BadInput(
        f"expected the {role} to be an nn.Module, a flax NNX or equinox module, or a JAX function and its parameters "
        f"as a pair, got a {type(model).__name__}. For a plain function, use verify_call."
    )


def _device_of(tensors: Sequence[object]) -> torch.device:
    if len(gpus := {x.device for x in tensors if isinstance(x, Tensor) and x.device.type != "cpu"}) > 1:
        raise BadInput("the model and its batch lie on several devices. Judge the layers of one device at a time.")
    return next(iter(gpus), torch.device("cpu"))


def _as_batch(args: Any, kwargs: Any, model: Side, reference: Side, device: torch.device) -> Batch:
    """Return the batch in torch's tensors. One tensor stands for a tuple of it, and a dict for the keywords.

    JAX moves a batch to its weights by itself, so with JAX on either side the batch goes to the model's `device`.
    """
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    if isinstance(args, Tensor | jax.Array | np.ndarray):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise BadInput(f"args: expected a tuple of the model's arguments, got a {type(args).__name__}")
    batch, tensors = Batch(tuple(args), dict(kwargs or {})), {}
    for path, x in tree.leaves(batch).items() if JaxSide in (type(model), type(reference)) else ():
        if is_array(x):
            tensor = to_torch(jax.numpy.asarray(x), device)
            tensors[path] = tensor.long() if tensor.dtype is torch.int32 else tensor
        elif isinstance(x, Tensor) and isinstance(model, JaxSide):
            tensors[path] = x.to(device)
    return tree.replaced(batch, tensors)


@contextlib.contextmanager
def _at_the_dumps_step(path: str | Path, sides: Sequence[Side], device: torch.device) -> Iterator[Batch]:
    """Yield the dump's batch. Meanwhile each model has the weights that the dump has for it."""
    modules = [side.module for side in sides if isinstance(side, TorchSide)]
    args, kwargs, origin, state = read_call(path, device, map(type, modules))
    if origin.module not in ("", None) and not any(type(module).__name__ == origin.code for module in modules):
        raise BadInput(f"{path} holds a call of {origin.module} alone. Give that module, or use verify_call.")
    saved = {without_wrappers(name).removeprefix("module."): x for name, x in state.items()}

    def as_saved(name: str, x: Tensor) -> Tensor:
        if (value := saved.get(without_wrappers(name).removeprefix("module."))) is None or value.shape != x.shape:
            return x
        return nn.Parameter(value.to(x), x.requires_grad) if isinstance(x, nn.Parameter) else value.to(x)

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(standing_in(module, as_saved))
        yield Batch(args, kwargs)


def _observe(request: ModelRequest, model: Side, batch: Batch, tokens: Tensor | None, device: torch.device) -> Observed:
    if request.decode is None:
        return model.observe(batch, Cotangents(tokens, request.seed) if request.backward else None, device)
    if request.backward or not isinstance(model, TorchSide):
        raise BadInput("decode: it needs a model in torch, and cannot be had with backward=True")
    calls = model.observe_calls(decoding.decoding(batch, request.decode))
    note = f"The model took the tokens in {len(calls)} calls, and the reference in one."
    return Observed(decoding.joined(calls, batch), notes=(note,))


def _save_failures(
    report: Report, request: ModelRequest, model: TorchSide, cut: Cut, findings: Sequence[Finding], device: torch.device
) -> None:
    """A dump that cannot be written costs no verdict."""
    parts = {id(x): part for part, judged in cut.judged.items() for x in judged.failures if x.module == part.call.name}
    first = {x.module: x for x in reversed(findings) if id(x) in parts}
    for finding in sorted(first.values(), key=lambda x: x.order)[: _MOST_DUMPS if request.dumps else 1]:
        name = finding.module
        size = sum(x.value.nbytes for key, x in model.state().items() if not name or key.startswith(f"{name}."))
        if not request.dumps and size > _MOST_BYTES_UNASKED:
            report.run["notes"].append(f"To save the call of {name or 'the model'}, name a folder for dumps.")
            continue
        try:
            folder = Path(request.dumps or tempfile.mkdtemp(prefix="kerntwin-"))
            path = str(save_call(model, parts[id(finding)], finding, folder, device))
        except OSError as error:
            report.run["notes"].append(f"The call of {name or 'the model'} could not be saved: {describe(error)}")
            continue
        report.run.setdefault("dumps", {})[name] = path
        command = shlex.join(["kerntwin", "replay", path])
        report.rows = [
            dataclasses.replace(row, repeat=command)
            if row.status == "fail" and row.case == (name or THE_MODEL)
            else row
            for row in report.rows
        ]


def judge_model(request: ModelRequest) -> Report:
    start, model = time.monotonic(), _as_side(request.model, "model")
    reference = model if request.reference is None else _as_side(request.reference, "reference")
    rename = renaming(request.names, [*model.module_names(), *model.state()])
    weights = [stored.value for stored in model.state().values()]
    if request.dumps:
        check_writable(Path(request.dumps) / "dump.pt")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if isinstance(request.args, str | Path):
            batch = stack.enter_context(_at_the_dumps_step(request.args, [model, reference], _device_of(weights)))
        else:
            batch = _as_batch(request.args, request.kwargs, model, reference, _device_of(weights))
        device = _device_of([*weights, *(place.leaf for place in places({"batch": batch}))])
        tokens = tokens_that_are_read(batch, request.mask)
        require_backends(device.type)
        if why := require_dtype(device.type, torch.bfloat16):
            raise CannotJudge(why)
        stack.enter_context(patches.gpu_idioms() if device.type == "cpu" else torch.cuda.device(device))
        stack.enter_context(random_streams_kept(batch))
        progress = stack.enter_context(Progress(None))
        progress.still("running the model")
        observed = _observe(request, model, batch, tokens, device)
        session = Session(
            model, reference, batch, observed, rename, device=device, backward=request.backward, tokens=tokens,
            tf32=request.tf32, seed=request.seed, is_decoded=request.decode is not None, progress=progress,
        )  # fmt: skip
        cut = session.judge()
        findings = session.findings(cut)
        report = as_report(session.setting, observed, cut, findings, session.growth(cut), model.module_names())
        if isinstance(model, TorchSide) and request.decode is None:
            _save_failures(report, request, model, cut, findings, device)
    report.run |= {"seed": request.seed, "strict": True}
    report.run |= describe_machine(device.type)
    report.seconds = time.monotonic() - start
    return report
