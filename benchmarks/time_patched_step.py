"""One LoRA training step of a few full-size Qwen3-30B-A3B layers, before and after `patch`. It needs a GPU.

`python -m benchmarks.time_patched_step [TOKENS...]`. The weights are random. The vocabulary is cut to 1,024, since a
whole model shares the cost of its logits among 48 layers.
"""

import sys

import peft
import torch
import transformers

import torch_impl
from compare.commands.bench import clock

LAYERS = {"num_hidden_layers": 4, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def main(lengths: list[int]) -> None:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(vocab_size=1024, head_dim=128, use_cache=False, **LAYERS, **EXPERTS)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=[], target_parameters=targets)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-6, fused=True)

    for patched in (False, True):
        if patched:
            print(torch_impl.patch(model))
        for T in lengths:
            tokens = torch.randint(1024, (1, T), generator=torch.Generator().manual_seed(0)).cuda()

            def step(tokens: torch.Tensor = tokens) -> None:
                model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

            figures = f"{clock.wall_ms(step):.1f} ms, {clock.peak_mib(step):,.0f} MiB"
            print(f"{config._experts_implementation}, T = {T}: {figures}", flush=True)


if __name__ == "__main__":
    main([int(T) for T in sys.argv[1:]] or [4096])
