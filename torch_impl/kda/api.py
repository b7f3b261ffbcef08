"""The public KDA functions. Their arguments, and the order of them, are those of their namesakes in fla-core 0.6.0."""

from typing import Any

import torch
from torch import Tensor

from ..launch import on_device_of
from .ops import chunk_op, recurrent_op
from .prepare import FOR_TRACE, prepare
from .scan import scan_outputs, scan_states
from .sequences import by_token, check_bounds, plan_chunks
from .validate import validate


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention in its chunkwise form, for training and prefill. Differentiable and deterministic.

    Args:
        q, k: [B, T, H, K], in bf16, fp16 or fp32.
        v: [B, T, HV, V], in q's dtype. Value head j reads key head j // (HV / H).
        g: [B, T, HV, K], the log decay; with `use_gate_in_kernel`, the gate's raw input.
        beta: [B, T, HV]; with `use_beta_sigmoid_in_kernel`, a logit.
        scale: multiplies the output; K^-1/2 by default.
        initial_state: fp32 [N, HV, K, V], or [N, HV, V, K] with `state_v_first`.
        use_qk_l2norm_in_kernel: divide q and k by sqrt(sum of squares + 1e-6).
        use_gate_in_kernel: the log decay is -exp(A_log) * softplus(g + dt_bias) or, with `lower_bound`,
            lower_bound * sigmoid(exp(A_log) * (g + dt_bias)). A_log is [HV] and dt_bias [HV * K].
        allow_neg_eigval: beta is 2 * sigmoid.
        cu_seqlens: [N + 1] bounds of N sequences packed into B = 1. Tokens after the last one give zeros.
        cu_seqlens_cpu: the same values on the host, so that checking them does not wait for the GPU.

    Returns:
        o [B, T, HV, V] in v's dtype, and the final state if `output_final_state`, else None.
    """
    p, on_host = validate(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, use_gate_in_kernel=use_gate_in_kernel, A_log=A_log,
        dt_bias=dt_bias, lower_bound=lower_bound, safe_gate=safe_gate,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu, state_v_first=state_v_first,
        return_intermediate_states=return_intermediate_states, cp_context=cp_context, **kwargs,
    )  # fmt: skip
    o, final_state = chunk_op(*p, on_host)
    return o, final_state if output_final_state else None


def fused_recurrent_kda(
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
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention token by token, for decoding. Arguments and results as for `chunk_kda`; no backward."""
    p, on_host = validate(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, use_gate_in_kernel=use_gate_in_kernel, A_log=A_log,
        dt_bias=dt_bias, lower_bound=lower_bound, use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval, cu_seqlens=cu_seqlens, state_v_first=state_v_first, **kwargs,
    )  # fmt: skip
    o, final_state = recurrent_op(*p, on_host)
    return o, final_state if output_final_state else None


@torch.no_grad()
def chunk_kda_stages(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> dict[str, Tensor]:
    """Run the forward kernels of `chunk_kda` and return what each stage produced, by name.

    `decay` and `states` have one row per chunk, [chunks, HV, ...]; `final_state` is as `chunk_kda` returns it; the
    rest are [B, T, HV, ...]. The last axis of `Akk` is the chunk size that the kernels chose.
    """
    p, _ = validate(q, k, v, g, beta, **{**options, "output_final_state": True})
    B, T = q.shape[:2]
    if p.cu_seqlens is not None:
        check_bounds(p.cu_seqlens, T)
    with on_device_of(p.q):
        chunks = plan_chunks(B, T, p.chunk_size, p.cu_seqlens)
        x = prepare(p, chunks, FOR_TRACE)
        o, final_state = scan_outputs(p, chunks, x)
        states, D = scan_states(p, chunks, x)

    strength = x.scalars[:, :, 0]
    blocks = {"log_decay": x.g, "strength": strength, "Akk": x.Akk * strength[..., None], "D": D}
    blocks |= {name: getattr(x, name) for name in ("q_in", "k_in", "k_out", "Aqk", "inverse", "W", "U")}
    stages = {name: by_token(y, chunks, B, T) for name, y in blocks.items()}
    used = chunks.slots if chunks.table is None else int(chunks.table[2 * chunks.sequences + 1])
    return stages | {"decay": x.decay[:used], "states": states[:used].mT, "o": o, "final_state": final_state}
