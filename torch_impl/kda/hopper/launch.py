"""The arguments of the CUDA kernels. The build checks the names here against the structs there."""

from pathlib import Path
from typing import Any

import torch

from ... import nvrtc
from ...buffers import Array
from ...cuda.tensor_map import TensorMap
from ...launch import aligned, card, ceil_div
from ..padding import token_output
from ..pools import pool_arguments
from ..problem import Problem
from ..sequences import Chunks
from .clusters import Cluster

Fields = dict[str, Any]
_GATES = ("given", "softplus", "bounded")
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
_WHOLE, _MAPS, _REPLAY = range(3)  # as in forward_sequence.cuh
_MOST_CHUNKS = 8  # as in grad_keys.cuh
FOLDER = Path(__file__).parent
_FORWARD = nvrtc.Kernel(FOLDER / "forward.cu", threads=384, shared_bytes=226 * 1024)


def _strides(x: Array, unit: int) -> Fields:
    return {axis: stride * unit for axis, stride in zip(("batch", "token", "head"), x.stride(), strict=False)}


def _view(x: Array) -> Fields:
    return {"data": x, "strides": _strides(x, x.element_size()), "bytes": x.shape[3] * x.element_size()}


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


def _walk(kernel: nvrtc.Kernel, programs_a_head: int, p: Problem, final: Array, own: Fields, **defines: int) -> None:
    """Launch forward.cu or relay.cu. Only those states count towards the build that its pass reads or writes."""
    initial = None if defines["PASS"] == _REPLAY else p.initial_state
    fields = {
        "o": own.pop("o"), "initial": _state(p, initial), "final": _state(p, final),
        "cu_seqlens": _indices(p.cu_seqlens), "slots": _indices(p.slots), "has_initial_state": p.has_initial_state,
        "pool_size": pool_arguments(p)[2], "in_place": p.in_place, **own,
    }  # fmt: skip
    states = [x for x in (initial, final) if x is not None and x.ndim == 4]
    for name, x in (("INITIAL", initial), ("FINAL", final)):
        defines[f"{name}_DTYPE"] = _DTYPES.index(torch.float32 if x is None else x.dtype)
    defines["KEYS_ADJACENT"] = int(bool(states) and all(aligned(x if p.state_v_first else x.mT) for x in states))
    _launch(kernel, p.sizes[3] * programs_a_head, p, fields, **defines)


def _with_outputs(
    kernel: nvrtc.Kernel, runs: int, programs_a_run: int, p: Problem, own: Fields, **defines: int
) -> tuple[Array, Array]:
    o, final = p.output(p.q.dtype), p.final_state()
    if p.cu_seqlens is not None:
        runs += 1  # It clears the outputs after the last sequence.
    _walk(kernel, runs * programs_a_run, p, final, {"o": _view(o), **own}, **defines)
    return o, final


def forward(p: Problem, width: int) -> tuple[Array, Array]:
    """Return o and the final state, from programs that each take `width` channels of V."""
    return _with_outputs(_FORWARD, p.sequences, ceil_div(p.sizes[5], width), p, {}, PASS=_WHOLE, SLICE=width)


def relay(p: Problem, cluster: Cluster) -> tuple[Array, Array]:
    """Return o and the final state, from clusters of programs."""
    kernel = _FORWARD._replace(source=FOLDER / "relay.cu", cluster=cluster.programs)
    programs, defines = ceil_div(p.sizes[5], cluster.values) * cluster.programs, {"RECEIVERS": cluster.receivers}
    return _with_outputs(kernel, p.sequences, programs, p, {}, PASS=_WHOLE, SLICE=cluster.width, **defines)


def find_maps(p: Problem, segments: Fields, width: int) -> None:
    """Fill in the segments' maps, with programs that each take `width` columns of B beside M."""
    own, (K, V) = {"o": _view(p.v), "segments": segments}, p.sizes[4:]  # Nothing is written to that o.
    _walk(_FORWARD, segments["count"] * ((K + V) // width), p, None, own, PASS=_MAPS, SLICE=width)


def replay(p: Problem, segments: Fields, width: int) -> tuple[Array, Array]:
    """Return o and the final state, once the segments' maps have been composed."""
    own, kernel = {"segments": segments}, _FORWARD._replace(starts_early=True)
    return _with_outputs(kernel, segments["count"], p.sizes[5] // width, p, own, PASS=_REPLAY, SLICE=width)


def prepare(p: Problem, chunks: Chunks, x: Any, keep: int) -> None:
    """Fill x, which is a `Prepared`, but for its gates and halvings."""
    names = ("q_in", "k_in", "k_out", "W", "U", "Aqk", "decay", "scalars", "Akk", "inverse", "g")
    own = {"table": chunks.table, **{name: getattr(x, name) for name in names}, "keep": keep, "units": x.units}
    kernel = nvrtc.Kernel(FOLDER / "prepare.cu", 128, (107 if p.scaled else 72) * 1024)
    _launch(kernel, chunks.slots * p.sizes[3], p, own, ALL_ACTIVATIONS=int(p.scaled and p.has_all_activations))


def _map_of(blocks: Array, box_rows: int) -> TensorMap:
    """Blocks [chunks, HV, rows, columns] as one stack, in units of 16 bits. No map can describe an empty one."""
    (chunks, HV, rows, columns), units = blocks.shape, blocks.element_size() // 2
    if not chunks:
        return TensorMap.of(None)
    return TensorMap(blocks, (chunks * HV, rows, units * columns), (rows * units * columns, units * columns), box_rows)


def scans(
    p: Problem, chunks: Chunks, width: int, do: Array, d_final: Array | None, d_initial: Array, **blocks: Array
) -> None:
    """Walk both ways, with programs that each take `width` channels of V. `blocks` has the other fields of scans.cu."""
    _, T, _, HV, K, V = p.sizes
    pointers = {"decay": blocks.pop("decay")}
    defines = (("KEYS", K), ("VALUES", V), ("SLICE", width), ("TOKENS", chunks.size))
    if p.q.dtype == torch.float32:
        pointers |= {"states": blocks.pop("states"), "d_states": blocks.pop("d_states")}
        pointers |= {"D": blocks["U"], "dD": blocks.pop("dD")}
        products = ("PRODUCTS", 1 if p.precision == "tf32" else 3)
        kernel = nvrtc.Kernel(FOLDER / "fp32_scans.cu", 288, 204 * 1024, (*defines, products))
    else:
        kernel = nvrtc.Kernel(FOLDER / "scans.cu", 2 * width + 128, 227 * 1024, defines)
    sequences = {
        "table": chunks.table, "N": p.sequences, "T": T, "HV": HV, "d_o": _view(do),
        "initial": _state(p, p.initial_state), "d_final": _state(p, d_final), "d_initial": _state(p, d_initial),
    }  # fmt: skip
    fields = {**{name: _map_of(x, chunks.size) for name, x in blocks.items()}, **pointers, "sequences": sequences}
    p.plan.launch_cuda(kernel, 2 * p.sequences * HV * ceil_div(V, width), fields)


_BLOCKS = (
    "states", "d_states", "D", "dR", "scalars", "decay", "inverse", "Akk", "dAqk", "dAkk", "dbeta_so_far", "units",
    "d_units", "shares",
)  # fmt: skip


def grad_keys_solves(p: Problem) -> bool:
    """Return whether grad_keys.cu also does the work of grad_values.py, and fills in dv."""
    return not p.scaled and p.sizes[4] > 64 and p.sizes[5] <= 128


def grad_keys(p: Problem, chunks: Chunks, do: Array, d_final: Array | None, dv: Array, blocks: Fields) -> list[Array]:
    """Return dq and dk with a head for each value head, dg, dbeta and each chunk's gate sums."""
    HV, K = p.sizes[3], 128 if p.sizes[4] > 64 else 64
    dq, dk = (token_output(p.g, chunks, p.q.dtype) for _ in "qk")
    dg, dbeta, gate_sums = token_output(p.g, chunks), token_output(p.beta, chunks), p.new_gate_sums(chunks)
    programs, kibibytes = chunks.slots * HV, ({64: 130, 128: 211} if p.scaled else {64: 113, 128: 200})[K]
    if grad_keys_solves(p):
        wave = card(p.q.device).multiprocessors
        programs, kibibytes = min(programs, wave * ceil_div(programs, wave * _MOST_CHUNKS)), 211
    own = {
        "table": chunks.table, "d_o": _view(do), "dq": _view(dq), "dk": _view(dk), "dv": _view(dv), "dg": _view(dg),
        "dbeta": {"data": dbeta}, "initial": _state(p, p.initial_state), "d_final": _state(p, d_final),
        **{name: blocks.get(name) for name in _BLOCKS}, "gate_sums": gate_sums,
        "blocks": chunks.slots * HV, "programs": programs,
    }  # fmt: skip
    shared_bytes = kibibytes * 1024 + (p.g.element_size() - 2) * chunks.size * K
    _launch(nvrtc.Kernel(FOLDER / "grad_keys.cu", 2 * K, shared_bytes), programs, p, own)
    return [dq, dk, dg, dbeta, gate_sums]
