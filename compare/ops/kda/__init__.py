"""Kimi Delta Attention: `kda_chunk` and `kda_recurrent`."""

from .declaration import KDA_CHUNK, KDA_RECURRENT
from .inputs import KdaInputs

__all__ = ["KDA_CHUNK", "KDA_RECURRENT", "KdaInputs"]
