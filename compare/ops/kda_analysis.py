"""The analyses of a KDA dump, under the public name that docs/replay.md gives."""

from .kda.analysis import Growth, conditioning, forms, growth, investigate, key_norms, one_head, state_growth

__all__ = ["Growth", "conditioning", "forms", "growth", "investigate", "key_norms", "one_head", "state_growth"]
