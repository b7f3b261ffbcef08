"""The fp8 matmul of Hopper's tensor cores, bit for bit in integers, as arXiv 2511.10909 describes it."""

import torch

TERMS, KEPT = 32, 13
_NO_EXPONENT = -500  # that of a zero


def _fields(x):
    """Return the signed significands of e4m3 as integers, with three bits after the point, and the exponents."""
    bits = x.contiguous().view(torch.uint8).long()
    exponent = bits >> 3 & 15
    significand = (bits & 7) + 8 * (exponent > 0)
    exponent = (exponent.clamp(min=1) - 7).where(significand > 0, _NO_EXPONENT)
    return significand * (1 - 2 * (bits >> 7)), exponent


def _shifted(x, by):
    """Multiply by 2^by, and drop what falls after the point."""
    return x.sign() * (x.abs() << by.clamp(0, 30) >> (-by).clamp(0, 62))


def wgmma(a, b, kept=KEPT):
    """Return [M, K] times [K, N] in fp32, summed in one accumulator."""
    (left, left_exponents), (right, right_exponents) = _fields(a), _fields(b.T)
    total = torch.zeros(len(left), len(right), dtype=torch.int64, device=a.device)  # with `kept` bits after the point
    exponent = torch.full_like(total, _NO_EXPONENT)
    for start in range(0, a.shape[1], TERMS):
        part = slice(start, start + TERMS)
        products = left[:, None, part] * right[None, :, part]
        exponents = left_exponents[:, None, part] + right_exponents[None, :, part]
        largest = torch.maximum(exponent, exponents.amax(-1))
        aligned = _shifted(products, kept - 6 + exponents - largest[..., None])
        total = _shifted(total, exponent - largest) + aligned.sum(-1)
        excess = total.double().frexp().exponent - 1 - kept
        total, exponent = _shifted(total, -excess.long()), (largest + excess).where(total != 0, _NO_EXPONENT)
    return (total * torch.exp2((exponent - kept).double())).float()


def scaled_mm(a, b, scale_a, scale_b, out_dtype, promotes_after=128, kept=KEPT):
    """Scales by block need a promotion after each."""
    if scale_b.shape[1] not in (1, b.shape[1]):
        scale_b = scale_b.repeat_interleave(128, 1)[:, : b.shape[1]]
    y = 0
    for start in range(0, a.shape[1], promotes_after):
        part, block = slice(start, start + promotes_after), min(start // 128, len(scale_b) - 1)
        y = y + wgmma(a[:, part], b[part], kept) * scale_a[:, block, None] * scale_b[block]
    return y.to(out_dtype)
