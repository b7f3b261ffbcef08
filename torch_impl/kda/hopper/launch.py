"""Which calls the CUDA kernels take, and their arguments. The build checks the names here against the structs there."""

from pathlib import Path
from typing import Any

import torch

from ... import interpreter, nvrtc
from ...buffers import Array
from ...launch import aligned, card, pick
from ..padding import token_output
from ..pools import pool_arguments
from ..problem import Problem
from ..sequences import Chunks
from .clusters import cluster_for

Fields = dict[str, Any]
_GATES = ("given", "softplus", "bounded")
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
FOLDER = Path(__file__).parent
_FORWARD = nvrtc.Kernel(FOLDER / "forward.cu", threads=384, shared_bytes=226 * 1024)


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and card(device).hopper and not interpreter.is_active() and bool(nvrtc.compiler())


def _suits(p: Problem) -> bool:
    K, V = p.sizes[4:]
    if not (p.q.dtype == p.k.dtype == p.v.dtype != torch.float32 and K in (64, 128) and V % 64 == 0):
        return False
    return pick((True, False), 0) and all(map(aligned, (p.q, p.k, p.v, p.g))) and runs_on(p.q.device)


def fitted(p: Problem) -> Problem:
    """With `scaled` set if the options bound its blocks, and the kernels here take it: no others know of units."""
    K, V = p.sizes[4:]
    bounded = p.l2norm and p.beta_max > 0 and p.gate != "given" and 2**-10 <= abs(p.scale) <= 2
    narrow = p.q.dtype == torch.float16 and p.g.dtype != torch.float32
    return p._replace(scaled=bool(bounded and narrow and (K, V % 128) == (128, 0) and _suits(p)))


def takes_grad_keys(p: Problem) -> bool:
    K, V = p.sizes[4:]
    return p.scaled or (p.q.dtype == torch.bfloat16 and V % K == 0 and _suits(p))


def takes_prepare(p: Problem) -> bool:
    return p.sizes[4] == 128 and takes_grad_keys(p)


def takes_forward(p: Problem) -> bool:
    """A few long sequences that relay.cu does not take are faster in two steps, since the first has the whole card."""
    few = 28 if p.gate == "bounded" else 32  # where the two meet on an H100: other gates cost the one kernel more
    few_and_long = p.sequences * p.sizes[3] <= few and p.long_sequences
    return _suits(p) and not (few_and_long and takes_prepare(p) and not cluster_for(p))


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


def forward(p: Problem) -> tuple[Array, Array]:
    """o and the final state."""
    (_, _, _, HV, _, V), o, final = p.sizes, p.output(p.q.dtype), p.final_state()
    own = {
        "o": _view(o), "initial": _state(p, p.initial_state), "final": _state(p, final),
        "cu_seqlens": _indices(p.cu_seqlens), "slots": _indices(p.slots),
        "pool_size": pool_arguments(p)[2], "in_place": p.in_place,
    }  # fmt: skip
    dtypes = _dtypes(INITIAL=final if p.initial_state is None else p.initial_state, FINAL=final)
    states = [x if p.state_v_first else x.mT for x in (p.initial_state, final) if x is not None and x.ndim == 4]
    defines = dtypes | {"KEYS_ADJACENT": int(bool(states) and all(map(aligned, states)))}
    heads = (p.sequences + (p.cu_seqlens is not None)) * HV
    if cluster := cluster_for(p):
        relay = _FORWARD._replace(source=FOLDER / "relay.cu", cluster=cluster.programs)
        programs = heads * V // cluster.values * cluster.programs
        _launch(relay, programs, p, own, SLICE=cluster.width, RECEIVERS=cluster.receivers, **defines)
    else:
        # Each slice of V prepares every block again, so slices are narrow only while wide ones leave the card idle.
        idle = p.sequences * HV * (V // 64) <= card(p.q.device).multiprocessors
        width = 64 if V % 128 else pick((128, 64), int(idle))
        _launch(_FORWARD, heads * V // width, p, own, SLICE=width, **defines)
    return o, final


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
