"""Honest kernels in several styles, and wrong ones, for `linear_cross_entropy` and `causal_conv1d`."""

import torch
import torch.nn.functional as F


def by_fault(make, faults_by_case):
    """For each fault: the name of a quick case that catches it, and the kernel that `make` gives for it."""
    return {fault: (case, make(fault)) for case, faults in faults_by_case.items() for fault in faults.split()}


class ChunkedLoss(torch.autograd.Function):
    """As Liger's: it keeps each chunk's logits in the input's dtype, and has the gradients ready in the forward."""

    @staticmethod
    def forward(ctx, x, weight, bias, target, options):
        ctx.options = options
        ctx.save_for_backward(x, weight, bias, target)
        losses = torch.cat([loss for _, loss, _ in ChunkedLoss.chunks(x, weight, bias, target, **options)])
        return losses if options["reduction"] == "none" else losses.sum()

    @staticmethod
    def chunks(x, weight, bias, target, ignore_index, reduction, smoothing, softcap, size, fault):
        counted = target >= 0 if fault == "ignores-only-negative" else target != ignore_index
        starts = range(0, len(x), size)
        for rows in (slice(start, start + size) for start in starts):
            raw = x[rows].float() @ weight.float().T
            if fault == "logits-in-bf16":
                raw = raw.bfloat16()
            raw = raw.to(x.dtype).float()
            if bias is not None and fault != "bias-after-cap":
                raw = (raw + bias.float()).to(x.dtype).float()
            if fault == "logits-2%-large":
                raw = raw * 1.02
            if fault == "vocabulary-of-16-bits":
                raw[:, 2**16 :] -= 1e4 * (torch.arange(2**16, max(2**16, len(weight))) != target[rows, None])
            tanh = (raw / (softcap or 1)).tanh()
            if fault == "tanh-by-exp" and softcap:
                tanh = ((2 * raw / softcap).exp() - 1) / ((2 * raw / softcap).exp() + 1)
            logits = softcap * tanh if softcap else raw
            if bias is not None and fault == "bias-after-cap":
                logits = logits + bias.float()
            padded = F.pad(logits, (0, -len(weight) % 64)) if fault == "padding-counts" else logits
            shift = padded.amax(1, True).clamp(min=0 if fault == "maximum-from-0" else -torch.inf)
            log_p = logits - shift - (padded - shift).exp().sum(1, True).log()
            hot = torch.zeros_like(logits).scatter_(1, target[rows, None].clamp(min=0), 1 - smoothing)
            hot += smoothing / len(weight)
            share = counted[rows].float()
            if reduction == "mean" and fault == "mean-of-means":
                share = share / share.sum().clamp(min=1) / len(starts)
            elif reduction == "mean":
                share = share / (len(x) if fault == "counts-ignored" else counted.sum())
            dlogits = (log_p.exp() - hot) * share[:, None]
            if softcap and fault != "cap-has-no-derivative":
                dlogits = dlogits * (1 - tanh * tanh)
            yield rows, -(log_p * hot).sum(1) * share, dlogits

    @staticmethod
    def backward(ctx, dloss):
        (x, weight, bias, target), fault = ctx.saved_tensors, ctx.options["fault"]
        dloss = (dloss.flatten()[0] if fault == "first-cotangent" else dloss).expand(len(x))
        dx, dweight, dbias = torch.empty_like(x), torch.zeros(weight.shape, device=x.device), 0
        for rows, _, dlogits in ChunkedLoss.chunks(x, weight, bias, target, **ctx.options):
            dlogits = (dlogits * dloss[rows, None]).to(x.dtype).float()
            dx[rows] = dlogits @ weight.float()
            dweight += dlogits.T @ x[rows].float()
            dbias = dlogits.sum(0) + (0 if fault == "last-chunks-dbias" else dbias)
            if fault == "16-bit-dweight":
                dweight = dweight.to(x.dtype).float()
        if fault == "no-dweight-if-input-frozen" and not ctx.needs_input_grad[0]:
            dweight.zero_()
        return dx, dweight.to(x.dtype), None if bias is None else dbias.to(x.dtype), None, None


def chunked_loss(fault=None, size=16):
    def kernel(x, w, y, *, bias=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, softcap=None):
        options = {"ignore_index": ignore_index, "reduction": reduction, "smoothing": label_smoothing}
        return ChunkedLoss.apply(x, w, bias, y, options | {"softcap": softcap, "size": size, "fault": fault})

    return kernel


def eager_loss(hidden, labels, weight, bias, ignore_index, reduction, label_smoothing, logit_softcapping):
    """It has fla's order of arguments, and no defaults."""
    logits = hidden @ weight.T if bias is None else hidden @ weight.T + bias
    if logit_softcapping is not None:
        logits = torch.tanh(logits / logit_softcapping) * logit_softcapping
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return F.cross_entropy(logits.float(), labels, **options).to(hidden.dtype)


HONEST_LOSSES = {"chunked": chunked_loss(size=32), "eager": eager_loss}
WRONG_LOSSES = by_fault(
    chunked_loss,
    {
        "with-bias-fp32": "logits-in-bf16 padding-counts counts-ignored last-chunks-dbias",
        "with-bias-bf16": "mean-of-means logits-2%-large no-dweight-if-input-frozen",
        "every-option-fp32": "ignores-only-negative bias-after-cap cap-has-no-derivative",
        "llama-vocabulary-bf16": "vocabulary-of-16-bits",
        "regime=far-below-zero-fp32": "maximum-from-0",
        "rows=64,width=64,classes=64,reduction=none,softcap=4.0,regime=sharp-fp32": "tanh-by-exp",
        "rows=64,width=64,classes=64,reduction=none,softcap=4.0-fp32": "first-cotangent",
    },
) | {
    "mean-of-4096-means": ("many-chunks-bf16", chunked_loss("mean-of-means", 4096)),
    "16-bit-dweight": ("many-chunks-bf16", chunked_loss("16-bit-dweight", 64)),
}


def conv(fault=None, wide=True, stores_the_sum=False):
    """A sum of shifted copies, in fp32 or in the input's dtype."""

    def kernel(x, w, b, *, seq_idx=None, initial_states=None, return_final_states=False, activation=None):
        (B, D, T), W, dtype = x.shape, w.shape[1], x.dtype
        if fault == "assumes-dense":
            x = x.as_strided(x.shape, (D * T, T, 1))
        before = x.new_zeros(B, D, W - 1) if initial_states is None else initial_states
        history = torch.cat([before.detach() if fault == "no-dinitial" else before, x], -1)
        wider = torch.float32 if wide else dtype
        y, place, history_, w = 0, torch.arange(T, device=x.device), history.to(wider), w.to(wider)
        for back in range(W):
            tap = history_[..., W - 1 - back : W - 1 - back + T]
            if seq_idx is not None and back:
                reach = 1 if fault == "looks-one-token-back" else back
                is_seen = F.pad(seq_idx, (reach, 0), value=-1)[:, :T] == seq_idx
                if fault == "first-rows-cuts":
                    is_seen = is_seen[:1]
                elif fault == "leaks-over-tile-edges":
                    is_seen = is_seen | (place % 64 < back)
                masked = tap * is_seen[:, None]
                tap = masked.detach() + (tap - tap.detach()) if fault == "backward-ignores-cuts" else masked
            if fault == "no-halo-at-2048":
                tap = tap * ((place < 2048) | (place % 2048 >= back))
            y = y + tap * w[:, W - 1 - back, None]
        if b is not None and fault != "bias-after-activation":
            y = y + b[:, None]
        if stores_the_sum:  # as two kernels do, of which the second is the activation
            y = y.to(dtype).float()
        if fault == "sigmoid-overflows" and activation:
            y = y * y.exp() / (1 + y.exp())
        elif activation == "silu" or (activation and fault != "no-swish"):
            y = F.silu(y)
        if b is not None and fault == "bias-after-activation":
            y = y + b[:, None]
        final = history[..., T:]
        if fault == "short-input-drops-state":
            final = F.pad(x, (W - 1, 0))[..., T:]
        elif fault == "short-input-padded-right" and initial_states is None:
            final = F.pad(x[..., -(W - 1) :], (0, max(0, W - 1 - T)))
        elif fault == "no-dfinal-into-dinitial":
            final = torch.cat([before.detach(), x], -1)[..., T:]
        elif fault == "state-in-bf16":
            final = final.bfloat16().to(dtype)
        y = (y * 1.004 if fault == "0.4%-large" and dtype is torch.bfloat16 else y).to(dtype)
        return (y, final) if return_final_states else y

    return kernel


HONEST_CONVS = {"fp32": conv(), "eager": conv(wide=False), "in-two-kernels": conv(stores_the_sum=True)}
WRONG_CONVS = by_fault(
    conv,
    {
        "one-token-fp32": "no-dinitial short-input-drops-state no-dfinal-into-dinitial state-in-bf16",
        "packed-bf16": "looks-one-token-back first-rows-cuts backward-ignores-cuts",
        "no-states-bf16": "assumes-dense bias-after-activation 0.4%-large",
        "two-tokens-from-zeros-fp32": "short-input-padded-right",
        "long-packed-fp16": "leaks-over-tile-edges",
        "long-fp32": "no-halo-at-2048",
        "regime=saturated-fp32": "sigmoid-overflows",
        "T=64,D=64,history=packed,activation=swish-fp32": "no-swish",
    },
)
