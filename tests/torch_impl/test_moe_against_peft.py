"""The maths, its gradients and the layout, against code that we did not write. docs/moe-lora.md has the mapping."""

import jax
import pytest
import torch
from helpers import on, relative_error, to_numpy

import jax_ref
from torch_impl import moe_lora

E, H, I, ALPHA = 4, 24, 20, (16, 16, 5)


def factors(wrapper):
    A, B = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
    return A.unflatten(0, (E, -1)), B.unflatten(1, (-1, E)).permute(2, 0, 1)


def test_a_transformers_experts_block_with_peft_adapters_in_fp64(device):
    peft = pytest.importorskip("peft")
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(hidden_size=H, moe_intermediate_size=I, num_experts=E, experts_implementation="eager")
    model = torch.nn.ModuleDict({"experts": qwen.Qwen3MoeExperts(config)}).double()
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    own = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": ALPHA[2]}}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=ALPHA[0], **targets, **own))
    generator = torch.Generator().manual_seed(0)
    for p in adapted.requires_grad_().parameters():
        p.data.copy_(torch.randn(p.shape, generator=generator) / 5)
    x, dy = torch.randn(2, 13, H, generator=generator).double()
    ids, weights = (
        torch.rand(13, E, generator=generator).topk(2).indices,
        torch.rand(13, 2, generator=generator).double(),
    )
    leaves = [x.requires_grad_(), weights.requires_grad_(), *adapted.parameters()]
    theirs = adapted.base_model.model["experts"](x, ids, weights)
    their_gradients = torch.autograd.grad(theirs, leaves, dy)

    wrappers = {m.parameter_name: m for m in adapted.modules() if hasattr(m, "parameter_name")}
    experts = wrappers["down_proj"].get_base_layer()
    (A, B), (down_A, down_B) = factors(wrappers["gate_up_proj"]), factors(wrappers["down_proj"])
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    inputs = {
        "input_data": x, "weights": weights,
        "gate_proj": gate, "gate_lora_a": A, "gate_lora_b": B[:, :I],
        "up_proj": up, "up_lora_a": A, "up_lora_b": B[:, I:],
        "down_proj": experts.down_proj, "down_lora_a": down_A, "down_lora_b": down_B,
    }  # fmt: skip

    def errors(y, gradients):
        """The gradients go back through the same views, to PEFT's parameters."""
        found = torch.autograd.grad(list(inputs.values()), leaves, gradients, retain_graph=True)
        return [relative_error(*pair) for pair in zip((y, *found), (theirs, *their_gradients), strict=True)]

    with jax.enable_x64(True):
        y, pull_back = jax.vjp(
            lambda x: jax_ref.moe_lora(**x, expert_ids=ids.numpy(), lora_alpha=ALPHA), to_numpy(inputs)
        )
        (found,) = pull_back(dy.numpy())
    assert max(errors(y, [torch.from_dlpack(found[name]).cpu() for name in inputs])) < 1e-12

    single = {name: each.detach().float().requires_grad_() for name, each in on(device, inputs).items()}
    y = moe_lora(**single, expert_ids=ids.to(device), lora_alpha=ALPHA)
    found = torch.autograd.grad(y, list(single.values()), dy.to(y))
    assert max(errors(y, [each.double().cpu() for each in found])) < 2e-6
