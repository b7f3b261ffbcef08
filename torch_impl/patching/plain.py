"""What the kernels compute, in plain torch and with their signatures. This is for probes, at tiny sizes."""

import torch
from torch import Tensor


def moe_lora(
    x: Tensor, expert_ids: Tensor, weights: Tensor, *matrices: Tensor | None, lora_alpha: tuple[float, float, float]
) -> Tensor:
    """`matrices` are the three base weights, and then each projection's A and B."""

    def project(index: int, rows: Tensor, expert: int) -> Tensor:
        W, A, B = matrices[index], matrices[3 + 2 * index], matrices[4 + 2 * index]
        assert W is not None
        if A is None or B is None:
            return rows @ W[expert].T
        return rows @ W[expert].T + lora_alpha[index] / A.shape[1] * rows @ A[expert].T @ B[expert].T

    assert matrices[0] is not None
    y = torch.zeros_like(x)
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < len(matrices[0]):
            hidden = torch.nn.functional.silu(project(0, x, expert)) * project(1, x, expert)
            y = y + (weights * (expert_ids == expert)).sum(1, keepdim=True) * project(2, hidden, expert)
    return y


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Both of the KDA functions compute this recurrence."""
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    B, T, H, K = k.shape
    state = k.new_zeros(B, H, K, v.shape[-1]) if initial_state is None else initial_state
    outputs = []
    for t in range(T):
        state = state * g[:, t, :, :, None].exp()
        surprise = v[:, t] - (k[:, t, :, :, None] * state).sum(-2)
        state = state + (beta[:, t, :, None] * k[:, t])[..., None] * surprise[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2) * K**-0.5)
    return torch.stack(outputs, 1), state if output_final_state else None
