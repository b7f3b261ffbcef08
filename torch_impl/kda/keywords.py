"""The keywords that a KDA function does not name. fla-core ignores those, and transformers relies on that."""

import difflib
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .validate import problem_of

# These change fla's speed or memory, never its result.
_HINTS = ("chunk_size", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs", "cu_seqlens_cpu")
_REFUSED = ("cp_context", "return_intermediate_states")
_TRAINERS = ("cu_seq_lens_q", "cu_seq_lens_k")  # near one of ours, and no slip


@functools.cache
def _warn_if_misspelt(function: str, name: str) -> None:
    if near := difflib.get_close_matches(name, inspect.signature(problem_of).parameters, 1, 0.8):
        warnings.warn(f"{function} ignores the unknown keyword {name}. Did you mean {near[0]}?", stacklevel=4)


def ignore(function: str, keywords: Mapping[str, Any]) -> None:
    """Raise for an argument of fla's that would change the result, and warn once of a likely misspelling."""
    for name, value in keywords.items():
        if name in _REFUSED:
            if value is not None and value is not False:
                raise NotImplementedError(f"{name}: kerntwin does not implement this argument of fla-core here")
        elif name not in _HINTS + _TRAINERS and not torch.compiler.is_compiling():
            _warn_if_misspelt(function, name)
