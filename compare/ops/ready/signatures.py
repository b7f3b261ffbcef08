"""Calling someone's kernel with a ready op's options, which it may spell in another way, or lack."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...declare import Kernel
from ...declare.calling import parameters_of, required
from ...harness.failure import KernelFailure
from ...row import Kind

# Only names that mean the same in every library that has them. A `window` or a `mask` may mean several things.
SPELLINGS = {
    "is_causal": ("causal", "use_causal", "causal_mask"),
    "scale": ("softmax_scale", "sm_scale", "scaling", "attn_scale"),
    "enable_gqa": ("gqa", "use_gqa"),
    "ignore_index": ("ignored_index", "ignore_idx"),
    "label_smoothing": ("smoothing", "label_smooth"),
    "initial_state": ("h0", "init_state"),
    "output_final_state": ("return_final_state",),
    "use_qk_l2norm_in_kernel": ("use_qk_l2norm", "qk_l2norm"),
    "cu_seqlens": ("cu_seq_lens", "query_start_loc"),
    "renormalize": ("norm_topk_prob", "renorm", "normalize"),
    "out_dtype": ("output_dtype",),
    "use_fast_accum": ("fast_accum",),
}


def names_of(kernel: Kernel) -> list[str]:
    """The names of a kernel's parameters, as far as it says."""
    return [parameter.name for parameter in parameters_of(kernel) or ()]


def standing_for(
    kernel: Kernel, renamed: Mapping[str, str] | None = None, hidden: Collection[str] = ()
) -> Callable[[Kernel], Kernel]:
    """A decorator that gives a wrapper the kernel's signature, so that a report can name what no case sets.

    Args:
        kernel: What the wrapper calls.
        renamed: From some of the kernel's names to the wrapper's.
        hidden: The kernel's parameters that the wrapper fills in.
    """

    def decorate(wrapper: Kernel) -> Kernel:
        wrapper = functools.wraps(kernel, updated=())(wrapper)
        if (parameters := parameters_of(kernel)) is not None:
            bound = kernel.keywords if isinstance(kernel, functools.partial) else {}
            left_out = {*hidden, *(name for name in bound if name not in SPELLINGS and name not in (renamed or {}))}
            shown = [p.replace(name=(renamed or {}).get(p.name, p.name)) for p in parameters if p.name not in left_out]
            wrapper.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        return wrapper

    return decorate


class _Option(NamedTuple):
    """One of the op's options, as the kernel has it."""

    name: str
    usual: object  # What the op means when a case leaves it out
    must_be_given: bool  # The kernel has no default for it, or under another name has another default.


def _options_of(kernel: Kernel, reference: Callable[..., Any]) -> dict[str, _Option]:
    """Return those of the op's options that the kernel names, each under the op's own name for it."""
    by_position = len(required(reference))
    theirs = {
        parameter.name: parameter
        for index, parameter in enumerate(parameters_of(kernel) or ())
        if index >= by_position or parameter.kind is parameter.KEYWORD_ONLY
    }
    options = {}
    for ours in list(inspect.signature(reference).parameters.values())[by_position:]:
        if name := next((name for name in (ours.name, *SPELLINGS.get(ours.name, ())) if name in theirs), None):
            default = theirs[name].default
            differs = name != ours.name and default is not None and default != ours.default
            options[ours.name] = _Option(name, ours.default, differs or default is inspect.Parameter.empty)
    return options


def _usual_value(name: str, option: _Option, first: Tensor) -> object:
    """A kernel that demands a scale wants a number."""
    return first.shape[-1] ** -0.5 if name == "scale" else option.usual


def in_the_ops_spelling(kernel: Kernel, reference: Callable[..., Any]) -> Kernel:
    """Few kernels have all of an op's options. One that lacks a case's keyword has refused that case."""
    options, parameters = _options_of(kernel, reference), parameters_of(kernel)
    takes_any = parameters is None or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    known = {*names_of(kernel), *options}

    @standing_for(kernel, {option.name: name for name, option in options.items()})
    def spelt(*args: Tensor, **given: object) -> object:
        if lacking := [name for name in given if not takes_any and name not in known]:
            raise KernelFailure(Kind.REFUSED, f"the kernel has no argument `{lacking[0]}`")
        usual = {name: _usual_value(name, option, args[0]) for name, option in options.items() if option.must_be_given}
        return kernel(
            *args, **{options[name].name if name in options else name: x for name, x in (usual | given).items()}
        )

    return spelt
