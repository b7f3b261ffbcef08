"""The analyses of a PSGD-QUAD dump, under the public name that docs/replay.md gives."""

from .psgd_quad.replay import spectra

__all__ = ["spectra"]
