"""Honest kernels in several styles, and wrong ones, for the attention ops, the cache write, and add and RMSNorm."""

import itertools

import torch
import torch.nn.functional as F
from fused_kernels import by_fault

FP8 = torch.float8_e4m3fn


def online_softmax(q, k, v, is_seen, scale, softcap=0.0, sinks=None, splits=1, fault=None):
    """One sequence, as a fused kernel does it: in parts whose weights are rounded, and which are then merged."""
    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    heads = torch.arange(q.shape[1], device=q.device)
    k, v = (x.float()[:, heads % k.shape[1] if fault == "heads-tiled" else heads // group] for x in (k, v))
    scores = torch.einsum("thd,shd->ths", q.float(), k)
    if softcap and fault == "cap-before-scale":
        scores = softcap * (scores / softcap).tanh() * scale
    elif softcap:
        capped = softcap * (scores * scale / softcap).tanh()
        scores = capped.detach() + (scores - scores.detach()) * scale if fault == "cap-has-no-derivative" else capped
    else:
        scores = scores * scale
    scores = scores.masked_fill(~is_seen[:, None], -1e30 if fault == "finite-mask" else -torch.inf)
    if sinks is None:
        sinks = scores.new_full(q.shape[1:2], -torch.inf)
    sinks = (sinks.float() * (scale if fault == "sinks-scaled" else 1)).expand(scores.shape[:2])[..., None]
    maximum = torch.cat([scores.detach(), sinks], -1).amax(-1, True)
    maximum = maximum.clamp(min=0) if fault == "maximum-from-0" else maximum.nan_to_num(torch.nan, neginf=0)
    total, o = (sinks - maximum).exp() * (splits if fault == "a-sink-in-each-part" else 1), 0
    for part, values in zip(scores.tensor_split(splits, -1), v.tensor_split(splits), strict=True):
        weights = (part - maximum).exp()
        rounded = weights + (weights.to(dtype).float() - weights).detach()
        total, o = total + weights.sum(-1, True), o + torch.einsum("ths,shd->thd", rounded, values)
    lse = (maximum + (total.log2() if fault == "lse-in-base-2" else total.log()))[..., 0]
    return (o / (total if fault == "empty-is-nan" else total.where(total != 0, 1))).to(dtype), lse


def band(queries, keys, diagonal, left, right, device):
    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] - diagonal
    return ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))


def paged(fault=None, splits=3):
    def kernel(
        q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, scale, *, window_left=-1, softcap=0.0, sinks=None,
        k_scale=None, v_scale=None, return_lse=False,
    ):  # fmt: skip
        page, results = k_cache.shape[1], []
        if fault == "assumes-dense-pages":
            k_cache = k_cache.as_strided(k_cache.shape, torch.empty(k_cache.shape, device="meta").stride())
        elif fault == "values-are-the-last-channels" and v_cache.shape != k_cache.shape:
            v_cache = k_cache[..., -v_cache.shape[-1] :]
        elif fault == "one-scale":
            v_scale = k_scale
        for own, pages, count in zip(
            q.split(cu_seqlens_q.diff().tolist()), block_table, seq_lens.tolist(), strict=True
        ):
            used = -(-count // page)
            if fault == "pages-in-order":
                pages = pages[:used].sort().values
            elif fault == "reads-one-page-more":
                used += 1
            k, v = (x[pages[:used]].flatten(0, 1) for x in (k_cache, v_cache))
            if k_scale is not None:
                k, v = (k.float() * k_scale).to(q.dtype), (v.float() * v_scale).to(q.dtype)
            diagonal = count - (1 if fault == "queries-see-each-other" else len(own))
            left = window_left + (fault == "window-one-longer" and window_left >= 0)
            left = -1 if fault == "window-of-0-is-none" and left == 0 else left
            place = torch.arange(len(k), device=q.device)
            is_seen = band(len(own), len(k), diagonal, left, 0, q.device) & (place < count)
            if fault == "a-masked-first-tile-is-nan" and len(own) > 1 and count > 32:
                first = int(is_seen[0].byte().argmax()) // 32 * 32
                own = own.where(is_seen[:, first : first + 32].any(1)[:, None, None], torch.nan)
            elif fault == "first-4096-keys":
                is_seen &= place < 4096
            elif fault == "full-last-page-dropped" and count % page == 0:
                is_seen &= place < count - page
            if fault == "reads-one-page-more":
                v[count : -(-count // page) * page] = 0
            elif fault != "masks-only-scores":
                v[count:] = 0
            results.append(online_softmax(own, k, v, is_seen, scale, softcap, sinks, splits, fault))
        o, lse = map(torch.cat, zip(*results, strict=True))
        return (o, lse) if return_lse else o

    return kernel


def as_flash_attention(
    q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, num_splits=0, return_softmax_lse=False,
):  # fmt: skip
    """It has the signature and the layouts of `flash_attn_with_kvcache`."""
    B, T, H, D = q.shape
    assert causal and k is None and v is None
    bounds = torch.arange(B + 1) * T
    options = {"window_left": window_size[0], "softcap": softcap, "return_lse": True}
    o, lse = paged()(
        q.flatten(0, 1), k_cache, v_cache, block_table, cache_seqlens, bounds, softmax_scale or D**-0.5, **options
    )
    o, lse = o.view(B, T, H, -1), lse.nan_to_num(neginf=torch.inf).view(B, T, H).mT
    return (o, lse) if return_softmax_lse else o


def as_flashinfer(out, query, k_pages, v_pages, kv_indptr, kv_indices, kv_last_page_len, sm_scale, sliding_window=None):
    """An eager decode, which writes into `out`, and has FlashInfer's lists of pages."""
    for n, (start, end) in enumerate(itertools.pairwise(kv_indptr.tolist())):
        count = max(0, (end - start - 1) * k_pages.shape[1] + int(kv_last_page_len[n]))
        k, v = (
            x[kv_indices[start:end]].flatten(0, 1)[:count][-(sliding_window or count) :] for x in (k_pages, v_pages)
        )
        scores = torch.einsum("kgd,skd->kgs", query[n].unflatten(0, (k.shape[1], -1)).float(), k.float()) * sm_scale
        out[n] = torch.einsum("kgs,skd->kgd", scores.softmax(-1).to(v.dtype), v).flatten(0, 1)


HONEST_PAGED = {"split": paged(), "flash-attention": as_flash_attention, "flashinfer": as_flashinfer}
WRONG_PAGED = by_fault(
    paged,
    {
        "gpt-oss-bf16": "sinks-scaled a-sink-in-each-part window-one-longer",
        "decode-fp32": "heads-tiled pages-in-order",
        "deepseek-mla-bf16": "values-are-the-last-channels",
        "only-its-own-token-fp32": "window-of-0-is-none",
        "prefill-in-a-window-fp16": "a-masked-first-tile-is-nan",
        "long-and-short-fp16": "first-4096-keys",
        "regime=lowest-fp32": "finite-mask",
        "regime=all-scores-low-fp32": "maximum-from-0",
        "regime=empty-fp32": "empty-is-nan",
        "regime=interleaved-fp32": "assumes-dense-pages",
        "regime=page-edges-fp32": "full-last-page-dropped",
        "regime=nan-after-the-end-fp32": "masks-only-scores",
        "regime=nan-in-free-pages-fp32": "reads-one-page-more",
        "every-option-fp32": "cap-before-scale lse-in-base-2 one-scale queries-see-each-other",
    },
)


def packed(fault=None):
    def kernel(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, bottom_right=True,
    ):  # fmt: skip
        if fault == "one-table-if-totals-are-equal" and len(q) == len(k):
            cu_seqlens_k = cu_seqlens_q
        of_queries, of_keys = (list(itertools.pairwise(x.tolist())) for x in (cu_seqlens_q, cu_seqlens_k))
        outputs = []
        for (start, end), (first, last) in zip(of_queries, of_keys, strict=True):
            if fault == "sees-the-next-sequence" and not causal:
                last = min(last + 1, len(k))
            is_bottom_right = {"always-top-left": False, "always-bottom-right": True}.get(fault, bottom_right)
            diagonal = (last - first) - (end - start) if is_bottom_right else 0
            if fault == "diagonal-never-negative":
                diagonal = max(diagonal, 0)
            is_seen = band(
                end - start, last - first, diagonal, window_size[0], 0 if causal else window_size[1], q.device
            )
            if fault == "keys-up-to-max_seqlen_q":
                is_seen[:, max_seqlen_q:] = False
            keys, values = k[first:last], v[first:last]
            if fault == "no-dk-in-the-last-tile":
                keys = torch.cat([keys[:64], keys[64:].detach()])
            scale = softmax_scale or q.shape[-1] ** -0.5
            o = online_softmax(q[start:end], keys, values, is_seen, scale, softcap, fault=fault)[0]
            is_past_an_empty_one = any(a == b for a, b in of_queries[: len(outputs)])
            outputs.append(o * 0 if fault == "stops-at-an-empty-sequence" and is_past_an_empty_one else o)
        return torch.cat(outputs)

    return kernel


def as_one_masked_call(query, key, value, cu_seqlens, max_seqlen, scale=None, window_size=(-1, -1), enable_gqa=False):
    """Self-attention only, by one call of torch's. As in torch's `varlen_attn`, a causal mask is a window."""
    sequence = torch.bucketize(torch.arange(len(query), device=query.device), cu_seqlens.contiguous(), right=True)
    is_seen = (sequence == sequence[:, None]) & band(len(query), len(key), 0, *window_size, query.device)
    heads_first = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, is_seen, scale=scale, enable_gqa=enable_gqa)[0].transpose(0, 1)


HONEST_PACKED = {"each-sequence": packed(), "one-masked-call": as_one_masked_call}
WRONG_PACKED = by_fault(
    packed,
    {
        "groups-of-3-bf16": "heads-tiled",
        "bottom-right-bf16": "one-table-if-totals-are-equal always-top-left diagonal-never-negative empty-is-nan",
        "top-left-bf16": "always-bottom-right",
        "empty-sequences-bf16": "no-dk-in-the-last-tile stops-at-an-empty-sequence",
        "shifted-window-fp16": "sees-the-next-sequence",
        "T=64,softcap=2.0-fp32": "cap-before-scale cap-has-no-derivative",
        "regime=lowest-fp32": "finite-mask",
        "regime=all-scores-low-fp32": "maximum-from-0",
        "T=64,keys=more,group=2-fp16": "keys-up-to-max_seqlen_q",
    },
)


def write(fault=None):
    def kernel(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
        if fault == "values-with-the-keys-stride":
            value = value.as_strided(value.shape, key.stride())
        elif fault == "one-scale":
            v_scale = k_scale
        is_real = slot_mapping > 0 if fault == "slot-0-is-padding" else slot_mapping >= 0
        if fault in ("padding-wraps", "padding-goes-to-slot-0"):
            is_real = torch.ones_like(is_real)
        slots = slot_mapping[is_real].clamp(min=0 if fault == "padding-goes-to-slot-0" else -1)
        page = key_cache.shape[1]
        places = slots // page, slots & page - 1 if fault == "page-is-a-power-of-two" else slots % page
        for rows, cache, scale in ((key[is_real], key_cache, k_scale), (value[is_real], value_cache, v_scale)):
            if kv_cache_dtype == "fp8":
                rows = rows.float() * (1 / scale)
                if fault == "overflow-is-nan":
                    rows = rows.where(rows.abs() <= 464, torch.nan)
                elif fault == "truncates":
                    rows = (rows.view(torch.int32) & -(2**20)).view(torch.float32)
                elif fault == "flushes-subnormals":
                    rows = rows * (rows.abs() >= 2**-6)
                rows = rows.clamp(-448, 448).to(FP8)
            elif fault == "through-fp16":
                rows = rows.half().to(cache.dtype)
            elif fault == "adds-zero":
                rows = rows + 0
            elif fault == "blends-with-the-old":
                rows = cache[places] * 0 + rows
            if fault == "writes-to-a-copy":
                cache = cache.contiguous()
            elif fault == "first-4096-channels":
                cache, rows = (x[..., : 4096 // rows.shape[-1], :] for x in (cache, rows))
            cache[places] = rows

    return kernel


HONEST_WRITES = {"by-reciprocal": write()}
WRONG_WRITES = by_fault(
    write,
    {
        "special-values-bf16": "slot-0-is-padding through-fp16 adds-zero blends-with-the-old",
        "padded-batch-bf16": "padding-wraps padding-goes-to-slot-0 writes-to-a-copy",
        "fp8-llama-heads-bf16": "one-scale truncates",
        "fp8=true,regime=saturated-fp32": "overflow-is-nan",
        "fp8=true,regime=tiny-fp32": "flushes-subnormals",
        "regime=only-value-strided-fp32": "values-with-the-keys-stride",
        "odd-rows-fp32": "page-is-a-power-of-two",
        "wide-rows-bf16": "first-4096-channels",
    },
)


def add_and_norm(fault=None, rounds_the_sum=True):
    def kernel(x, residual, weight, eps):
        total = x.float() + residual.float()
        stored = total.to(x.dtype)
        total = stored.float() if rounds_the_sum else total
        squares = {"squares-in-16-bits": stored.square().float(), "norm-of-x": x.float().square()}.get(
            fault, total.square()
        )
        mean = squares.sum(-1, True) / (x.shape[-1] - (fault == "divides-by-one-less"))
        y = total / (mean.sqrt() + eps) if fault == "eps-outside" else total * (mean + eps).rsqrt()
        if fault == "no-gradient-through-the-sum":
            stored = stored.detach()
        elif fault == "sum-in-bf16":
            stored = stored.bfloat16().to(x.dtype)
        return (y * weight.float()).to(x.dtype), stored

    return kernel


def in_place(fault=None):
    @torch.no_grad()
    def kernel(input, residual, weight, epsilon):
        y, total = add_and_norm(rounds_the_sum=False)(input, residual, weight, epsilon)
        (input.contiguous() if fault == "writes-to-a-copy" else input).copy_(y)
        if fault != "residual-not-written":
            residual.copy_(total)

    return kernel


def as_llama(hidden_states, weight, bias, residual=None, eps=1e-5, prenorm=False):
    """Eager code, with the signature of flash-attention's `rms_norm_fn`."""
    total = hidden_states + residual
    y = weight * (total.float() * (total.float().square().mean(-1, True) + eps).rsqrt()).to(total.dtype)
    return (y, total) if prenorm else y


HONEST_NORMS = {
    "returning": add_and_norm(),
    "in-place": in_place(),
    "returning-its-inputs": lambda x, r, w, eps: in_place()(x, r, w, eps) or (x, r),
    "eager": as_llama,
}
WRONG_NORMS = by_fault(
    add_and_norm,
    {
        "usual-fp32": "norm-of-x no-gradient-through-the-sum sum-in-bf16",
        "regime=tiny-rows-fp32": "eps-outside",
        "odd-width-bf16": "divides-by-one-less",
        "large-residual-fp16": "squares-in-16-bits",
    },
) | by_fault(in_place, {"usual-fp32": "residual-not-written", "regime=spare-room-fp32": "writes-to-a-copy"})
