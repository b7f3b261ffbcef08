"""Calling a paged kernel that has vLLM's, flash-attention's, FlashMLA's or FlashInfer's parameters."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_ref import serving_attention as reference

from ....declare import Inputs, Kernel
from ..attending import call_for_output, spellings_of_attention
from ..binding import Binding, Spelling, argument, derived, refusal
from ..caches import spellings_of_a_cache
from ..signatures import SPELLINGS, names_of

_CAUSAL = ("is_causal", *SPELLINGS["is_causal"])
_LENGTHS = ("seq_lens", "cache_seqlens", "seqused_k", "context_lens", "kv_lens", "seqlens", "b_seq_len")
_VALUE_SIZE = ("head_dim_v", "v_head_dim", "kv_lora_rank")


def _is_latent(arguments: Inputs) -> bool:
    """Whether the values are the first channels of the keys, as in MLA. No other case has narrower values."""
    return bool(arguments["v_cache"].shape[-1] < arguments["k_cache"].shape[-1])


def _as_bounds(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0)).int()


def _query_bounds(arguments: Inputs) -> Tensor:
    if arguments["cu_seqlens_q"] is not None:
        return arguments["cu_seqlens_q"]
    return torch.arange(len(arguments["seq_lens"]) + 1, dtype=torch.int32, device=arguments["q"].device)


def _page_counts(arguments: Inputs) -> Tensor:
    return -(-arguments["seq_lens"] // arguments["k_cache"].shape[1])


def _page_bounds(arguments: Inputs) -> Tensor:
    return _as_bounds(_page_counts(arguments))


def _pages_in_use(arguments: Inputs) -> Tensor:
    table = arguments["block_table"]
    return table[torch.arange(table.shape[1], device=table.device) < _page_counts(arguments)[:, None]]


def _last_page_lengths(arguments: Inputs) -> Tensor:
    return arguments["seq_lens"] - (_page_counts(arguments) - 1).clamp(min=0) * arguments["k_cache"].shape[1]


def _room_in_the_table(arguments: Inputs) -> int:
    return arguments["block_table"].shape[1] * arguments["k_cache"].shape[1]


def _descale(name: str) -> Callable[[Inputs], Tensor | None]:
    """flash-attention has a scale for each sequence and key head."""

    def expanded(arguments: Inputs) -> Tensor | None:
        scale = arguments[name]
        return None if scale is None else scale.expand(len(arguments["seq_lens"]), arguments["k_cache"].shape[2])

    return expanded


_SPELLINGS = (
    argument("k_cache", "key_cache", "k_pages", "k_buffer", "kv_cache", "k", "key"),
    argument("v_cache", "value_cache", "v_pages", "v_buffer", "v", "value"),
    argument("block_table", "block_tables", "page_table", "page_tables"),
    argument(*_LENGTHS),
    Spelling(("cu_seqlens_q", "query_start_loc", "qo_indptr", "cu_seq_q"), _query_bounds, ("cu_seqlens_q",)),
    argument("max_seqlen_q", "max_query_len", "max_q"),
    argument("sinks", "sink", "s_aux", "learnable_sink", "attn_sink"),
    argument("return_lse", "return_softmax_lse"),
    *spellings_of_attention(lambda arguments: True),
    *spellings_of_a_cache("k_cache"),
    derived(*_CAUSAL, value=lambda arguments: True),
    derived("max_seqlen_k", "max_seq_len", "max_context_len", "max_k", value=_room_in_the_table),
    Spelling(("k_descale",), _descale("k_scale"), ("k_scale",)),
    Spelling(("v_descale",), _descale("v_scale"), ("v_scale",)),
    derived("kv_quant_mode", value=lambda arguments: int(arguments["k_scale"] is not None)),  # vLLM's, for each tensor
    *(derived(name, value=lambda arguments: None) for name in ("q_descale", "alibi_slopes")),
    Spelling(_VALUE_SIZE, lambda arguments: arguments["v_cache"].shape[-1], ("v_cache",), _is_latent),
    derived("is_mla", value=_is_latent),
    # FlashInfer lists the pages in use, one sequence after another.
    Spelling(("kv_indices", "paged_kv_indices"), _pages_in_use, ("block_table",)),
    Spelling(("kv_indptr", "paged_kv_indptr"), _page_bounds, ("block_table",)),
    Spelling(("kv_last_page_len", "paged_kv_last_page_len", "last_page_len"), _last_page_lengths, ("seq_lens",)),
)
# `flash_attn_varlen_func` has only this. Its forks that have lengths too forbid giving both.
_LENGTHS_AS_BOUNDS = Spelling(("cu_seqlens_k",), lambda arguments: _as_bounds(arguments["seq_lens"]), ("seq_lens",))


def _as_a_batch(given: Inputs) -> Inputs | None:
    """The arguments with q as [sequences, queries, H, D]. None if the sequences have different counts of queries."""
    q, sequences = given["q"], len(given["seq_lens"])
    if len(q) != sequences * given.get("max_seqlen_q", 1):
        return None
    others = {name: x for name, x in given.items() if name not in ("cu_seqlens_q", "max_seqlen_q")}
    return others | {"q": q.unflatten(0, (sequences, -1))}


def _in_the_ops_layout(lse: Tensor, is_heads_first: bool) -> Tensor:
    """Libraries differ on whether the logsumexp of no scores is inf or -inf."""
    if lse.ndim == 3:  # [sequences, H, queries]
        lse = lse.mT.flatten(0, 1)
    elif is_heads_first:
        lse = lse.T
    return lse.masked_fill(lse == torch.inf, -torch.inf)


def adapt(kernel: Kernel) -> Kernel:
    spellings = _SPELLINGS if set(_LENGTHS) & set(names_of(kernel)) else (*_SPELLINGS, _LENGTHS_AS_BOUNDS)
    binding = Binding(kernel, reference.paged_attention, spellings, hints=("max_seqlen_q",))
    takes_a_batch = binding.has("cache_seqlens") and binding.has(*_CAUSAL)  # as `flash_attn_with_kvcache` does

    def run(given: Inputs) -> object:
        q, width = given["q"], given["v_cache"].shape[-1]
        if _is_latent(given) and binding.demands("out") and not binding.has(*_VALUE_SIZE, "is_mla"):
            raise refusal("the kernel has no argument `head_dim_v`, so it may write too many channels")
        batch = _as_a_batch(given) if takes_a_batch else None
        returned = call_for_output(binding, batch or given, width)
        o, lse = returned[:2] if isinstance(returned, tuple) and len(returned) > 1 else (returned, None)
        if batch and isinstance(o, Tensor) and o.ndim == 4:
            o = o.flatten(0, 1)
        if _is_latent(given) and isinstance(o, Tensor) and o.shape == q.shape:
            raise refusal("the kernel takes the values to be as wide as the keys")
        if given.get("return_lse") and isinstance(lse, Tensor):
            lse = _in_the_ops_layout(lse, binding.has("return_softmax_lse"))
        return o, lse

    return binding.as_kernel(run)
