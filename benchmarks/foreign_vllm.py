"""vLLM's Triton kernels, as ops. It needs `pip install vllm`, and docs/measurements.md has the results."""

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

from .foreign import bounds_of, under_test

_SPLITS = 4


def split_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sm_scale: float,
    is_mla: bool,
    return_lse: bool = False,
    logit_cap: float = 0.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sliding_window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """This kernel wants its results and its scratch from the caller."""
    rows, (page_size, _, width) = q.shape[:2], v_cache.shape[1:]
    o, lse = q.new_empty(*rows, width), q.new_empty(rows, dtype=torch.float32)
    parts = q.new_empty(*rows, _SPLITS, width + 1, dtype=torch.float32)
    options = (sm_scale, page_size, logit_cap, k_scale, v_scale, is_mla, sliding_window)
    decode_attention_fwd(q, k_cache, v_cache, o, lse, block_table, seq_lens, parts, _SPLITS, *options)
    return o, lse


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """This kernel takes one pack [D, tokens] with the channels last, and a pool of states whose slot 0 is null."""
    (B, D, T), W = x.shape, weight.shape[1]
    bounds = bounds_of(x.new_zeros(B, T) if seq_idx is None else seq_idx).int()
    slots = torch.arange(1, len(bounds), dtype=torch.int32, device=x.device)
    pool = x.new_zeros(len(bounds), W - 1, D).mT
    if initial_states is not None:
        pool[1:] = initial_states.detach()
    has_a_state = torch.full_like(slots, initial_states is not None, dtype=torch.bool)
    pack, bias = x.detach().mT.reshape(-1, D).contiguous().T, None if bias is None else bias.contiguous()
    y = causal_conv1d_fn(pack, weight.contiguous(), bias, pool, bounds, slots, has_a_state, activation)
    return y.T.view(B, T, D).mT, pool[1:]


# These three need no glue: `--kernel` may name the function itself.
UNIFIED = under_test("paged_attention", "vLLM unified", unified_attention)
PREFILL = under_test("packed_attention", "vLLM", context_attention_fwd)
CACHE_WRITE = under_test("cache_write", "vLLM", triton_reshape_and_cache_flash)
SPLIT_DECODE = under_test("paged_attention", "vLLM split decode", split_decode)
CONV = under_test("causal_conv1d", "vLLM", conv)
