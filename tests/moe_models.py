"""Small transformers models with experts, and stock PEFT adapters on them."""

import pytest
import torch

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

SHARED = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "use_cache": False,
}
DEEPSEEK = {
    "n_routed_experts": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 1,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
}
MODELS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 24, "head_dim": 8},
    "mixtral": {"num_local_experts": 3},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": {"num_local_experts": 3, "head_dim": 8},
}
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def base_model(kind="qwen3_moe", **changes):
    config = transformers.AutoConfig.for_model(kind, **SHARED | MODELS[kind] | changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def lora_config(**changes):
    """With a B that is not zero, so that A has a gradient."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["o_proj"], "target_parameters": BOTH}
    return peft.LoraConfig(**options | {"init_lora_weights": False, "task_type": "CAUSAL_LM"} | changes)


def adapted(model, **changes):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return peft.get_peft_model(model, lora_config(**changes))


def batch(device, seed=0):
    tokens = torch.randint(32, (2, 7), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": tokens, "labels": tokens}
