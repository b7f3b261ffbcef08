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
    """Compute Kimi Delta Attention chunk by chunk, for training and prefill. It is differentiable and deterministic.

    Args:
        q, k: [B, T, H, K], in bf16, fp16 or fp32. q's dtype sets the accuracy.
        v: [B, T, HV, V]. Value head j reads key head j // (HV / H).
        g: [B, T, HV, K], the log decay. With `use_gate_in_kernel`, it is the gate's raw input.
        beta: [B, T, HV], the strength of each write.
        scale: The factor of the output, by default K^-1/2.
        initial_state: fp32 [N, HV, K, V], for N sequences.
        output_final_state: Whether to return the state after each sequence.
        use_qk_l2norm_in_kernel: Whether to divide q and k by sqrt(sum of squares + 1e-6).
        use_gate_in_kernel: Whether the log decay is -exp(A_log) * softplus(g + dt_bias).
        use_beta_sigmoid_in_kernel: Whether beta is a logit.
        allow_neg_eigval: Whether beta is 2 * sigmoid of that logit.
        safe_gate: Whether to require a `lower_bound` in [-5, 0). The kernels are safe for any gate without it.
        lower_bound: With it, the log decay is lower_bound * sigmoid(exp(A_log) * (g + dt_bias)) instead.
        disable_recompute, use_graph, max_num_seqs: fla-core's speed hints, which change no result.
        return_intermediate_states: Whether to return a third result: the state before every 64th token, as
            [B, chunks, HV, K, V].
        state_v_first, transpose_state_layout: Whether states are [N, HV, V, K]. The second is fla-core's earlier name.
        cu_seqlens: [N + 1] bounds of N sequences packed into B = 1. Tokens after the last one give zeros.
        cu_seqlens_cpu: The same values on the host, so that checking them does not wait for the GPU.
        cp_context: The result of `build_cp_context`. The tensors are then this rank's part of the pack, whose bounds
            replace `cu_seqlens`. Every rank must make the call, and its backward. No state can be given or returned.
        A_log, dt_bias: The gate's parameters, [HV] and [HV * K]. With either, `use_gate_in_kernel` must be given. If
            it is False, they are not read.
        ssm_state_indices: [N] slots. `initial_state` is then a pool [slots, HV, K, V] in any of the three dtypes.
            A sequence whose slot is negative or past the pool gives zeros, and writes nothing.
        num_accepted_tokens: It is refused here, since only `fused_recurrent_kda` keeps a state for each token.
        inplace_final_state: Whether the final states overwrite the initial ones. The default is to do so in a pool.
            An empty sequence then writes nothing. The states must not share memory with another argument.
        out: Where o goes. It may share memory with an input, at the cost of a copy.
        has_initial_state: bool [N]. A sequence for which it is False starts from zeros, whatever its state holds.
        cu_seq_lens_q: transformers' name for `cu_seqlens`, which wins if both are given.
        kwargs: Speed hints and a trainer's keywords are ignored. Any other that holds a tensor is refused, and so
            is any that changes the result in fla-core, vLLM or SGLang.

    Returns:
        o [B, T, HV, V] in q's dtype, and the final state if `output_final_state`, else None. In place, the second
        result is `initial_state` itself. A call with a pool, in place or with `out` has no backward.

    Example:
        >>> q, k, v, g = (torch.randn(1, 512, 4, 128, device="cuda").bfloat16() for _ in range(4))
        >>> beta = torch.rand(1, 512, 4, device="cuda")
        >>> o, _ = torch_impl.chunk_kda(q, k, v, -g.abs(), beta, use_qk_l2norm_in_kernel=True)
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
    """Compute Kimi Delta Attention token by token, for decoding. It has no backward.

    Args:
        q, k, v, g: As in `chunk_kda`.
        beta: [B, T, HV], or [B, T, HV, V] with a value for each channel of v.
        initial_state: As in `chunk_kda`, but it may always be bf16 or fp16 too.
        ssm_state_indices: [N] slots, as in `chunk_kda`, or [N, m] for speculative decoding. Sequence n then writes
            the state after its token t to the slot [n, t].
        num_accepted_tokens: [N]. Sequence n starts from the slot [n, num_accepted_tokens[n] - 1], or else from [n, 0].
        scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval: As in `chunk_kda`.
        use_gate_in_kernel, A_log, dt_bias, lower_bound, safe_gate: The gate, as in `chunk_kda`.
        output_final_state, inplace_final_state, has_initial_state, state_v_first, transpose_state_layout: The states'
            options, as in `chunk_kda`.
        cu_seqlens, cu_seq_lens_q, out, kwargs: As in `chunk_kda`.

    Returns:
        o [B, T, HV, V] in v's dtype, and the final state as `chunk_kda` returns it.

    Example:
        >>> q, k, v, g = (torch.randn(2, 1, 4, 128, device="cuda") / 16 for _ in range(4))
        >>> beta, pool = torch.rand(2, 1, 4, device="cuda"), torch.zeros(8, 4, 128, 128, device="cuda")
        >>> slots = torch.tensor([5, 0], device="cuda")
        >>> o, _ = torch_impl.fused_recurrent_kda(q, k, v, -g.abs(), beta, initial_state=pool, ssm_state_indices=slots)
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
