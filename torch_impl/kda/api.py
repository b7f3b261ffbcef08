"""The public KDA functions. Their arguments, and the order of them, are those of their namesakes in fla-core 0.6.2."""

from typing import Any

import torch
from torch import Tensor

from .across import across_ranks
from .keywords import ignore
from .ops import call
from .stages import intermediate_states
from .validate import UNSTATED, problem_of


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
    use_gate_in_kernel: bool = UNSTATED,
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
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    inplace_final_state: bool | None = None,
    out: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    transpose_state_layout: bool = False,
    cu_seq_lens_q: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention in its chunkwise form, for training and prefill. Differentiable and deterministic.

    Args:
        q, k: [B, T, H, K], in bf16, fp16 or fp32. q's dtype sets the accuracy.
        v: [B, T, HV, V]. Value head j reads key head j // (HV / H).
        g: [B, T, HV, K], the log decay; with `use_gate_in_kernel`, the gate's raw input.
        beta: [B, T, HV]; with `use_beta_sigmoid_in_kernel`, a logit.
        scale: multiplies the output; K^-1/2 by default.
        initial_state: fp32 [N, HV, K, V], or [N, HV, V, K] with `state_v_first`.
        use_qk_l2norm_in_kernel: divide q and k by sqrt(sum of squares + 1e-6).
        use_gate_in_kernel: the log decay is -exp(A_log) * softplus(g + dt_bias) or, with `lower_bound`,
            lower_bound * sigmoid(exp(A_log) * (g + dt_bias)). A_log is [HV] and dt_bias [HV * K]. With either of
            them, the flag must be given: if it is False, they are not read.
        allow_neg_eigval: beta is 2 * sigmoid.
        cu_seqlens: [N + 1] bounds of N sequences packed into B = 1. Tokens after the last one give zeros.
        cu_seqlens_cpu: the same values on the host, so that checking them does not wait for the GPU.
        cp_context: from `build_cp_context`. The tensors are then this rank's part of the pack, whose bounds replace
            `cu_seqlens`. Every rank must make the call, and its backward. No state can be given or returned.
        return_intermediate_states: also return the state before every 64th token, as [B, chunks, HV, K, V].
        ssm_state_indices: [N] slots. `initial_state` is then a pool [slots, HV, K, V] in any of the three dtypes.
            A sequence whose slot is negative or past the pool gives zeros, and writes nothing.
        inplace_final_state: the final states overwrite the initial ones. The default is to do so in a pool.
            An empty sequence then writes nothing. The states must not share memory with another argument.
        out: where o goes. It may share memory with an input, at the cost of a copy.
        has_initial_state: bool [N]. A sequence for which it is False starts from zeros, whatever its state holds.
        transpose_state_layout: fla's earlier name for `state_v_first`.
        cu_seq_lens_q: transformers' name for `cu_seqlens`, which wins if both are given.
        kwargs: speed hints and a trainer's keywords are ignored. Any other that holds a tensor is refused, and so
            is any that changes the result in fla-core, vLLM or SGLang.

    Returns:
        o [B, T, HV, V] in q's dtype, and the final state if `output_final_state`, else None. In place, the second
        result is `initial_state` itself. A call with a pool, in place or with `out` has no backward.

    Example:
        >>> q, k, v, g = (torch.randn(1, 512, 4, 128, device="cuda").bfloat16() for _ in range(4))
        >>> beta = torch.rand(1, 512, 4, device="cuda")
        >>> o, state = chunk_kda(q, k, v, -g.abs(), beta, use_qk_l2norm_in_kernel=True, output_final_state=True)
    """
    if kwargs:
        ignore("chunk_kda", kwargs)
    p = problem_of(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, state_v_first, cu_seqlens,
        safe_gate, ssm_state_indices, num_accepted_tokens, inplace_final_state, out, transpose_state_layout,
        has_initial_state, cu_seq_lens_q,
    )  # fmt: skip
    if cp_context is not None:
        eagerly = torch.compiler.disable(across_ranks) if torch.compiler.is_compiling() else across_ranks
        return eagerly(p, cp_context, return_intermediate_states, use_graph), None
    if return_intermediate_states:
        states = intermediate_states(p, cu_seqlens_cpu, kwargs.get("chunk_size", 64))
        return *call(p, cu_seqlens_cpu, True), states  # type: ignore[return-value]
    return call(p, cu_seqlens_cpu, True)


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
    use_gate_in_kernel: bool = UNSTATED,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    safe_gate: bool = False,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    inplace_final_state: bool | None = None,
    out: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    transpose_state_layout: bool = False,
    cu_seq_lens_q: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention token by token, for decoding. It has no backward.

    Arguments and results are as for `chunk_kda`, except that:
        beta may be [B, T, HV, V], with a value for each channel of v.
        initial_state may always be bf16 or fp16 too, and o has v's dtype.
        ssm_state_indices may be [N, m], for speculative decoding. Sequence n then starts from the slot
            [n, num_accepted_tokens[n] - 1], and writes the state after its token t to the slot [n, t].

    Example:
        >>> o, _ = fused_recurrent_kda(q, k, v, g, beta, initial_state=pool, ssm_state_indices=slots)
    """
    if kwargs:
        ignore("fused_recurrent_kda", kwargs)
    p = problem_of(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, state_v_first, cu_seqlens,
        safe_gate, ssm_state_indices, num_accepted_tokens, inplace_final_state, out, transpose_state_layout,
        has_initial_state, cu_seq_lens_q,
    )  # fmt: skip
    return call(p, kwargs.get("cu_seqlens_cpu"), False)
