"""What `compare.assert_close` costs in CPU time: `python -m benchmarks.time_one_call`. It needs no GPU."""

import statistics
import time

import torch
from torch import Tensor

import compare
from compare.declare import Kernel


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    state, o = torch.zeros(2, 32, 32), torch.zeros(v.shape)
    for t in range(len(q)):
        state = state * g[t].float().sigmoid()[..., None] + k[t].float()[..., None] * v[t].float()[:, None]
        o[t] = (q[t].float()[..., None] * state).sum(1)
    return o.to(v.dtype)


def seconds(function: Kernel, *shapes: tuple[int, ...]) -> float:
    args = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    start = time.process_time()
    compare.assert_close(function, function, args)
    return time.process_time() - start


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"RMSNorm, the first call of a process: {seconds(rms_norm, (64, 100), (100,)):.2f} s")
    for name, lengths in (("has been seen", [64] * 7), ("is new", range(65, 72))):
        median = statistics.median(seconds(rms_norm, (T, 100), (100,)) for T in lengths)
        print(f"RMSNorm, a shape that {name}: {median:.2f} s")
    print(f"A Python loop over 512 tokens: {seconds(linear_attention, *[(512, 2, 32)] * 4):.1f} s")
