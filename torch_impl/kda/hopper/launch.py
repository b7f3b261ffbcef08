"""The arguments of the CUDA kernels. The build checks the names here against the structs there."""

from pathlib import Path
from typing import Any

import torch

from ... import nvrtc
from ...buffers import Array
from ...launch import aligned
from ..padding import token_output
from ..pools import pool_arguments
from ..problem import Problem
from ..sequences import Chunks
from .clusters import Cluster

Fields = dict[str, Any]
_GATES = ("given", "softplus", "bounded")
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
FOLDER = Path(__file__).parent
_FORWARD = nvrtc.Kernel(FOLDER / "forward.cu", threads=384, shared_bytes=226 * 1024)


def _strides(x: Array, unit: int) -> Fields:
    return {axis: stride * unit for axis, stride in zip(("batch", "token", "head"), x.stride(), strict=False)}


def _view(x: Array) -> Fields:
    return {"data": x, "strides": _strides(x, x.element_size())}


def _state(p: Problem, x: Array | None) -> Fields:
    data, *strides = p.state_view(x) or (None, 0, 0, 0, 0)
    return {"numbers": {"data": data}, **dict(zip(("sequence", "head", "key", "value"), strides, strict=True))}


def _dtypes(**tensors: Array | None) -> dict[str, int]:
    return {f"{name}_DTYPE": _DTYPES.index(None if x is None else x.dtype) for name, x in tensors.items()}


def _launch(kernel: nvrtc.Kernel, programs: int, p: Problem, own: Fields, **defines: int) -> None:
    _, T, H, HV, K, V = p.sizes
    problem = {
        **{name: _view(getattr(p, name)) for name in "qkvg"},
        "beta": {"data": p.beta}, "beta_strides": _strides(p.beta, 1),
        "A_log": {"data": p.A_log}, "dt_bias": {"data": p.dt_bias},
        "scale": float(p.scale), "lower_bound": float(p.lower_bound), "l2norm": p.l2norm, "beta_max": p.beta_max,
        "N": p.sequences, "T": T, "HV": HV, "group": HV // H,
    }  # fmt: skip
    defines |= {"KEYS": K, "VALUES": V, "GATE": _GATES.index(p.gate)}
    defines |= _dtypes(QKV=p.q, G=p.g, BETA=p.beta, A_LOG=p.A_log, DT_BIAS=p.dt_bias)
    p.plan.launch_cuda(kernel._replace(defines=tuple(defines.items())), programs, {"p": problem, **own})


def _indices(x: Array | None) -> Fields:
    return {"data": x, "stride": 0 if x is None else x.stride()[0], "wide": x is not None and x.dtype == torch.int64}


def _one_pass(kernel: nvrtc.Kernel, programs_a_head: int, p: Problem, **defines: int) -> tuple[Array, Array]:
    o, final = p.output(p.q.dtype), p.final_state()
    own = {
        "o": _view(o), "initial": _state(p, p.initial_state), "final": _state(p, final),
        "cu_seqlens": _indices(p.cu_seqlens), "slots": _indices(p.slots), "has_initial_state": p.has_initial_state,
        "pool_size": pool_arguments(p)[2], "in_place": p.in_place,
    }  # fmt: skip
    defines |= _dtypes(INITIAL=final if p.initial_state is None else p.initial_state, FINAL=final)
    states = [x if p.state_v_first else x.mT for x in (p.initial_state, final) if x is not None and x.ndim == 4]
    defines["KEYS_ADJACENT"] = int(bool(states) and all(map(aligned, states)))
    heads = (p.sequences + (p.cu_seqlens is not None)) * p.sizes[3]
    _launch(kernel, heads * programs_a_head, p, own, **defines)
    return o, final


def forward(p: Problem, width: int) -> tuple[Array, Array]:
    """Return o and the final state, from programs that each take `width` channels of V."""
    return _one_pass(_FORWARD, p.sizes[5] // width, p, SLICE=width)


def relay(p: Problem, cluster: Cluster) -> tuple[Array, Array]:
    """Return o and the final state, from clusters of programs."""
    kernel = _FORWARD._replace(source=FOLDER / "relay.cu", cluster=cluster.programs)
    programs = p.sizes[5] // cluster.values * cluster.programs
    return _one_pass(kernel, programs, p, SLICE=cluster.width, RECEIVERS=cluster.receivers)


def prepare(p: Problem, chunks: Chunks, x: Any, keep: int) -> None:
    """Fill x, which is a `Prepared`, but for its gates and halvings."""
    names = ("q_in", "k_in", "k_out", "W", "U", "Aqk", "decay", "scalars", "Akk", "inverse", "g")
    own = {"table": chunks.table, **{name: getattr(x, name) for name in names}, "keep": keep}
    _launch(
        nvrtc.Kernel(FOLDER / "prepare.cu", 128, (106 if p.scaled else 72) * 1024), chunks.slots * p.sizes[3], p, own
    )


def grad_keys(p: Problem, chunks: Chunks, do: Array, d_final: Array | None, blocks: Fields) -> list[Array]:
    """dq and dk with a head for each value head, dg, dbeta and each chunk's gate sums."""
    dq, dk = (token_output(p.g, chunks, p.q.dtype) for _ in "qk")
    dg, dbeta, gate_sums = token_output(p.g, chunks), token_output(p.beta, chunks), p.new_gate_sums(chunks)
    own = {
        "table": chunks.table, "d_o": _view(do), "dq": _view(dq), "dk": _view(dk), "dg": _view(dg),
        "dbeta": {"data": dbeta}, "initial": _state(p, p.initial_state), "d_final": _state(p, d_final),
        **blocks, "gate_sums": gate_sums,
    }  # fmt: skip
    _, _, _, HV, K, _ = p.sizes
    shared_bytes = ({64: 113, 128: 200}[K] + 16 * p.scaled) * 1024 + (p.g.element_size() - 2) * chunks.size * K
    _launch(nvrtc.Kernel(FOLDER / "grad_keys.cu", 2 * K, shared_bytes), chunks.slots * HV, p, own)
    return [dq, dk, dg, dbeta, gate_sums]
