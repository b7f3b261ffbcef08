"""On a GPU, beside fla-core: as accurate, and the same in training. Run with -s to see the figures."""

import pytest
import torch
from language_model import KdaMixer, Model, batch

import compare
import torch_impl

pytestmark = pytest.mark.gpu


@pytest.fixture
def fla():
    return pytest.importorskip("fla.ops.kda")


def test_no_result_is_less_accurate_than_flas(fla):
    def errors(kernel):
        report = compare.verify("kda_chunk", kernel, suite="full", pattern="kimi-linear-T8192-bf16")
        return {row.tensor: row.relative_error for row in report.rows if row.check in ("accuracy", "gradients")}

    ours, theirs = errors(torch_impl.chunk_kda), errors(fla.chunk_kda)
    for name, error in ours.items():
        print(f"{name:15} ours {error:.2e}  fla {theirs[name]:.2e}  ratio {error / theirs[name]:.2f}")
    assert len(ours) == 10
    assert all(error <= 1.25 * theirs[name] for name, error in ours.items())


def test_a_language_model_follows_the_same_loss_curve(fla):
    """Training amplifies any rounding. The yardstick is how far fla drifts from itself when its start is nudged."""

    def losses(chunk_kda, nudge=0):
        torch.manual_seed(0)
        model = Model(lambda: KdaMixer(chunk_kda)).cuda()
        if nudge:
            torch.manual_seed(nudge)
            for p in model.parameters():
                p.data *= 1 + 2**-12 * torch.randn_like(p)  # a sixteenth of bf16's rounding
        optimizer, curve = torch.optim.AdamW(model.parameters(), 1e-3), []
        for step in range(200):
            loss = model(*batch(step))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        return torch.tensor(curve)

    def without_gate_gradient(g, **others):
        return torch_impl.chunk_kda(g=g.detach(), **others)

    def gap(curve):
        return float(((curve - theirs).abs() / theirs).mean())

    ours, theirs = losses(torch_impl.chunk_kda), losses(fla.chunk_kda)
    own = max(gap(losses(fla.chunk_kda, nudge)) for nudge in (1, 2, 3))
    broken = gap(losses(without_gate_gradient))
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}; with fla {theirs[0]:.4f} to {theirs[-1]:.4f}")
    print(f"mean gap from fla: ours {gap(ours):.3%}, fla nudged {own:.3%}, ours without dg {broken:.3%}")
    assert ours[-10:].mean() < 0.4 * ours[0]
    assert gap(ours) < 2 * own < broken
