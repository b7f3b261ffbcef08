"""Small configs of transformers' families, with random weights."""

import inspect
import sys
from typing import Any

import torch
import transformers
from torch import nn

WORDS = 128
_SHARED = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DENSE: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
    "gpt_neox": {},
}
MOE: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "head_dim": 16, **_EXPERTS},
    "deepseek_v3": {
        "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 16,
        **_LATENT, **_EXPERTS,
    },
}  # fmt: skip
HYBRID: dict[str, dict[str, Any]] = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "jamba": {
        "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
    "kimi_linear": {
        "linear_head_dim": 16, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2, **_LATENT, **_HYBRID,
    },
    "qwen3_next": {
        "head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "num_experts": 4, "shared_expert_intermediate_size": 32, **_EXPERTS, **_HYBRID,
    },
}  # fmt: skip
FAMILIES = DENSE | MOE | HYBRID


def _without_fla(model: nn.Module) -> None:
    """Have transformers run its own torch code for linear attention, even where fla-core is installed."""
    code = sys.modules[type(model).__module__]
    for name, function in list(vars(code).items()):
        if "delta" in name and inspect.isfunction(function):
            setattr(code, name, inspect.unwrap(function))


def small_model(family: str, dtype: torch.dtype, seed: int = 0, **changes: Any) -> Any:
    """Return the model with eager attention, in evaluation mode. Its norms' weights and its biases are not plain."""
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES.get(family, {}) | changes)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
        for x in model.parameters():
            if x.ndim == 1:
                x += 0.05 * torch.randn_like(x)
    _without_fla(model)
    return model.eval()


def small_batch(sequences: int = 2, tokens: int = 32, seed: int = 0) -> torch.Tensor:
    return torch.randint(3, WORDS, (sequences, tokens), generator=torch.Generator().manual_seed(seed))
