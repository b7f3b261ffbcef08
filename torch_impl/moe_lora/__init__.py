"""A mixture of experts with a LoRA on each expert's gate, up and down projections, and its backward."""

from .api import moe_lora, moe_lora_stages
from .shards import shard_moe_lora

__all__ = ["moe_lora", "moe_lora_stages", "shard_moe_lora"]
