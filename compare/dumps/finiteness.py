"""Whether tensors are finite, from their least and greatest values: one pass, and no temporary."""

import math

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from .tensors import local_part, tensors_in


def has_values(x: Tensor) -> bool:
    """Tell whether x can be read as it is. A batch of gradients under `is_grads_batched=True` cannot, for one."""
    functorch = torch._C._functorch
    if functorch.is_legacy_batchedtensor(x) or functorch.is_functorch_wrapped_tensor(x):
        return False
    return not (x.is_meta or isinstance(x, FakeTensor) or nn.parameter.is_lazy(x))


def floats_in(data: object) -> list[Tensor]:
    """List the floats that this process can read. Of a sparse or a sharded tensor, those are the values it holds."""
    found = []
    for x in tensors_in(data):
        if x.is_floating_point() and x.dtype is not torch.float4_e2m1fn_x2 and has_values(x):  # fp4 is always finite.
            values = x._values() if x.is_sparse else local_part(x)
            if values.layout == torch.strided and not values.is_nested and values.numel():
                found.append(values)
    return found


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Give the least and the greatest value. A NaN shows in both."""
    least, greatest = (x.detach() if x.itemsize > 1 else x.detach().float()).aminmax()
    return least, greatest


def is_finite(data: object) -> bool:
    return all(math.isfinite(end) for x in floats_in(data) for end in extremes(x))


def has_nan_or_plus_infinity(data: object) -> bool:
    """Unlike `is_finite`, this lets -inf pass, which is what masks are made of."""
    return any(not extremes(x)[1] < math.inf for x in floats_in(data))


def has_nan(data: object) -> bool:
    return any(extremes(x)[1].isnan() for x in floats_in(data))
