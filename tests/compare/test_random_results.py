"""References that draw random numbers: the distribution is judged, over many calls."""

import pytest
import torch
import torch.nn.functional as F
from helpers import failed

from compare import verify_call


def dropout(x):
    return F.dropout(x, 0.1)


def with_mask(keep):
    return lambda x: (x.float() * keep(x) / 0.9).to(x.dtype)


def kept(x):
    return torch.rand(x.shape, device=x.device) >= 0.1


class DrawsAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return dropout(x)

    @staticmethod
    def backward(ctx, dy):
        return dropout(dy)


def fixed(x):
    return (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) >= 0.1).to(x.device)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (with_mask(kept), None),
        (lambda x: F.dropout(x, 0.2), "its variance"),
        (with_mask(lambda x: kept(x[0])), "its rows"),
        (with_mask(fixed), "successive calls"),
        (with_mask(lambda x: kept(x).index_fill(0, torch.tensor([15], device=x.device), True)), "its variance"),
        (DrawsAgain.apply, "the forward's draws"),
    ],
)
def test_dropout(kernel, said, draw):
    report = verify_call(kernel, dropout, draw(torch.bfloat16).normal(16, 64).requires_grad_())
    assert report.exit_status == int(said is not None)
    assert said is None or any(said in row.reason for row in report.failures)


def sampler(logits, k=5, temperature=1.0):
    best = logits.topk(k)
    return best.indices.gather(1, torch.multinomial((best.values / temperature).softmax(-1), 1))[
        :, 0
    ], logits.logsumexp(-1)


def by_gumbel(logits, shared=False):
    noise = -torch.empty_like(logits[:1] if shared else logits).exponential_().log()
    return (logits.where(logits >= logits.topk(5).values[:, -1:], -torch.inf) + noise).argmax(-1), logits.logsumexp(-1)


@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [
        (by_gumbel, set()),
        (lambda logits: sampler(logits, k=6), {"y.0"}),
        (lambda logits: sampler(logits, temperature=1.3), {"y.0"}),
        (lambda logits: by_gumbel(logits, shared=True), {"y.0"}),
        (lambda logits: (sampler(logits)[0], logits.logsumexp(-1) * 1.0001), {"y.1"}),
    ],
)
def test_a_sampler_whose_other_result_keeps_its_budget(kernel, wrong, draw, unexplained):
    assert failed(verify_call(kernel, sampler, 2 * draw().normal(128, 12))) == wrong
