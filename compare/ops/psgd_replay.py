"""Looking into a saved PSGD-QUAD state. `kerntwin replay` shows this table for each dump of a step."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..result import Table

_FIGURES = ["min", "25%", "median", "75%", "max", "condition"]


def _spectrum(Q: Tensor) -> list[float | str | None]:
    """One factor's figures, and then its flaws."""
    if not Q.isfinite().all():
        return [*[None] * len(_FIGURES), "not finite"]
    eigenvalues = torch.linalg.eigvalsh((Q + Q.T) / 2) if Q.ndim == 2 else Q.flatten()
    quartiles = eigenvalues.quantile(torch.linspace(0, 1, 5).double()).tolist()
    flaws = []
    if Q.ndim == 2 and not torch.equal(Q, Q.T):
        flaws.append("not symmetric")
    if quartiles[0] <= 0:
        flaws.append("not positive definite")
    return [*quartiles, float(eigenvalues.abs().max() / eigenvalues.abs().min()), ", ".join(flaws)]


def spectra(state: Mapping[str, object]) -> Table:
    """Tabulate the eigenvalues of each factor in one parameter's state.

    Args:
        state: the state. Its factors are named Q0, Q1, ..., and all else in it is ignored.

    Returns:
        A table with a row for each factor: the quartiles of its eigenvalues, its condition number, and its flaws.

    Example:
        >>> table = spectra(optimizer.state[weight])
        >>> table.columns, table.rows
    """
    rows = [
        [name, "dense" if Q.ndim == 2 else "diagonal", *_spectrum(Q.double().cpu())]
        for name, Q in state.items()
        if re.fullmatch(r"Q\d+", name) and isinstance(Q, Tensor)
    ]
    return Table("The spectrum of each Q", ["factor", "kind", *_FIGURES, "flaws"], rows)
