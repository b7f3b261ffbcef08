"""The diagnosis of a call that has no op, and so no reference: from its tensors, and from running it in more digits."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...declare import Kernel
from ...declare.slots import gradient_label
from ...dumps.finiteness import floats_in, has_nan_or_plus_infinity, is_finite
from ...dumps.labels import ALL_IGNORED, is_loss_of_no_labels
from ...dumps.origin import GRADIENTS, STATE, Origin
from ...dumps.paths import Values, is_under
from ...errors import describe
from ...result import Table
from .places import count_and_places
from .saved_call import Runner, runner_of
from .state import ReplayState

_AS_SAVED = "as saved"
_PRECISIONS = {_AS_SAVED: None, "fp32": torch.float32, "fp64": torch.float64}
_MOST_DESCRIBED = 3


def diagnose_call(
    values: Values, origin: Origin, code: Kernel | None, device: str, state: ReplayState
) -> tuple[str, str]:
    """Give the diagnosis and its sentence. `code` is what --kernel names."""
    went_in, came_out = _what_went_in(values, origin), _what_came_out(values, origin)
    cotangents = _tensors_under(values, origin.cotangents)
    state.tables.append(_statistics("What went in", went_in | cotangents))
    if came_out:
        state.tables.append(_statistics("What came out", came_out))
    run = None if code is None else runner_of(code, values, origin, device)
    if bad := _describe_bad(went_in, has_nan_or_plus_infinity) or _describe_bad(cotangents, _is_not_finite):
        return "bad_input", f"The input is bad before the code runs: {bad}."

    if origin.is_finite:
        advice = "To judge every module of this call, run: compare.verify_model(model, None, DUMP)"
        return "finite", f"No bad value was seen, so there is none to explain. {advice}"
    arguments = _tensors_under(values, [*origin.positional, *origin.keywords])
    if origin.phase == "forward" and is_loss_of_no_labels(arguments, came_out):
        return "ignored_labels", ALL_IGNORED

    bad = _describe_bad(came_out, _is_not_finite) or "the bad value showed only in the training run"
    seen = f"The inputs are clean, and {bad}."
    if run is None:
        return (
            "not_finite",
            f"{seen} To rerun it in fp32 and fp64, name the {_kind_of_code(origin)}: --kernel MODULE:NAME.",
        )
    is_finite_in = _run_in_each_precision(run, state)
    if not is_finite_in:
        return "not_finite", seen
    if is_finite_in.get(_AS_SAVED):
        advice = "look for a race, or for what differs here"
        return "recorded_output_wrong", f"{seen} The same call is finite here: {advice}."
    if enough := next((name for name in ("fp32", "fp64") if is_finite_in.get(name)), None):
        cause = "a value on the way is past its dtype's range or digits"
        return "dtype_overflow", f"{seen} It is finite in {enough}, so {cause}."
    if "fp64" in is_finite_in:
        return "unstable_math", f"{seen} It is not finite in fp64 either, so no precision helps."
    return "not_finite", f"{seen} It repeats, and the code does not run in fp64."


def _kind_of_code(origin: Origin) -> str:
    if origin.phase == "step":
        return "optimizer's class"
    return "function" if origin.module is None else "module or model"


def _is_not_finite(x: Tensor) -> bool:
    return not is_finite(x)


def _tensors_under(values: Values, groups: list[str]) -> dict[str, Tensor]:
    tensors = {path: x for path, x in values.items() if isinstance(x, Tensor)}
    return {path: x for path, x in tensors.items() if any(is_under(path, group) for group in groups)}


def _what_went_in(values: Values, origin: Origin) -> dict[str, Tensor]:
    if origin.phase == "step":
        return _tensors_under(values, ["grad", "param", "state"])
    return _tensors_under(values, [*origin.positional, *origin.keywords, STATE])


def _what_came_out(values: Values, origin: Origin) -> dict[str, Tensor]:
    if origin.phase == "step":
        return _tensors_under(values, ["new_param", "new_state"])
    return _tensors_under(values, [*origin.outputs, *map(gradient_label, origin.differentiable), GRADIENTS])


def _statistics(title: str, tensors: Mapping[str, Tensor]) -> Table:
    """Make a table with a row for each tensor. Those that are not finite come first."""
    not_finite_rows: list[list[object]] = []
    finite_rows: list[list[object]] = []
    for name, x in tensors.items():
        values = (x.to_dense() if x.is_sparse else x).double().flatten()
        counts = [int(mask.count_nonzero()) for mask in (values.isnan(), values.isinf(), values == 0)]
        finite = values[values.isfinite()]
        figures: list[float | None] = [None] * 4
        if len(finite):
            figures = [float(each) for each in (finite.min(), finite.max(), finite.mean(), finite.std(correction=0))]
        rows = finite_rows if len(finite) == len(values) else not_finite_rows
        rows.append([name, str(x.dtype), str(list(x.shape)), *counts, *figures])
    columns = ["tensor", "dtype", "shape", "NaN", "infinite", "zeros", "min", "max", "mean", "deviation"]
    return Table(f"{title}, with the range of the finite values", columns, not_finite_rows + finite_rows)


def _describe_bad(tensors: Mapping[str, Tensor], is_bad: Callable[[Tensor], bool]) -> str:
    bad = [name for name, x in tensors.items() if is_bad(x)]
    masks = {name: ~floats_in(tensors[name])[0].double().isfinite() for name in bad[:_MOST_DESCRIBED]}
    parts = [count_and_places(name, mask, None) for name, mask in masks.items()]
    if len(bad) > _MOST_DESCRIBED:
        parts.append(f"{len(bad) - _MOST_DESCRIBED} more tensors have some")
    return ", and ".join(parts)


def _run_in_each_precision(run: Runner, state: ReplayState) -> dict[str, bool]:
    """Tell whether every result is finite, for each precision in which the code runs."""
    is_finite_in, rows = {}, []
    for precision, dtype in _PRECISIONS.items():
        how = precision if dtype is None else f"in {precision}"
        state.doing = f"running the code {how}"
        try:
            results = run(dtype)
        except Exception as error:
            state.notes.append(f"The code did not run {how}: {describe(error)}")
            continue
        bad = [name for name, x in results.items() if not is_finite(x)]
        peaks = (float(x.detach().double().nan_to_num(0, 0, 0).abs().max()) for x in floats_in(results))
        rows.append([precision, ", ".join(bad[:6]) or "none", max(peaks, default=None)])
        is_finite_in[precision] = not bad
    columns = ["precision", "results that are not finite", "largest finite value"]
    state.tables.insert(0, Table("The code, run again", columns, rows))
    return is_finite_in
