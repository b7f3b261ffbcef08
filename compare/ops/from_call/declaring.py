"""The `Op` of one call."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...declare import Case, Inputs, Kernel, Op, tree
from ...declare.case import Precision, as_names
from ...declare.fp4 import as_bytes
from ...declare.slots import gradient_label
from ...dumps.describing import code_name, positional_names
from ...errors import BadInput
from .masks import Masks
from .regimes import regimes as harder_values
from .rehearsal import (
    RETURNED,
    WRITTEN,
    Rehearsal,
    rehearse,
    rehearse_unless_in_jax,
    results_of,
    shapes_in_jax,
    with_outputs_spoiled,
)
from .sides import Side, shared_state

CHECKS = ("determinism", "layout")


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """A call on a GPU may also take some tensors that lie on the host, such as lengths."""
    return next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))


def working_dtype(inputs: Iterable[Tensor], results: Iterable[Tensor], device: str) -> torch.dtype:
    """Return autocast's dtype, or else the narrowest of 16 or 32 bits among the inputs, or else among the results."""
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    inputs = list(inputs)
    if any(x.is_floating_point() and x.element_size() == 1 for x in inputs):
        inputs += results
    for tensors in (inputs, results):
        dtypes = {x.dtype for x in tensors}
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if dtype in dtypes:
                return dtype
    return torch.float32


def _harder_inputs(reference: Side, inputs: Inputs, usual: Rehearsal | None) -> Iterator[tuple[str, Inputs]]:
    """Leave out a regime that lies outside what the reference itself can compute."""
    arguments = {name: inputs[name] for name in (*reference.positional, *reference.keywords)}
    for name, changed in harder_values(tree.tensors_in(arguments)):
        harder = tree.replaced(inputs, changed)
        if usual is None:
            yield name, harder
            continue
        with contextlib.suppress(Exception):
            results = rehearse(reference, harder).results
            if all(
                as_bytes(x).float().isfinite().all() or not as_bytes(usual.results[path]).float().isfinite().all()
                for path, x in results.items()
            ):
                yield name, harder


def op_from_call(
    kernel: Kernel,
    reference: Kernel,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    mask: Tensor | Mapping[str, Tensor] | None = None,
    mutates: str | tuple[str, ...] = (),
    unordered: str | tuple[str, ...] = (),
    output_dtypes: Mapping[str, torch.dtype] | None = None,
    regimes: bool = False,
    checks: str | tuple[str, ...] = CHECKS,
    precision: Precision | None = None,
    tf32: bool | None = None,
    forward_only: bool = False,
    pairs_modules: bool = True,
) -> Op:
    """Declare the op. The arguments are those of `verify_call`. Without `pairs_modules`, each keeps its own state."""
    positional = positional_names(reference, len(args))
    state = shared_state(kernel, reference) if pairs_modules else {}
    if taken := sorted({*positional, *state} & {*kwargs} | {*positional} & {*state}):
        raise BadInput(f"two of the call's inputs are named {taken[0]!r}")
    inputs = {**dict(zip(positional, args, strict=True)), **kwargs, **state}
    tensors = tree.tensors_in(inputs)
    ours, theirs = (Side(function, positional, list(kwargs)) for function in (kernel, reference))

    wants_gradients = torch.is_grad_enabled() and not forward_only
    with torch.set_grad_enabled(wants_gradients), torch.inference_mode(False):
        rehearsal = rehearse_unless_in_jax(theirs, inputs)
        if rehearsal:
            inputs = with_outputs_spoiled(theirs, inputs, rehearsal)
        harder = dict(_harder_inputs(theirs, inputs, rehearsal)) if regimes else {}
    results, written, returns = rehearsal or Rehearsal({}, (), True)
    if rehearsal and not results:
        raise BadInput("the reference returns no tensor and writes to none, so there is nothing to judge")
    has_backward = wants_gradients and (rehearsal is None or any(x.requires_grad for x in results.values()))
    differentiable = tuple(path for path, x in tensors.items() if x.requires_grad and has_backward)

    masks = Masks(mask)
    shapes = {path: tuple(x.shape) for path, x in results.items()} if rehearsal else shapes_in_jax(theirs, inputs)
    masks.check(shapes | {gradient_label(path): tuple(tensors[path].shape) for path in differentiable})

    def all_results(side: Side, given: Inputs) -> dict[str, object]:
        returned = side(given)
        return masks.on_results(results_of(returned if returns else None, given, written), shapes)

    def judged(**given: object) -> dict[str, object]:
        masks.on_the_kernels_gradients(given)
        return all_results(ours, given)

    def in_jax(**given: object) -> dict[str, object]:
        return all_results(theirs, masks.on_the_references_gradients(given))

    def in_torch(**given: Tensor) -> dict[str, object]:
        """Its annotation says that it is not to be tried in JAX."""
        return in_jax(**given)

    device = device_of(tensors.values()).type
    dtype = working_dtype(tensors.values(), results.values(), device)
    if tf32 is None:
        tf32 = device == "cuda" and dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def case(name: str, values: Inputs, checks: tuple[str, ...]) -> Case:
        plain = tree.replaced(values, {path: x.detach() for path, x in tree.tensors_in(values).items()})
        return Case(name, lambda draw: plain, dtype, checks=checks, tf32=bool(tf32), precision=precision)

    given_dtypes = dict(output_dtypes or {})
    dtypes = {
        path: x.dtype for path, x in results.items() if x.is_floating_point() and not tree.innermost(path, given_dtypes)
    }
    return Op(
        code_name(kernel),
        judged,
        in_torch if rehearsal else in_jax,
        [case("call", inputs, as_names(checks)), *(case(name, values, ()) for name, values in harder.items())],
        outputs=(RETURNED, WRITTEN),
        differentiable=differentiable,
        output_dtypes=dtypes | given_dtypes,
        mutates=(*written, *as_names(mutates)),
        fixed_strides=tuple(state),
        unordered=as_names(unordered),
    )
