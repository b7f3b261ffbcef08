"""`solve_tril`: the solve of KDA's chunkwise form."""

from .declaration import SOLVE_TRIL

__all__ = ["SOLVE_TRIL"]
