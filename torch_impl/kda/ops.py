"""KDA in torch's autograd and dispatcher. A plain eager call skips the `torch.library` ops, which any other takes."""

from typing import Any

import torch
from torch import Tensor

from ..eager import needs_gradient, unobserved
from ..no_backward import refuse_backward, refuse_tangents
from .problem import Problem
from .runs import forward, gradients
from .validate import check_tensors, output_dtype

# An op's arguments are the fields of `Problem` in order. Only `serve_kda` has those for serving.
_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, float scale, bool l2norm, str gate, float lower_bound, int beta_max, bool state_v_first, "
    "bool output_final_state"
)
_DIFFERENTIABLE, _TENSORS, _FIELDS = map(Problem._fields.index, ("cu_seqlens", "scale", "slots"))
# cu_seqlens_cpu has no default: the dispatcher drops trailing defaults, which would change the count of arguments.
_FORWARD = f"({_PROBLEM}, Tensor? cu_seqlens_cpu) -> (Tensor, Tensor)"
_SERVING = (
    f"({_PROBLEM.replace('Tensor? initial_state', 'Tensor(a!)? initial_state')}, Tensor? slots, Tensor? accepted, "
    "Tensor? has_initial_state, Tensor(b!) out, bool in_place, Tensor? cu_seqlens_cpu, bool chunked) -> Tensor"
)


@torch.library.custom_op("kerntwin::chunk_kda", mutates_args=(), schema=_FORWARD)
def chunk_op(*args: Any) -> tuple[Tensor, Tensor]:
    return forward(Problem(*args[:-1]), args[-1], True)


@torch.library.custom_op("kerntwin::fused_recurrent_kda", mutates_args=(), schema=_FORWARD)
def recurrent_op(*args: Any) -> tuple[Tensor, Tensor]:
    return forward(Problem(*args[:-1]), args[-1], False)


@torch.library.custom_op("kerntwin::serve_kda", mutates_args=("initial_state", "out"), schema=_SERVING)
def serving_op(*args: Any) -> Tensor:
    """The final state, unless that is written in place."""
    p = Problem(*args[:-2])
    _, final = forward(p, *args[-2:])
    return p.new_state(False) if p.in_place else final


@torch.library.custom_op(
    "kerntwin::chunk_kda_backward", mutates_args=(), schema=f"(Tensor do, Tensor d_final, {_PROBLEM}) -> Tensor[]"
)
def chunk_backward_op(do: Tensor, d_final: Tensor, *args: Any) -> list[Tensor]:
    return gradients(Problem(*args), do, d_final)


def _fake_forward(p: Problem, chunked: bool) -> tuple[Tensor, Tensor]:
    return p.output(output_dtype(p, chunked)), p.new_state(p.output_final_state and not p.in_place)


def _fake_backward(do: Tensor, d_final: Tensor, *args: Any) -> list[Tensor]:
    p = Problem(*args)
    inputs = (p.q, p.k, p.v, p.g, p.beta, p.A_log, p.dt_bias)
    found = [p.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs]
    return [*found, p.new_state(p.initial_state is not None)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:-1]


def _chunk_gradients(ctx: Any, do: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_tangents("chunk_kda's backward", (do, d_final))
    saved = ctx.saved_tensors
    # With gradients on, the op is what makes a second derivative raise.
    if unobserved((do, d_final, *saved)) and not torch.is_grad_enabled():
        found = gradients(Problem(*saved, *ctx.options), do, d_final)
    else:
        found = chunk_backward_op(do, do.new_empty(0) if d_final is None else d_final, *saved, *ctx.options)
    return tuple(found[i] if i < _DIFFERENTIABLE and needed else None for i, needed in enumerate(ctx.needs_input_grad))


class _ChunkKda(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, (p, on_host) = args
        ctx.save_for_backward(*tensors)
        ctx.options = p[_TENSORS:_FIELDS]
        o, final = forward(p, on_host, True)
        return o, final if p.output_final_state else None

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return _chunk_gradients(ctx, *cotangents)


chunk_op.register_fake(lambda *args: _fake_forward(Problem(*args[:-1]), True))
recurrent_op.register_fake(lambda *args: _fake_forward(Problem(*args[:-1]), False))
serving_op.register_fake(lambda *args: _fake_forward(Problem(*args[:-2]), args[-1])[1])
chunk_backward_op.register_fake(_fake_backward)
chunk_op.register_autograd(_chunk_gradients, setup_context=_save)
refuse_backward(recurrent_op, "fused_recurrent_kda is for decoding and has no backward. Train with chunk_kda.")


def _with_zeroed_states(p: Problem) -> Problem:
    """Apply `has_initial_state` in torch, which then also gives the states that are not read a gradient of zero."""
    state = p.initial_state
    if state is not None and p.has_initial_state is not None:
        state = torch.where(p.has_initial_state[:, None, None, None], state, 0)
    return p._replace(initial_state=state, has_initial_state=None)


def _dispatched(p: Problem, on_host: Tensor | None, chunked: bool) -> tuple[Tensor, Any]:
    check_tensors(p, chunked)
    if not p.serving:
        return (chunk_op if chunked else recurrent_op)(*p[:_FIELDS], on_host)
    o = p.output(output_dtype(p, chunked))
    final = serving_op(*p[: _FIELDS + 3], o, p.in_place, on_host, chunked)
    return o, p.initial_state if p.in_place else final


def call(p: Problem, on_host: Tensor | None, chunked: bool) -> tuple[Tensor, Tensor | None]:
    """What the public functions return."""
    name, tensors = "chunk_kda" if chunked else "fused_recurrent_kda", p.tensors
    refuse_tangents(name, tensors)
    directly, training, serving = unobserved(tensors), needs_gradient(tensors), p.serving
    if serving and training:
        raise NotImplementedError(
            f"{name} has no backward with ssm_state_indices, inplace_final_state or out, and an input requires a "
            "gradient. Call it under torch.no_grad() or torch.inference_mode()."
        )
    if p.has_initial_state is not None and not serving and (training or not directly):
        check_tensors(p, chunked)
        p = _with_zeroed_states(p)
    if directly and not training:
        o, final = forward(p, on_host, chunked)
        if serving:  # Autograd must learn of the writes, or a graph that saved one of these would use its new values.
            torch.autograd.graph.increment_version((o, final))
    elif directly and chunked:
        o, final = _ChunkKda.apply(*p[:_TENSORS], (p, on_host))
    else:
        o, final = _dispatched(p, on_host, chunked)
    return o, final if p.output_final_state or p.in_place else None
