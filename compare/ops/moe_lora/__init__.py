"""`moe_lora`: a mixture of experts with LoRA."""

from .declaration import MOE_LORA
from .inputs import MoeInputs
from .shards import WEIGHTS

__all__ = ["MOE_LORA", "WEIGHTS", "MoeInputs"]
