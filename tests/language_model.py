"""A small byte-level language model with a pluggable token mixer, and text to train it on."""

import argparse
import inspect

import torch
from torch import nn

WIDTH = 256
TEXT = torch.frombuffer(bytearray(inspect.getsource(argparse).encode()), dtype=torch.uint8).long()


def batch(step, size=8, length=256):
    """Inputs and targets from the source of a standard module: the same for a given step, always."""
    starts = torch.randint(len(TEXT) - length - 1, (size, 1), generator=torch.Generator().manual_seed(step))
    window = TEXT[starts + torch.arange(length + 1)].cuda()
    return window[:, :-1], window[:, 1:]


class KdaMixer(nn.Module):
    """A KDA layer as Kimi-Linear calls it: the norm, the gate and beta's sigmoid are in the kernel."""

    def __init__(self, chunk_kda, heads=4, size=128):
        super().__init__()
        self.chunk_kda, self.heads = chunk_kda, heads
        self.q, self.k, self.v, self.g = (nn.Linear(WIDTH, heads * size, bias=False) for _ in range(4))
        self.beta, self.out, self.norm = nn.Linear(WIDTH, heads), nn.Linear(heads * size, WIDTH), nn.RMSNorm(size, 1e-5)
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.dt_bias = nn.Parameter(torch.empty(heads * size).uniform_(-6.9, -2.3))

    def forward(self, x):
        q, k, v, g = (layer(x).unflatten(-1, (self.heads, -1)) for layer in (self.q, self.k, self.v, self.g))
        o, _ = self.chunk_kda(
            q=q, k=k, v=v, g=g, beta=self.beta(x), A_log=self.A_log, dt_bias=self.dt_bias,
            use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        )  # fmt: skip
        return self.out(self.norm(o.float()).flatten(2))


class Attention(nn.Module):
    """Written out, because the fused kernel's backward is not repeatable to the bit."""

    def __init__(self, heads=4):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        t = torch.arange(x.shape[1], device=x.device)
        slopes = 2.0 ** -torch.arange(self.heads, device=x.device)[:, None, None]
        bias = torch.where(t[:, None] >= t, slopes * (t - t[:, None]), -torch.inf)
        return self.out(((q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, mixer, layers=2):
        super().__init__()
        self.embed, self.head = nn.Linear(256, WIDTH), nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.blocks = nn.ModuleList()
        for _ in range(layers):
            mlp = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            self.blocks += [nn.Sequential(nn.LayerNorm(WIDTH), mixer()), nn.Sequential(nn.LayerNorm(WIDTH), *mlp)]

    def forward(self, tokens, targets):
        with torch.autocast("cuda", torch.bfloat16):
            x = 16 * self.embed(nn.functional.one_hot(tokens, 256).float()).float()
            for block in self.blocks:
                x = x + block(x)
            return nn.functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())
