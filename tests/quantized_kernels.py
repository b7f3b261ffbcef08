"""Kernels for the quantising ops in plain torch: honest ones in several styles, and ones with a known fault.

Each function takes the op's arguments. Its `style` says what it does otherwise than usual.
"""

import torch
import torch.nn.functional as F

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def grouped(x, size, fill=0.0):
    return F.pad(x.float(), (0, -x.shape[-1] % size), value=fill).unflatten(-1, (-1, size))


def with_bits(x, mask, added=0):
    return ((x.view(torch.int32) + added) & mask).view(FP32)


def quantize_fp8(x, group_size, style):
    values = grouped(x, group_size, 1.0 if style == "pads with ones" else 0.0)
    largest = (values if style == "no abs" else values.abs()).amax(-1, keepdim=True)
    if style == "floor of 1e-4":
        largest = largest.clamp(min=1e-4)
    elif style == "no floor but for zeros":
        largest = largest.where(largest > 0, 1e-10)
    elif style == "adds the floor":
        largest = largest + 1e-10
    elif style != "no floor":
        largest = largest.clamp(min=1e-10)
    scales = largest / (240 if style == "the range of fnuz" else 448)
    if style == "floor on the scale":
        scales = scales.clamp(min=1e-10)
    elif style == "scale in the input's dtype":
        scales = scales.to(x.dtype).float()
    y = {
        "reciprocal": values * (1 / scales),
        "divides first": values / largest * 448,
        "in fp64": (values.double() / (largest.double() / 448)).float(),
    }.get(style, values / scales)
    if style == "truncates":
        y = with_bits(y, -(2**20))
    elif style == "ties away from zero":
        y = with_bits(y, -(2**20), 2**19).where(y.abs() >= 2**-6, y)
    elif style == "rounds twice":
        y = y.half().float()
    elif style == "flushes subnormals":
        y = y * (y.abs() >= 2**-6)
    q = y.clamp(-448, 448).flatten(-2)[..., : x.shape[-1]].contiguous().to(E4M3)
    if style == "a scale of 1 for zeros":
        scales = scales.where(values.any(-1, keepdim=True), 1)
    elif style == "a scale of 0 for zeros":
        scales = scales * values.any(-1, keepdim=True)
    elif style == "scales by column":
        scales = scales[..., 0].mT.reshape(scales.shape)
    return q, scales[..., 0]


def packed(y, style):
    sizes = SIZES.to(y.device)
    midpoints = (sizes[1:] + sizes[:-1]) / 2
    down, up = (torch.bucketize(y.abs().contiguous(), midpoints, right=right) for right in (False, True))
    steps = {"ties away from zero": up, "ties towards zero": down}.get(style, down + (up - down) * (down % 2))
    if style == "truncates":
        steps = torch.bucketize(y.abs().contiguous(), sizes[1:], right=True)
    elif style == "wraps at 7":
        steps = steps.where(y.abs() < 7, 0)
    nibbles = (steps + 8 * ((y < 0) & (steps > 0))).byte()
    low, high = nibbles[..., ::2], nibbles[..., 1::2]
    return high | low << 4 if style == "nibbles swapped" else low | high << 4


def quantize_mxfp4(x, style):
    values = grouped(x, 32)
    largest = values.abs().amax(-1, keepdim=True)
    if style == "largest in bf16":
        largest = largest.bfloat16().float()
    elif style == "floor of 1e-8":
        largest = largest.clamp(min=1e-8)
    exponents = {
        "by log2": largest.log2().floor() - 2,
        "ceil of log2": largest.log2().ceil() - 3,
        "another rule": (largest / 6).log2().ceil(),
    }.get(style, (largest.view(torch.int32) >> 23) - 129)
    exponents = exponents.clamp(-127, 127)
    if style in ("a scale of 1 for zeros", "NaN for zeros"):
        exponents = exponents.where(largest > 0, 128 if style == "NaN for zeros" else 0)
    q = packed(torch.ldexp(values, -exponents.float()).flatten(-2)[..., : x.shape[-1]], style)
    scales = (exponents[..., 0] + 127).byte()
    if style == "torch's dtypes":
        return q.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    return q, scales


def quantize_nvfp4(x, global_scale, style):
    values = grouped(x, 16)
    wanted = global_scale * (values.abs().amax(-1, keepdim=True) * (1 / 6))
    if style == "scale truncated":
        wanted = with_bits(wanted, -(2**20))
    elif style == "subnormal scales flushed":
        wanted = wanted * (wanted >= 2**-6)
    scales = wanted.clamp(max=448).to(E4M3)
    if style == "scale overflows":
        scales = scales.float().where(wanted < 464, torch.nan).to(E4M3)
    used = wanted if style == "unrounded scale" else scales.float()
    y = values / (used / global_scale) if style == "divides by zero" else values * (1 / (used * (1 / global_scale)))
    q = packed(y.nan_to_num(0).flatten(-2)[..., : x.shape[-1]], style)
    return q, scales[..., 0].view(torch.uint8)


def one_by_one(scores, k, taken):
    ids = []
    for _ in range(k):
        ids.append(scores.argmax(-1, keepdim=True))
        scores = scores.scatter(-1, ids[-1], taken)
    return torch.cat(ids, -1)


def topk_router(logits, k, renormalize, style):
    x = logits.float()
    if style == "by logsumexp" and x.abs().nan_to_num(posinf=0).amax() < 1000:
        probs = (x - x.logsumexp(-1, keepdim=True)).exp()
    elif style == "no shift":
        probs = x.exp() / x.exp().sum(-1, keepdim=True)
    elif style in ("padded with zeros", "padded with -1e30"):
        fill = 0 if style == "padded with zeros" else -1e30
        probs = F.pad(x, (0, -x.shape[-1] % 32), value=fill).softmax(-1)[:, : x.shape[-1]]
    elif style == "softmax in the input's dtype":
        probs = logits.softmax(-1).float()
    else:
        probs = x.log_softmax(-1).exp() if style == "by log_softmax" else x.softmax(-1)
    scores = probs.detach()
    if style in ("one by one", "taken ones become 0"):
        ids = one_by_one(scores, k, -1 if style == "one by one" else 0)
    elif style == "by id":
        ids = x.topk(k).indices.sort(-1).values
    elif style == "first of equals":
        ids = (scores[:, None] == scores.topk(k).values[..., None]).int().argmax(-1)
    else:
        scores = {"ranks in bf16": scores.bfloat16(), "only 512 experts": scores[:, :512]}.get(style, scores)
        ids = scores.topk(k).indices
    weights = (x if style == "raw logits" and not renormalize else probs).gather(-1, ids)
    if style == "gradient only to the chosen":
        chosen = torch.zeros_like(x, dtype=torch.bool).scatter(-1, ids, True)
        weights = x.where(chosen, x.detach()).softmax(-1).gather(-1, ids)
    total = weights.sum(-1, keepdim=True)
    total = {"sum without a gradient": total.detach(), "sum plus 1e-6": total + 1e-6}.get(style, total)
    if renormalize or style == "always renormalizes":
        weights = weights / total
    return weights.bfloat16().float() if style == "weights through bf16" else weights, ids.to(torch.int16)


def for_each(scales, shape, style):
    for axis, length in enumerate(shape):
        if scales.shape[axis] not in (1, length):
            block = -(-length // scales.shape[axis]) if style == "blocks of equal length" else 128
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, length)
    return scales


def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False, style=None):
    a, b = a.float(), b.float()
    if style == "scales in bf16":
        scale_a, scale_b = scale_a.bfloat16().float(), scale_b.bfloat16().float()
    elif style == "the first block's scale":
        scale_b = scale_b[:1]
    elif style == "flushes subnormals":
        a = a * (a.abs() >= 2**-6)
    elif style == "drops the ragged end":
        a = a * (torch.arange(a.shape[1], device=a.device) < a.shape[1] // 32 * 32)
    a, b = a * for_each(scale_a, a.shape, style), b * for_each(scale_b, b.shape, style)
    if style == "dequantizes to the result's dtype":
        a, b = a.to(out_dtype).float(), b.to(out_dtype).float()
    y = a @ b
    if style == "splits summed in the result's dtype":
        y = sum((x @ w).to(out_dtype) for x, w in zip(a.split(128, 1), b.split(128), strict=True)).float()
    if bias is not None:
        y = y + bias * (-(-a.shape[1] // 256) if style == "a bias for each split" else 1)
    return y.to(out_dtype)


def gptq_matmul(a, qweight, scales, qzeros, style):
    shifts = torch.arange(0, 32, 4, device=a.device)
    codes = qweight[:, None] >> shifts[:, None] & 15
    if style == "the top nibble keeps its sign":
        codes[:, -1] = qweight >> 28
    codes = codes.flatten(0, 1).unflatten(0, (len(scales), -1))
    zeros = torch.full_like(scales, 7 if style == "7 without zero points" else 8, dtype=torch.int64)
    if qzeros is not None:
        zeros = (qzeros[..., None] >> shifts & 15).flatten(1) + (style == "zero points plus 1")
    if style == "wraps below zero":
        zeros = (zeros - 1) % 16 + 1
    scales = scales.float().abs() if style == "unsigned scales" else scales.float()
    parts = a.float().unflatten(1, (len(scales), -1)).transpose(0, 1)
    if style == "zero points last":
        sums = parts @ codes.float() - parts.sum(-1, keepdim=True) * zeros[:, None]
    else:
        sums = parts @ (codes - zeros[:, None]).float()
    if style == "rounds each group's sum":
        sums = sums.to(a.dtype).float()
    if style == "one scale for each tile of 128" and codes.shape[1] == 32:
        scales = scales[torch.arange(len(scales)) // 4 * 4]
    return (sums * scales[:, None]).sum(0).to(a.dtype)


def awq_matmul(a, qweight, scales, qzeros, style):
    def unpacked(words, interleaved):
        nibbles = words[..., None] >> torch.arange(0, 32, 4, device=a.device) & 15
        return (nibbles.unflatten(-1, (2, 4)).mT if interleaved else nibbles).flatten(1)

    codes, zeros = unpacked(qweight, True), unpacked(qzeros, style != "zero points in order")
    weight = (codes.unflatten(0, (len(scales), -1)) - zeros[:, None]).to(a.dtype) * scales[:, None]
    return a @ weight.flatten(0, 1)


def sample(logits, top_k, top_p, style):
    x = logits.float() * (1.25 if style == "too cold" else 1)
    probs = x.exp() / x.exp().sum(-1, keepdim=True) if style == "no shift" else x.softmax(-1)
    if style == "loses the last token":
        probs[:, -1] = 0
    probs, ids = probs.sort(dim=-1, descending=True, stable=True)
    k = top_k[:, None] + {"one more than k": 1, "one fewer than k": -1}.get(style, 0)
    k = {"the first row's k": k[:1], "at most 64": k.where(k >= x.shape[1], k.clamp(max=64))}.get(style, k).clamp(min=1)
    places = torch.arange(x.shape[1], device=x.device)
    if style == "drops the ties at k":
        is_kept = (probs > F.pad(probs, (0, 1)).gather(-1, k.long())) | (places == 0)
    else:
        is_kept = probs >= probs.gather(-1, k.long() - 1) if style == "keeps the ties at k" else places < k
    probs = probs * is_kept
    total = 1 if style == "p of the whole" else probs.sum(-1, keepdim=True)
    before = probs.cumsum(-1) - (0 if style == "drops the token that crosses p" else probs)
    sums = (probs * ((before < top_p[:, None] * total) | (places == 0))).cumsum(-1)
    generator = torch.Generator().manual_seed(0) if style == "one seed for every call" else None
    share = torch.rand(1 if style == "one number for all rows" else len(x), 1, generator=generator).to(x.device)
    if style == "does not renormalize":
        share = share / sums[:, -1:]
    last = (sums < sums[:, -1:]).sum(-1, keepdim=True)
    return ids.gather(-1, torch.minimum((sums <= share * sums[:, -1:]).sum(-1, keepdim=True), last))[:, 0]


def styled(name, style):
    """Return the kernel for the op of that name in this style, with the op's own signature."""
    return {
        "topk_router": lambda logits, k, renormalize: topk_router(logits, k, renormalize, style),
        "sample": lambda logits, top_k, top_p: sample(logits, top_k, top_p, style),
    }.get(name, lambda *args, **options: globals()[name](*args, **options, style=style))


HONEST = {
    "quantize_fp8": ("reciprocal", "divides first", "in fp64"),
    "quantize_mxfp4": ("by log2", "torch's dtypes", "a scale of 1 for zeros"),
    "quantize_nvfp4": ("usual", "divides by zero"),
    "topk_router": ("by logsumexp", "by log_softmax", "one by one", "by id"),
    "scaled_mm": ("usual", "dequantizes to the result's dtype"),
    "gptq_matmul": ("usual", "zero points last"),
    "awq_matmul": ("usual",),
    "sample": ("usual", "keeps the ties at k"),
}
