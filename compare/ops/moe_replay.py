"""The analyses of a MoE-LoRA dump, under the public name that docs/replay.md gives."""

from .moe_lora.replay import stage_trace, tokens_per_expert, weight_statistics

__all__ = ["stage_trace", "tokens_per_expert", "weight_statistics"]
