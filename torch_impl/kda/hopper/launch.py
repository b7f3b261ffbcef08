"""Which calls the CUDA kernels take, and their arguments. The lists here follow the structs there, field by field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import interpreter, nvrtc
from ...launch import aligned, card, pick
from ..problem import Problem
from ..sequences import Chunks

_GATES = ("given", "softplus", "bounded")
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
FOLDER = Path(__file__).parent
_PREPARE = nvrtc.Kernel(FOLDER / "prepare.cu", threads=128, shared_bytes=72 * 1024)
_GRAD_KEYS = nvrtc.Kernel(FOLDER / "grad_keys.cu", threads=256, shared_bytes=200 * 1024)


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and card(device).hopper and not interpreter.is_active() and bool(nvrtc.compiler())


def suits(p: Problem) -> bool:
    if (p.q.dtype, *p.sizes[4:]) != (torch.bfloat16, 128, 128) or p.g.dtype == torch.float16:
        return False
    return pick((True, False), 0) and all(map(aligned, (p.q, p.k, p.v, p.g))) and runs_on(p.q.device)


def _view(x: Tensor) -> list[Any]:
    (batch, token, head, _), item = x.stride(), x.element_size()
    return [x, batch * item, token * item, head * item]


def _launch(kernel: nvrtc.Kernel, p: Problem, chunks: Chunks, own: Sequence[Any]) -> None:
    (_, T, H, HV, _, _), (_, A_log, dt_bias, _) = p.sizes, p.gate_arguments
    problem = [
        *_view(p.q), *_view(p.k), *_view(p.v), *_view(p.g), p.beta, *p.beta.stride(),
        A_log, dt_bias, float(p.scale), float(p.lower_bound), p.l2norm, p.beta_max,
        chunks.table, chunks.sequences, T, HV, HV // H,
    ]  # fmt: skip
    typed = {"G": p.g, "BETA": p.beta, "A_LOG": A_log, "DT_BIAS": dt_bias}
    dtypes = [(f"{key}_DTYPE", _DTYPES.index(None if x is None else x.dtype)) for key, x in typed.items()]
    defines = (("GATE", _GATES.index(p.gate)), *dtypes)
    nvrtc.launch(kernel._replace(defines=defines), chunks.slots * HV, [*problem, *own])


def prepare(p: Problem, chunks: Chunks, x: Any, keep: int) -> None:
    """Fill x, which is a `Prepared`, but for its gates and halvings."""
    blocks = [x.q_in, x.k_in, x.k_out, x.W, x.U, x.Aqk, x.decay, x.scalars, x.Akk, x.inverse, x.g]
    _launch(_PREPARE, p, chunks, [*blocks, keep])


def grad_keys(p: Problem, chunks: Chunks, do: Tensor, d_final: Tensor, blocks: Sequence[Tensor]) -> list[Tensor]:
    """dq, dk, dg, dbeta and each chunk's gate sums. `blocks` are in the order of `Arguments` in grad_keys.cu."""
    _, _, H, HV, _, _ = p.sizes
    dq, dk, dg, dbeta, gate_sums = *map(p.new_like, (p.v, p.v, p.g, p.beta)), p.new_gate_sums(chunks)
    do = do if aligned(do) else do.clone(memory_format=torch.contiguous_format)
    states = [field for state in (p.initial_state, d_final) for field in p.state_view(state) or [0] * 5]
    views = [field for x in (do, dq, dk, dg) for field in _view(x)]
    _launch(_GRAD_KEYS, p, chunks, [*views, dbeta, *states, *blocks, gate_sums])
    if HV != H:
        dq, dk = (x.unflatten(2, (H, HV // H)).sum(3) for x in (dq, dk))
    return [dq, dk, dg, dbeta, gate_sums]
