"""Xi-Lin Li's Kronecker whitening optimizer in its QUAD form."""

from .optimizer import PSGDQuad

__all__ = ["PSGDQuad"]
