"""A model that is an `nn.Module`."""

from .side import TorchSide

__all__ = ["TorchSide"]
