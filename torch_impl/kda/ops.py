"""The KDA launchers as `torch.library` ops. Their arguments are the fields of `Problem`, in order."""

from typing import Any

import torch
from torch import Tensor

from ..launch import on_device_of
from ..no_backward import refuse_backward
from .backward import backward
from .prepare import FOR_FORWARD, prepare
from .problem import Problem
from .recurrent import recurrent
from .scan import scan_outputs
from .sequences import check_bounds, plan_chunks

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, float scale, bool l2norm, str gate, float lower_bound, int beta_max, bool state_v_first, "
    "bool output_final_state"
)
_TENSORS = Problem._fields.index("scale")
_DIFFERENTIABLE = Problem._fields.index("cu_seqlens")
# cu_seqlens_cpu has no default: the dispatcher drops trailing defaults, which would change the count of arguments.
_FORWARD = f"({_PROBLEM}, Tensor? cu_seqlens_cpu) -> (Tensor, Tensor)"


def _checked(*args: Any) -> Problem:
    p, on_host = Problem(*args[:-1]), args[-1]
    if p.cu_seqlens is not None:
        check_bounds(p.cu_seqlens if on_host is None else on_host, p.q.shape[1])
    return p


@torch.library.custom_op("kerntwin::chunk_kda", mutates_args=(), schema=_FORWARD)
def chunk_op(*args: Any) -> tuple[Tensor, Tensor]:
    p = _checked(*args)
    with on_device_of(p.q):
        chunks = plan_chunks(p.q.shape[0], p.q.shape[1], p.chunk_size, p.cu_seqlens)
        return scan_outputs(p, chunks, prepare(p, chunks, FOR_FORWARD))


@torch.library.custom_op("kerntwin::fused_recurrent_kda", mutates_args=(), schema=_FORWARD)
def recurrent_op(*args: Any) -> tuple[Tensor, Tensor]:
    p = _checked(*args)
    with on_device_of(p.q):
        return recurrent(p)


@torch.library.custom_op(
    "kerntwin::chunk_kda_backward", mutates_args=(), schema=f"(Tensor do, Tensor d_final, {_PROBLEM}) -> Tensor[]"
)
def chunk_backward_op(do: Tensor, d_final: Tensor, *args: Any) -> list[Tensor]:
    with on_device_of(do):
        return backward(Problem(*args), do, d_final)


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    p = Problem(*args[:-1])
    return p.v.new_empty(p.v.shape), p.new_state(p.output_final_state)


def _fake_backward(do: Tensor, d_final: Tensor, *args: Any) -> list[Tensor]:
    p = Problem(*args)
    inputs = (p.q, p.k, p.v, p.g, p.beta, p.A_log, p.dt_bias)
    gradients = [p.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs]
    return [*gradients, p.new_state(p.initial_state is not None)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:-1]


def _chunk_gradients(ctx: Any, do: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
    gradients = chunk_backward_op(do, d_final, *ctx.saved_tensors, *ctx.options)
    return tuple(
        gradients[i] if i < _DIFFERENTIABLE and needed else None for i, needed in enumerate(ctx.needs_input_grad)
    )


chunk_op.register_fake(_fake_forward)
recurrent_op.register_fake(_fake_forward)
chunk_backward_op.register_fake(_fake_backward)
chunk_op.register_autograd(_chunk_gradients, setup_context=_save)
refuse_backward(recurrent_op, "fused_recurrent_kda is for decoding and has no backward. Train with chunk_kda.")
