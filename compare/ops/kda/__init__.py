"""Kimi Delta Attention: `kda_chunk` and `kda_recurrent`, and `kda_prefill` and `kda_decode` on a pool of states."""

from .declaration import KDA_CHUNK, KDA_RECURRENT
from .inputs import KdaInputs
from .serving import KDA_DECODE, KDA_PREFILL

__all__ = ["KDA_CHUNK", "KDA_DECODE", "KDA_PREFILL", "KDA_RECURRENT", "KdaInputs"]
