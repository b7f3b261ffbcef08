"""Seeded parameters and gradients for the tests of `PSGDQuad`."""

import io

import torch

from compare import Draw

SHAPES = [(4, 4), (4, 4), (5,)]


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    draw = Draw(0, "parameters", dtype, device)
    return [torch.nn.Parameter(draw.normal(*shape)) for shape in shapes]


def train(optimizer, steps, idle=lambda t, i: False):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for t in steps:
        for i, p in enumerate(params):
            p.grad = None if idle(t, i) else Draw(t, str(i), p.dtype, p.device.type).normal(*p.shape)
        optimizer.step()
    return params


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
