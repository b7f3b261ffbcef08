"""Storing the noisy runs' state as a low-bit optimizer does.

The runs really round to the format's levels. Noise around each value would miss that these formats are biased: a small
element always becomes zero, or always the lowest level.
"""

import functools

import torch
from torch import Tensor

from ...declare.quantized_state import Levels, QuantizedState


def _dynamic_magnitudes(bits: int, signed: bool) -> Tensor:
    """Dettmers's map (arXiv 1511.04561). Each decade is cut evenly, into half as many parts as the one above it."""
    decades, parts_of_the_top = bits - 1, 2 ** (bits - 2 if signed else bits - 1)
    levels = [torch.tensor([0.0, 1.0], dtype=torch.float64)]
    for decade in range(decades):
        edges = torch.linspace(0.1, 1, (parts_of_the_top >> decade) + 1, dtype=torch.float64)
        levels.append((edges[1:] + edges[:-1]) / 2 / 10**decade)
    return torch.cat(levels)


def _magnitudes(bits: int, kind: Levels, signed: bool) -> Tensor:
    if kind == "linear":
        return torch.linspace(0, 1, 2 ** (bits - 1), dtype=torch.float64)
    if kind == "float" and bits == 8:
        return torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double() / 448
    if kind == "float":
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64) / 6
    if bits == 4 and not signed:  # A second moment is a divisor, so its 4-bit map leaves out zero (arXiv 2309.01507).
        return torch.arange(1, 17, dtype=torch.float64) / 16
    return _dynamic_magnitudes(bits, signed)


@functools.cache
def _levels(bits: int, kind: Levels, signed: bool) -> Tensor:
    """The magnitudes that an element can have, in order, as shares of its block's largest."""
    return _magnitudes(bits, kind, signed).sort().values


def rounded_runs(declared: QuantizedState, runs: Tensor, signed: bool) -> Tensor:
    """Quantise one tensor of each noisy run [runs, *shape], and give the values that are read back.

    Each run's blocks start at another element, so that its scales, and with them its roundings, are its own.
    """
    levels = _levels(declared.bits, declared.levels, signed).to(runs.device)
    midpoints = (levels[1:] + levels[:-1]) / 2
    size = runs[0].numel()
    block = min(declared.block, size)
    stored = []
    for number, run in enumerate(runs):
        shift = number * block // len(runs)
        blocks = torch.nn.functional.pad(run.flatten().roll(shift), (0, -size % block)).view(-1, block)
        scales = blocks.abs().amax(1, keepdim=True).clamp(min=declared.min_scale)
        nearest = levels[torch.bucketize((blocks.abs() / scales).nan_to_num(0), midpoints)]
        stored.append((nearest * scales).copysign(blocks).flatten()[:size].roll(-shift).view(run.shape))
    return torch.stack(stored)
