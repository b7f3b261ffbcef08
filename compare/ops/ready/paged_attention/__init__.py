"""`paged_attention`: the last tokens of some sequences attend to a cache that lies in pages."""

from .declaration import PAGED_ATTENTION

__all__ = ["PAGED_ATTENTION"]
