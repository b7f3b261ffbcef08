"""From the public arguments, which are those of fla-core 0.6.2, to a checked `Problem`.

`problem_of` runs in every call, and checks the options. `check_tensors` runs once for each plan.
"""

import enum
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOATS, INTEGERS, autocast, expect, finite_number
from .problem import Problem
from .sequences import check_packing

# A program holds whole rows of K. It takes V in slices, so V has no limit.
LARGEST_K = {True: 256, False: 1024}  # by whether the form is chunkwise


class _Default(enum.IntEnum):
    FALSE = 0

    def __repr__(self) -> str:
        return "False"


# The default of `use_gate_in_kernel`. It equals False, as in fla-core, but shows that the caller has not said so.
UNSTATED: Any = _Default.FALSE


def _gate(in_kernel: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> str:
    if in_kernel is UNSTATED:
        if A_log is not None or dt_bias is not None:  # fla-core would ignore them, and SGLang would apply them.
            name = "dt_bias" if A_log is None else "A_log"
            raise ValueError(
                f"{name}: expected use_gate_in_kernel with it: True if g is raw, False if g is a log decay"
            )
        return "given"
    if not in_kernel:
        return "given"
    if lower_bound is None and A_log is None:
        raise ValueError("A_log: expected a tensor [HV] with use_gate_in_kernel=True and no lower_bound, got None")
    return "softplus" if lower_bound is None else "bounded"


def _lower_bound(gate: str, lower_bound: float | None, safe_gate: bool) -> float:
    if gate == "softplus" and safe_gate:
        raise ValueError("lower_bound: expected a value in [-5, 0) with safe_gate=True, got None")
    if gate != "bounded":
        return 0.0
    number = finite_number("lower_bound", lower_bound)
    if number >= 0:
        raise ValueError(f"lower_bound: expected a finite, negative log decay, got {lower_bound}")
    if safe_gate and number < -5:
        raise ValueError(f"lower_bound: expected a value in [-5, 0) with safe_gate=True, got {lower_bound}")
    return number


def problem_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = UNSTATED,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    safe_gate: bool = False,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    inplace_final_state: bool | None = None,
    out: Tensor | None = None,
    transpose_state_layout: bool = False,
    has_initial_state: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
) -> Problem:
    if not isinstance(q, Tensor) or q.ndim != 4:
        expect("q", q, ["B", "T", "H", "K"], {}, FLOATS, None)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)
    gate = _gate(use_gate_in_kernel, A_log, dt_bias, lower_bound)
    if gate == "given":  # As in fla, the gate's parameters count only with use_gate_in_kernel.
        A_log = dt_bias = None
    if isinstance(A_log, Tensor) and A_log.ndim > 1 and A_log.numel() in A_log.shape:
        A_log = A_log.flatten()  # Kimi-Linear's checkpoints hold it as [1, 1, HV, 1].
    if isinstance(dt_bias, Tensor) and dt_bias.ndim > 1 and dt_bias.shape[-1] == q.shape[3]:
        dt_bias = dt_bias.flatten()
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval: expected use_beta_sigmoid_in_kernel=True with it, got False")
    if isinstance(has_initial_state, Tensor) and has_initial_state.dtype in INTEGERS:
        has_initial_state = has_initial_state != 0
    return Problem(
        q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seq_lens_q if cu_seqlens is None else cu_seqlens,
        max(q.shape[3], 1) ** -0.5 if scale is None else finite_number("scale", scale), bool(use_qk_l2norm_in_kernel),
        gate, _lower_bound(gate, lower_bound, safe_gate),
        (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else 0,
        bool(state_v_first or transpose_state_layout), bool(output_final_state), ssm_state_indices, num_accepted_tokens,
        has_initial_state, out,
        ssm_state_indices is not None if inplace_final_state is None else bool(inplace_final_state),
    )  # fmt: skip


def _check_pool(p: Problem, n: dict[str, int], chunked: bool) -> None:
    device, per_token = p.q.device, getattr(p.slots, "ndim", 1) == 2
    if p.initial_state is None and (p.in_place or p.slots is not None):
        name = "inplace_final_state" if p.slots is None else "ssm_state_indices"
        raise ValueError(f"initial_state: expected a tensor with {name}, got None")
    if chunked and (per_token or p.accepted is not None):
        name = "ssm_state_indices" if p.accepted is None else "num_accepted_tokens"
        raise ValueError(f"{name}: a slot for each token is for fused_recurrent_kda; chunk_kda takes one a sequence")
    if p.slots is not None:
        expect("ssm_state_indices", p.slots, ["N", "m"] if per_token else ["N"], n, INTEGERS, device)
        if per_token and p.in_place and p.cu_seqlens is None and n["m"] < n["T"]:
            raise ValueError(f"ssm_state_indices: expected a slot for each of T={n['T']} tokens, got m={n['m']}")
    if p.accepted is not None:
        if not per_token:
            raise ValueError("num_accepted_tokens: expected ssm_state_indices of shape [N, m] with it")
        expect("num_accepted_tokens", p.accepted, ["N"], n, INTEGERS, device)


def _check_written(name: str, x: Any) -> None:
    """This is as much of `refuse_self_overlap` as torch.compile can trace. The op checks the rest when it runs."""
    if any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name}: it is written in place, so expected memory of its own, got an expanded tensor")


def output_dtype(p: Problem, chunked: bool) -> torch.dtype:
    """Return the dtype of o, which differs between the two functions as it does in fla-core."""
    return p.q.dtype if chunked else p.v.dtype


def check_tensors(p: Problem, chunked: bool) -> None:
    n: dict[str, int] = {}
    device = p.q.device
    expect("q", p.q, ["B", "T", "H", "K"], n, FLOATS, None)
    expect("k", p.k, ["B", "T", "H", "K"], n, FLOATS, device)
    expect("v", p.v, ["B", "T", "HV", "V"], n, FLOATS, device)
    if n["H"] == 0 or n["HV"] == 0 or n["HV"] % n["H"]:
        raise ValueError(f"v: expected a head count HV that is a positive multiple of H={n['H']}, got {n['HV']}")
    if not 1 <= n["K"] <= LARGEST_K[chunked]:
        raise ValueError(f"q: expected a head size K from 1 to {LARGEST_K[chunked]}, got {n['K']}")
    if n["V"] == 0:
        raise ValueError("v: expected a head size V of at least 1, got 0")
    expect("g", p.g, ["B", "T", "HV", "K"], n, FLOATS, device)
    per_channel = not chunked and getattr(p.beta, "ndim", 3) == 4
    expect("beta", p.beta, ["B", "T", "HV", "V"] if per_channel else ["B", "T", "HV"], n, FLOATS, device)

    if p.cu_seqlens is not None:
        check_packing(p.cu_seqlens, n["B"], device)
    n["N"], n["HV*K"] = p.sequences, n["HV"] * n["K"]
    _check_pool(p, n, chunked)
    if p.initial_state is not None:
        axes = ["N" if p.slots is None else "slots", "HV", *("VK" if p.state_v_first else "KV")]
        narrow = not chunked or p.in_place or p.slots is not None
        expect("initial_state", p.initial_state, axes, n, FLOATS if narrow else [torch.float32], device)
        if p.in_place:
            _check_written("initial_state", p.initial_state)
    if p.has_initial_state is not None:
        expect("has_initial_state", p.has_initial_state, ["N"], n, [torch.bool], device)
    if p.A_log is not None:
        expect("A_log", p.A_log, ["HV"], n, FLOATS, device)
    if p.dt_bias is not None:
        expect("dt_bias", p.dt_bias, ["HV*K"], n, FLOATS, device)
    if p.out is not None:
        expect("out", p.out, ["B", "T", "HV", "V"], n, [output_dtype(p, chunked)], device)
        _check_written("out", p.out)


def validate(chunked: bool = True, **arguments: Any) -> Problem:
    """Both steps at once."""
    p = problem_of(**arguments)
    check_tensors(p, chunked)
    return p
