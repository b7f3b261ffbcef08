"""The patcher for Kimi Delta Attention, as Kimi-Linear and other families in transformers have it.

Such a layer calls two functions of its family's file, a chunkwise and a recurrent one. Patched, it calls ours under
those names, and keeps the rest of its own code.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kda import chunk_kda, fused_recurrent_kda
from ..kda.validate import LARGEST_K
from . import plain
from .findings import Finding
from .forwards import overriding_forward, use_class_forward
from .probing import Results, difference, gradients

Kda = Callable[..., tuple[Tensor, Tensor | None]]

_CHUNK, _RECURRENT = "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"
_PROBED_OPTIONS = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
# A layer hands on every keyword of its caller's. These are the ones that transformers lets through to fla's kernels.
_PASSED_OPTIONS = (*_PROBED_OPTIONS, "cu_seqlens", "cu_seqlens_cpu", "cp_context")
_TOLERANCE = 2e-4  # transformers' functions compute in fp32.


def find(model: nn.Module) -> Iterator[Finding]:
    """Yield a finding for each module whose class, or a base of it, calls both functions."""
    probe = functools.cache(_probe)  # The layers of a family share their functions.
    for name, module in model.named_modules():
        forwards = (vars(kind).get("forward") for kind in _unpatched_class(module).__mro__)
        if not any(map(_caller_in, forwards)):
            continue
        caller = _caller_in(_unpatched_class(module).forward)
        if caller is None:
            yield Finding(name, f"{type(module).__name__} has a forward of its own")
        elif reason := _obstacle(module) or probe(caller):
            yield Finding(name, reason)
        else:
            yield Finding(name, "chunk_kda and fused_recurrent_kda", functools.partial(_switch, module))


def _obstacle(module: nn.Module) -> str | None:
    if overriding_forward(module) is not None:
        return "its forward has been replaced"
    channels = getattr(module, "head_dim", None)
    if not isinstance(channels, int):
        return "it has no head_dim, so the size of its heads is not known"
    if channels > LARGEST_K[True]:
        return f"its heads have {channels} channels, and chunk_kda takes up to {LARGEST_K[True]}"
    return None


# The probe


def _probe(caller: types.FunctionType) -> str | None:
    """Say how the two functions that a forward calls differ from our kernels' maths. The rest of it stays its own."""
    for name in (_CHUNK, _RECURRENT):
        function = inspect.unwrap(caller.__globals__[name], stop=_is_not_a_dispatcher)
        parameters = list(inspect.signature(function).parameters.values())[5:]
        for parameter in parameters:
            if parameter.name not in (*_PASSED_OPTIONS, "chunk_size") and parameter.kind < parameter.VAR_KEYWORD:
                return f"its {name} takes {parameter.name}, which the patch does not pass on"
        for is_plain in (False, True):
            own, ours = (functools.partial(_results, each, name == _CHUNK, is_plain) for each in (function, plain.kda))
            if reason := difference(own, ours, _TOLERANCE):
                return f"{reason} of {name}"
    return None


def _is_not_a_dispatcher(function: Callable[..., object]) -> bool:
    """transformers wraps a torch function in one that picks fla's kernel, which may not run on the CPU."""
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.integrations")


def _results(function: Kda, is_chunkwise: bool, is_plain: bool) -> Results:
    """Call a function with each option, or if `is_plain` with none. Gates and keys come in all sizes."""
    B, T, H, K, V = 2, 70 if is_chunkwise and not is_plain else 3, 2, 8, 4  # 70 tokens are more than one chunk.
    normal = functools.partial(torch.randn, dtype=torch.float32)
    q, k, v = normal(B, T, H, K), normal(B, T, H, K) / K, normal(B, T, H, V)
    g, beta, state = -0.1 * normal(B, T, H, K).exp(), 2 * normal(B, T, H).sigmoid(), normal(B, H, K, V)
    g[:, 1], v[:, 0] = -8.0, 1e3 * v[:, 0]  # What this gate leaves of the large value is as large as the rest.
    k[:, 2] *= 1e-2
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "the initial state": state}
    for x in inputs.values():
        x.requires_grad_(is_chunkwise)
    o, final_state = function(
        q, k, v, g=g, beta=beta, initial_state=None if is_plain else state,
        output_final_state=not is_plain, use_qk_l2norm_in_kernel=not is_plain,
    )  # fmt: skip
    o = torch.cat([o[:, :1] / 1e3, o[:, 1:]], 1)  # Otherwise the first token's error would drown the others'.
    outputs = {"output": o} if final_state is None else {"output": o, "final state": final_state}
    return {**outputs, **gradients(list(outputs.values()), inputs)} if is_chunkwise else outputs


# The switch


def _chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    # The convolution leaves the channels strided, and the CUDA kernels need dense rows.
    return chunk_kda(q.contiguous(), k.contiguous(), v.contiguous(), g, beta, **_passed(options))


def _recurrent(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_kda(q, k, v, g, beta, **_passed(options))


def _passed(options: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in options.items() if name in _PASSED_OPTIONS and x is not None}


def _calls_both(function: object) -> bool:
    return isinstance(function, types.FunctionType) and {_CHUNK, _RECURRENT} <= set(function.__code__.co_names)


def _caller_in(forward: object) -> types.FunctionType | None:
    """Find the function that calls both: `forward` itself, or one that its decorators hold."""
    waiting, seen = [forward], set()
    while waiting:
        function = waiting.pop()
        if isinstance(function, types.FunctionType) and function not in seen:
            if _calls_both(function):
                return function
            seen.add(function)
            waiting += _closure_of(function)
    return None


def _closure_of(function: types.FunctionType) -> list[object]:
    empty = types.CellType()
    return [None if cell == empty else cell.cell_contents for cell in function.__closure__ or ()]


def _calling_ours(function: object) -> object:
    """Copy a forward, with its decorators, so that it finds our functions. Anything else comes back as it is."""
    if not isinstance(function, types.FunctionType) or _caller_in(function) is None:
        return function
    names = function.__globals__
    if _calls_both(function):
        names = {name: x for name, x in names.items() if name != "__name__"}  # torch.compile would go by that name.
        names |= {_CHUNK: _chunk, _RECURRENT: _recurrent}
    cells = tuple(types.CellType(_calling_ours(x)) for x in _closure_of(function))
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _patched_class(original: type[nn.Module]) -> type[nn.Module]:
    """Other models in the process keep the original class, and with it transformers' own functions."""

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_patched_module, (original,), module.__getstate__()

    members = {"forward": _calling_ours(original.forward), "__reduce_ex__": reduce, "_unpatched": original}
    return type("KerntwinDeltaAttention", (original,), members | {"__module__": __name__})


def _new_patched_module(original: type) -> nn.Module:
    """pickle calls this, since it cannot find a class that was made at run time."""
    return object.__new__(_patched_class(original))


def __getattr__(name: str) -> type:
    """Kimi-Linear models that version 0.1.0 pickled name their class in this way."""
    if name != "KerntwinDeltaAttention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    return _patched_class(KimiLinearDeltaAttention)


def _unpatched_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_unpatched", type(module))


def _switch(module: nn.Module) -> None:
    if _unpatched_class(module) is type(module):
        original: type = type(module)
        module.__class__ = _patched_class(original)
        use_class_forward(module)
