"""`psgd_quad`: the PSGD-QUAD optimizer."""

from .declaration import PSGD_QUAD, psgd_inputs

__all__ = ["PSGD_QUAD", "psgd_inputs"]
