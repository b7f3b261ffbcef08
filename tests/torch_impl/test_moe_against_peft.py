"""The maths and the layout, against code that we did not write. docs/moe-lora.md shows the same mapping."""

import pytest
import torch
from helpers import on, relative_error, to_numpy

import jax_ref
from torch_impl import moe_lora

E, H, I, r, ALPHA = 4, 24, 20, 3, 16


def factors(wrapper):
    A, B = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
    return A.unflatten(0, (E, r)), B.unflatten(1, (r, E)).permute(2, 0, 1)


@torch.no_grad()
def test_a_transformers_experts_block_with_adapters_merged_by_peft(device):
    peft = pytest.importorskip("peft")
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(hidden_size=H, moe_intermediate_size=I, num_experts=E, experts_implementation="eager")
    model = torch.nn.ModuleDict({"experts": qwen.Qwen3MoeExperts(config)}).double()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=r, lora_alpha=ALPHA, target_modules=[], target_parameters=targets)
    )
    generator = torch.Generator().manual_seed(0)
    for p in adapted.parameters():
        p.copy_(torch.randn(p.shape, generator=generator) / 5)

    wrappers = {m.parameter_name: m for m in adapted.modules() if hasattr(m, "parameter_name")}
    experts = wrappers["down_proj"].get_base_layer()
    (A, B), (down_A, down_B) = factors(wrappers["gate_up_proj"]), factors(wrappers["down_proj"])
    gate, up = experts.gate_up_proj.clone().chunk(2, dim=1)
    inputs = {
        "input_data": torch.randn(13, H, generator=generator).double(),
        "expert_ids": torch.rand(13, E, generator=generator).topk(2).indices,
        "weights": torch.rand(13, 2, generator=generator).double(),
        "gate_proj": gate, "gate_lora_a": A, "gate_lora_b": B[:, :I],
        "up_proj": up, "up_lora_a": A, "up_lora_b": B[:, I:],
        "down_proj": experts.down_proj.clone(), "down_lora_a": down_A, "down_lora_b": down_B,
    }  # fmt: skip
    theirs = adapted.merge_and_unload()["experts"](*list(inputs.values())[:3])

    assert relative_error(jax_ref.moe_lora(**to_numpy(inputs), lora_alpha=ALPHA), theirs) < 1e-12
    single = {name: x.float() if x.is_floating_point() else x for name, x in on(device, inputs).items()}
    assert relative_error(moe_lora(**single, lora_alpha=ALPHA), theirs) < 2e-6
