"""The launches that step a batch of like parameters, written down once and run on any table."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..launch import ceil_div
from .table import RECORD_WORDS

_ALIGNMENT = 256  # bytes


class Form(NamedTuple):
    """All that the launches of a parameter's step depend on."""

    sizes: tuple[int, ...]  # of the axes that have a factor
    dense: tuple[bool, ...]  # whether each factor is a matrix
    dtype: torch.dtype  # of the parameter and its momentum
    grad_dtype: torch.dtype
    factor_dtype: torch.dtype
    tf32: bool  # whether fp32 products may be as coarse as tf32
    fit: bool
    fit_first: bool
    whiten_grad: bool
    device: torch.device


@dataclass(frozen=True)
class Column:
    """Stands for the addresses of one tensor of each parameter in the batch."""

    index: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Records:
    """Stands for the `Settings` of each parameter in the batch."""


RECORDS = Records()
Argument = Column | Records | int | float | str | None


class _Launch(NamedTuple):
    kernel: triton.JITFunction
    programs: int  # for each parameter
    arguments: tuple[Argument, ...]
    named: dict[str, int | float | str]


def _short_trailing_axes(form: Form) -> int:
    """Return how many of the last axes come first in scratch.

    A conv kernel's short last axes would leave the products no long runs to load.
    """
    count = 0
    while count < len(form.sizes) - 1 and form.sizes[-1 - count] <= 16:
        count += 1
    return count if any(form.dense) and form.sizes[-1 - count] >= 64 else 0


class Program:
    """A list of launches, and the scratch that each parameter needs for them.

    The columns of the caller's tensors come first: the parameter, its gradient, its momentum, each Q and each L.
    """

    def __init__(self, form: Form) -> None:
        self.form, axes = form, len(form.sizes)
        dtypes = [form.dtype, form.grad_dtype, form.dtype, *[form.factor_dtype] * axes, *[torch.float64] * axes]
        self.param, self.grad, self.momentum, *factors = (Column(*each) for each in enumerate(dtypes))
        self.Q, self.L, self.given_columns = factors[:axes], factors[axes:], len(dtypes)
        # What the products read is in `planes` parts of this dtype: see planes.py.
        self.working_dtype, self.planes = form.factor_dtype, 1
        if any(form.dense) and form.factor_dtype == torch.float32:
            self.working_dtype, self.planes = torch.bfloat16, 2 if form.tf32 else 3
        self.moved_axes = _short_trailing_axes(form)
        self.trailing = math.prod(form.sizes[axes - self.moved_axes :])  # their elements
        self._scratch: dict[str, int] = {}
        self._launches: list[_Launch] = []

    def scratch(self, name: str, elements: int, dtype: torch.dtype) -> Column:
        """Return room for each parameter. Requests with one name share their memory."""
        size = ceil_div(elements * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        self._scratch[name] = max(size, self._scratch.get(name, 0))
        return Column(self.given_columns + list(self._scratch).index(name), dtype)

    def operand(self, name: str, elements: int) -> Column:
        """Return scratch for values that a product will read."""
        return self.scratch(name, self.planes * elements, self.working_dtype)

    @property
    def scratch_sizes(self) -> list[int]:
        """The bytes that one parameter needs in each column of scratch."""
        return list(self._scratch.values())

    def launch(
        self, kernel: triton.JITFunction, programs: int, *arguments: Argument, **named: int | float | str
    ) -> None:
        self._launches.append(_Launch(kernel, programs, arguments, named))

    def run(self, table: Tensor, count: int) -> None:
        """Launch everything for `count` parameters. The table holds their records, and then its columns."""
        columns = table[count * RECORD_WORDS.value :].view(self.given_columns + len(self._scratch), -1)

        def bound(x: Argument) -> Tensor | int | float | str | None:
            if isinstance(x, Column):
                return columns[x.index].view(x.dtype)
            return table if isinstance(x, Records) else x

        for kernel, programs, arguments, named in self._launches:
            kernel[programs, count](*map(bound, arguments), **named, enable_fp_fusion=True)
