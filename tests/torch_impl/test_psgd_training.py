import math

import pytest
import torch
from language_model import Attention, Model, batch

from torch_impl import PSGDQuad

STEPS, WARM_UP = 300, 30


def warm_up_and_cosine(step):
    return min((step + 1) / WARM_UP, 0.5 + 0.5 * math.cos(math.pi * max(0, step - WARM_UP) / (STEPS - WARM_UP)))


def build(seed, **options):
    torch.manual_seed(seed)
    model = Model(Attention).cuda()
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if not any(p is m for m in matrices)]
    psgd = PSGDQuad(matrices, 1e-3, preconditioner_init_scale=None, weight_decay=0.01, seed=seed, **options)
    optimizers = [psgd, torch.optim.AdamW(others, 1e-3)]
    return [model, *optimizers, *(torch.optim.lr_scheduler.LambdaLR(o, warm_up_and_cosine) for o in optimizers)]


def train(parts, steps):
    losses = []
    for step in steps:
        loss = parts[0](*batch(step))
        parts[0].zero_grad()
        loss.backward()
        for part in parts[1:]:
            part.step()
        losses.append(loss.item())
    return losses


@pytest.mark.gpu
def test_a_transformer_trains_through_a_save_and_a_resume(tmp_path):
    parts = build(seed=0)
    first = train(parts, range(STEPS // 2))
    torch.save([part.state_dict() for part in parts], tmp_path / "checkpoint.pt")
    second = train(parts, range(STEPS // 2, STEPS))

    resumed = build(seed=1)
    for part, state in zip(resumed, torch.load(tmp_path / "checkpoint.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    print(f"loss {first[0]:.3f}, {first[-1]:.3f} at the save, {second[-1]:.3f} at the end")
    assert train(resumed, range(STEPS // 2, STEPS)) == second
    assert all(torch.equal(a, b) for a, b in zip(parts[0].parameters(), resumed[0].parameters(), strict=True))
    assert sum(second[-10:]) / 10 < 0.3 * first[0]


@pytest.mark.gpu
def test_bf16_factors_on_fp32_parameters_follow_the_same_loss_curve():
    def curve(**options):
        return torch.tensor(train(build(seed=0, **options), range(STEPS))).view(-1, 50).mean(1)

    wide, narrow = curve(), curve(preconditioner_dtype=torch.bfloat16)
    unfitted = curve(preconditioner_update_probability=0.0)
    print(f"mean loss of each 50 steps: fp32 factors {wide}, bf16 factors {narrow}, never fitted {unfitted}")
    assert (narrow / wide - 1).abs().max() < 0.03
    assert (unfitted / wide - 1).abs().max() > 0.1  # So the curve does depend on the factors.
