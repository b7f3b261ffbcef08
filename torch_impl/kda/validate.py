"""From the public arguments, which are those of fla-core 0.6.0, to a checked `Problem`."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOATS, INTEGERS, autocast, expect
from .problem import Problem
from .sequences import check_packing

LARGEST_HEAD = 256
# These change fla's speed or memory, never its result.
_HINTS = ("chunk_size", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs")


def _refuse_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name in ("return_intermediate_states", "cp_context", "ssm_state_indices", "num_accepted_tokens",
                    "inplace_final_state", "out"):  # fmt: skip
            if value is not None and value is not False:
                raise NotImplementedError(f"{name}: kerntwin does not implement this argument of fla-core")
        elif name not in _HINTS:
            raise TypeError(f"{name}: unexpected keyword argument")


def _gate(in_kernel: bool, A_log: Tensor | None, lower_bound: float | None, safe_gate: bool) -> str:
    if not in_kernel:
        return "given"
    if lower_bound is None:
        if safe_gate:
            raise ValueError("lower_bound: expected a value in [-5, 0) with safe_gate=True, got None")
        if A_log is None:
            raise ValueError("A_log: expected a tensor [HV] with use_gate_in_kernel=True and no lower_bound, got None")
        return "softplus"
    if not lower_bound < 0:
        raise ValueError(f"lower_bound: expected a negative log decay, got {lower_bound}")
    if safe_gate and lower_bound < -5:
        raise ValueError(f"lower_bound: expected a value in [-5, 0) with safe_gate=True, got {lower_bound}")
    return "bounded"


def validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,  # fla's earlier name for state_v_first
    **others: Any,
) -> tuple[Problem, Tensor | None]:
    """The problem, and `cu_seqlens_cpu` if it applies."""
    _refuse_others(others)
    q, k, v = autocast(q), autocast(k), autocast(v)
    n: dict[str, int] = {}
    expect("q", q, ["B", "T", "H", "K"], n, FLOATS, None)
    expect("k", k, ["B", "T", "H", "K"], n, [q.dtype], q.device)
    expect("v", v, ["B", "T", "HV", "V"], n, [q.dtype], q.device)
    if n["H"] == 0 or n["HV"] == 0 or n["HV"] % n["H"]:
        raise ValueError(f"v: expected a head count HV that is a positive multiple of H={n['H']}, got {n['HV']}")
    for name, axis in (("q", "K"), ("v", "V")):
        if not 1 <= n[axis] <= LARGEST_HEAD:
            raise ValueError(f"{name}: expected a head size {axis} from 1 to {LARGEST_HEAD}, got {n[axis]}")
    expect("g", g, ["B", "T", "HV", "K"], n, FLOATS, q.device)
    expect("beta", beta, ["B", "T", "HV"], n, FLOATS, q.device)

    n["N"], n["HV*K"] = n["B"], n["HV"] * n["K"]
    if cu_seqlens is None:
        cu_seqlens_cpu = None
    else:
        check_packing(cu_seqlens, n["B"], q.device)
        n["N"] = cu_seqlens.shape[0] - 1
    if cu_seqlens_cpu is not None:
        expect("cu_seqlens_cpu", cu_seqlens_cpu, ["N+1"], {"N+1": n["N"] + 1}, INTEGERS, None)
    v_first = bool(state_v_first or transpose_state_layout)
    if initial_state is not None:
        axes = ["N", "HV", "V", "K"] if v_first else ["N", "HV", "K", "V"]
        expect("initial_state", initial_state, axes, n, [torch.float32], q.device)

    gate = _gate(use_gate_in_kernel, A_log, lower_bound, safe_gate)
    if gate == "given":  # As in fla, the gate's parameters count only with use_gate_in_kernel.
        A_log = dt_bias = None
    if A_log is not None:
        if isinstance(A_log, Tensor) and A_log.shape == (1, 1, n["HV"], 1):  # as Kimi-Linear's checkpoints hold it
            A_log = A_log.flatten()
        expect("A_log", A_log, ["HV"], n, FLOATS, q.device)
    if dt_bias is not None:
        if isinstance(dt_bias, Tensor) and dt_bias.shape == (n["HV"], n["K"]):
            dt_bias = dt_bias.flatten()
        expect("dt_bias", dt_bias, ["HV*K"], n, FLOATS, q.device)
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval: expected use_beta_sigmoid_in_kernel=True with it, got False")

    problem = Problem(
        q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens,
        float(n["K"] ** -0.5 if scale is None else scale), bool(use_qk_l2norm_in_kernel), gate,
        float(lower_bound or 0.0), (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else 0,
        v_first, bool(output_final_state),
    )  # fmt: skip
    return problem, cu_seqlens_cpu
