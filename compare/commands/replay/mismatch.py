"""The diagnosis of a module's call that `verify_model` has found wrong."""

from typing import Any

import torch
from torch import Tensor

from ...budget.oracle import Oracle
from ...declare import Case, Kernel, Op, tree
from ...declare.drawn import DrawnCall
from ...declare.slots import gradient_label
from ...dumps.arguments import arguments_in
from ...dumps.calls import outputs_of
from ...dumps.entries import AUTOCAST_DTYPES
from ...dumps.origin import GRADIENTS, STATE, Origin
from ...dumps.paths import Values
from ...dumps.tensors import map_tensors
from ...ops.from_call.declaring import working_dtype
from .saved_call import find_module
from .state import ReplayState

_NAME_IT = "To judge the recorded results again, name the reference model: --kernel MODULE:NAME."
_FINER = "For a fault of the formula that rounding hides, give both modules and this dump to compare.verify_call."


def _recorded(values: Values, origin: Origin, inputs: dict[str, object]) -> dict[str, tuple[str, Tensor]]:
    """Return the recorded results and gradients by the oracle's labels, each with its name in the dump."""
    names = {f"y.{i}": name for i, name in enumerate(origin.outputs)}
    keys = {f"args.{i}": key for i, key in enumerate(origin.positional)} | {f"kwargs.{x}": x for x in origin.keywords}
    for path in tree.tensors_in(inputs):
        if branch := tree.innermost(path, keys):
            names[gradient_label(path)] = gradient_label(keys[branch] + path.removeprefix(branch))
        else:
            names[gradient_label(path)] = tree.joined(GRADIENTS, path.removeprefix("weights."))
    return {label: (name, x) for label, name in names.items() if isinstance(x := values.get(name), Tensor)}


def diagnose_mismatch(
    values: Values, origin: Origin, code: Kernel | None, device: str, state: ReplayState
) -> tuple[str, str]:
    """Give the diagnosis and its sentence. `code` is what --kernel names, and is trusted."""
    if code is None:
        return "recorded_output_wrong", f"The call failed in verify_model, as the note says. {_NAME_IT}"
    weights = values.get(STATE, {})
    module = find_module(code, origin, weights).to(device).train(origin.training)
    args, kwargs = arguments_in(map_tensors(Tensor.detach, dict(values)), origin, [type(module)])
    inputs: dict[str, object] = {"args": args, "kwargs": kwargs, "weights": weights}
    recorded = _recorded(values, origin, inputs)

    def reference(**given: Tensor) -> object:
        """Its annotation says that it is not to be tried in JAX."""
        call: Any = given
        outputs = outputs_of(torch.func.functional_call(module, call["weights"], call["args"], call["kwargs"]))
        return {str(i): x for i, x in enumerate(outputs) if f"y.{i}" in recorded}

    results = {label: x for label, (_, x) in recorded.items() if label.startswith("y.")}
    cotangents = {f"y.{i}": values[name] for i, name in enumerate(origin.cotangents) if name in values}
    trained = tuple(path for path in tree.tensors_in(inputs) if cotangents and gradient_label(path) in recorded)
    dtype = AUTOCAST_DTYPES.get(str(values.get("autocast")))
    dtype = dtype or working_dtype(tree.tensors_in(inputs).values(), results.values(), device)
    case = Case("dump", lambda draw: inputs, dtype, checks=(), cotangents=cotangents if trained else {})
    dtypes = {label: x.dtype for label, x in results.items() if x.is_floating_point()}
    op = Op(origin.code, reference, reference, [case], differentiable=trained, output_dtypes=dtypes)
    state.doing, state.ops = "running the reference in fp64", [op.name]
    oracle = Oracle(drawn := DrawnCall(op, case, device, 0))
    for label in oracle.slots:
        verdict = oracle.judge(label, recorded[label][1], results)
        state.rows.append(drawn.row("recorded", recorded[label][0], verdict.status, **verdict.figures))
    if wrong := [row.tensor for row in state.rows if row.status == "fail"]:
        return "recorded_output_wrong", f"Against this reference, {', '.join(wrong)} is over its budget."
    return "ok", f"The recorded results are within this reference's budget. {_FINER}"
