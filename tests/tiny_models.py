"""Models that are just large enough to have a parent, children and a residual."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WORDS = 16, 32


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.1 * torch.randn(WIDTH)), 1e-6

    def forward(self, x):
        return self.weight * (x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.scale = WIDTH**-0.5

    def projected(self, x):
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x, cache=None):
        q, k, v = self.projected(x)
        if cache is not None:
            k, v = cache[self] = [
                torch.cat(pair, 1) for pair in zip(cache.get(self, (k[:, :0], v[:, :0])), (k, v), strict=True)
            ]
        shown = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=x.device).tril(k.shape[1] - q.shape[1])
        return (q @ k.mT * self.scale).masked_fill(~shown, -torch.inf).softmax(-1) @ v


class FusedAttention(Attention):
    def __init__(self, split, order="qkv"):
        nn.Module.__init__(self)
        self.scale, self.qkv = split.scale, nn.Linear(WIDTH, 3 * WIDTH).to(split.q.weight)
        self.qkv.load_state_dict(
            {x: torch.cat([split.get_parameter(f"{n}.{x}") for n in order]) for x in ("weight", "bias")}
        )

    def projected(self, x):
        return self.qkv(x).chunk(3, -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.act, self.out = Norm(), Attention(), nn.SiLU(), nn.Linear(WIDTH, WIDTH)
        self.gain = 1.0

    def forward(self, x, cache=None):
        y = self.out(self.act(self.attention(self.norm(x), cache)))
        return x + (y if self.gain == 1 else self.gain * y)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Block(), Block()])

    def forward(self, tokens, cache=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, cache)
        return F.linear(x, self.embed.weight)


def pair(device, dtype=torch.float32, make=Model):
    """A model, its reference, and a batch of tokens."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        reference = make().to(device, dtype)
        return copy.deepcopy(reference), reference, (torch.randint(WORDS, (2, 12)).to(device),)


def blamed(report):
    """The modules that have failed, in order."""
    assert not [row.traceback for row in report.rows if row.is_trouble]
    return list(dict.fromkeys(row.case for row in report.failures))
