"""Batches in which every label is ignored. A mean over no label is 0/0, so the loss is NaN and no code is at fault."""

import torch
from torch import Tensor

from .finiteness import floats_in, has_values, is_finite
from .tensors import local_part, tensors_in

IGNORED = -100  # torch's `ignore_index`
ALL_IGNORED = f"Every label is {IGNORED}, so the loss is a mean over nothing: leave out such batches, or sum the loss."


def share_of_labels(arguments: object) -> Tensor:
    """Give the share of the labels that count, which is 1 if there are none. This does not wait for the GPU.

    Any int64 argument may be the labels. Nothing predicts a row's first token, so that one does not count.
    """
    shares = []
    for x in map(local_part, tensors_in(arguments)):
        if x.dtype is torch.int64 and x.ndim and x.layout == torch.strided and not x.is_nested and has_values(x):
            labels = x[..., 1:] if x.ndim > 1 and x.shape[-1] > 1 else x
            if labels.numel():
                shares.append((labels != IGNORED).mean(dtype=torch.float32))
    shares = [share for share in shares if share.is_cuda] or shares
    if not shares:
        return torch.ones(())
    return torch.stack([share.to(shares[0].device) for share in shares]).min()


def is_loss_of_no_labels(arguments: object, result: object) -> bool:
    """Tell whether every label is ignored, and single numbers are the only results that are not finite."""
    bad = [x for x in floats_in(result) if not is_finite(x)]
    return bool(bad) and all(x.numel() == 1 for x in bad) and bool(share_of_labels(arguments) == 0)
