"""The keywords that a KDA function does not name. Only those that cannot change a result are ignored."""

import dataclasses
import difflib
import functools
import inspect
import warnings
from collections.abc import Mapping

import numpy as np
import torch

from .validate import problem_of

# These change fla-core's speed or memory, never its result.
_HINTS = ("chunk_size", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs", "cu_seqlens_cpu")
# transformers and its trainer pass these on to every layer. None has a meaning in fla-core, vLLM or SGLang.
_TRAINERS = (
    "num_items_in_batch", "position_ids", "cache_position", "seq_idx", "cu_seq_lens_k", "max_length_q", "max_length_k",
    "labels", "shift_labels", "logits_to_keep",
)  # fmt: skip
_POOL = "pass the pool as initial_state and its slots as ssm_state_indices, with state_v_first=True if V comes first"
_GATE = "pass use_gate_in_kernel=True, with A_log and dt_bias"
_SIGMOID = "pass use_beta_sigmoid_in_kernel=True"
# These change the result in fla-core, vLLM or SGLang. Each has what to do instead.
_REFUSED = {
    "head_first": "transpose the tokens to [B, T, H, ...]",
    "cp_context": "only chunk_kda takes it",
    "return_intermediate_states": "only chunk_kda takes it",
    "output_intermediate_states": "pass return_intermediate_states=True to chunk_kda",
    "checkpoint_every_n_tokens": "pass return_intermediate_states=True and chunk_size to chunk_kda",
    "query_start_loc": "pass it as cu_seqlens",
    "disable_state_update": "pass inplace_final_state=False",
    "disable_output_calculation": "leave it out, and drop o",
    "cache_steps": "pass ssm_state_indices of shape [N, m] to fused_recurrent_kda",
    **dict.fromkeys(("initial_state_indices", "cache_indices", "initial_state_source", "ssm_states"), _POOL),
    **dict.fromkeys(("null_block_id", "pad_slot_id"), "give padding a negative slot"),
    **dict.fromkeys(("compute_gate", "a_log", "g_bias", "raw_g"), _GATE),
    **dict.fromkeys(("softplus_beta", "softplus_threshold"), "the gate's softplus is log(1 + exp(x))"),
    **dict.fromkeys(("beta_is_raw", "sigmoid_beta", "raw_beta"), _SIGMOID),
}
_AS_WE_HAVE_IT = {"softplus_beta": 1, "softplus_threshold": 20, "pad_slot_id": -1, "checkpoint_every_n_tokens": 0}


@functools.cache
def _suggestion(name: str) -> str:
    near = difflib.get_close_matches(name, inspect.signature(problem_of).parameters, 1, 0.8)
    return f" Did you mean {near[0]}?" if near else ""


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _holds_a_tensor(x: object, depth: int = 8) -> bool:
    """Look through containers and dataclasses. The depth ends the search in one that holds itself."""
    if isinstance(x, (torch.Tensor, np.ndarray)):
        return True
    if x is None or isinstance(x, (int, float, str)) or not depth:
        return False
    if isinstance(x, Mapping):
        x = list(x.values())
    elif dataclasses.is_dataclass(x):
        x = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    elif not isinstance(x, (list, tuple, set, frozenset)):
        x = list(getattr(x, "__dict__", {}).values())
    return any(_holds_a_tensor(item, depth - 1) for item in x)


def _changes_nothing(name: str, value: object) -> bool:
    if value is None or value is False:
        return True
    if name not in _AS_WE_HAVE_IT:
        return name != "null_block_id" and isinstance(value, int) and value == 0
    return isinstance(value, (int, float)) and value == _AS_WE_HAVE_IT[name]


def ignore(function: str, keywords: Mapping[str, object]) -> None:
    """Raise for a keyword that could change the result, and warn once of a likely misspelling."""
    for name, value in keywords.items():
        if name in _HINTS or name in _TRAINERS:
            continue
        if name in _REFUSED:
            if not _changes_nothing(name, value):
                raise NotImplementedError(f"{name}: kerntwin does not implement it in {function}; {_REFUSED[name]}")
            continue
        suggestion = "" if torch.compiler.is_compiling() else _suggestion(name)
        if _holds_a_tensor(value):
            raise TypeError(f"{name}: {function} does not know this keyword, and it holds a tensor.{suggestion}")
        if suggestion:
            _warn_once(f"{function} ignores the unknown keyword {name}.{suggestion}")
