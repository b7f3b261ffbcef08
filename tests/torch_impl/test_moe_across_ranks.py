import torch
import torch.distributed as dist
from helpers import on, relative_error
from ranks import on_ranks, refusal
from torch.distributed.tensor import DTensor, Replicate, Shard

import compare
from compare.ops.moe_lora.inputs import MoeInputs
from torch_impl import moe_lora

COUNTS = [5, 0, 2]  # of each rank's own tokens
TRAINED = ("input_data", "weights", "gate_lora_a", "down_lora_b")


def _inputs(device):
    draw = compare.Draw(0, "moe", torch.float32, device)
    inputs = on(device, MoeInputs(7, 4, 16, 16, 2, (2, 0, 2), routing="hostile")(draw))
    inputs["down_lora_a"] = inputs["gate_lora_a"]  # One tensor has both roles, and the sum of their gradients.
    return inputs, draw.normal(7, 16)


def _ragged(device):
    (inputs, dy), mesh, rank = _inputs(device), dist.init_device_mesh(device, (3,)), dist.get_rank()
    inputs |= {name: inputs[name].split(COUNTS)[rank] for name in ("input_data", "expert_ids", "weights")}
    leaves = [inputs[name].requires_grad_() for name in TRAINED]
    for name in ("gate_proj", "up_proj", "down_proj"):
        x = inputs[name]
        inputs[name] = DTensor.from_local(
            x[2 * rank : 2 * rank + 2], mesh, [Shard(0)], shape=x.shape, stride=x.stride()
        )
    placed = inputs | {"input_data": DTensor.from_local(inputs["input_data"], mesh, [Shard(0)])}
    y = moe_lora(**placed).to_local()
    along_h = DTensor.from_local(inputs["gate_lora_a"], mesh, [Shard(2)], shape=(4, 2, 16), stride=(32, 16, 1))
    return [y.detach(), *torch.autograd.grad(y, leaves, dy.split(COUNTS)[rank])], [
        refusal(moe_lora, **inputs),
        refusal(moe_lora, **placed | {"gate_lora_a": along_h}),
        refusal(moe_lora, **placed | {"weights": DTensor.from_local(inputs["weights"], mesh, [Replicate()])}),
        refusal(moe_lora, **placed | {"lora_alpha": torch.tensor(32.0, requires_grad=True)}),
    ]


def test_ranks_with_any_count_of_tokens_and_plain_factors_whose_gradients_are_summed_once(device):
    found, refusals = zip(*on_ranks(3, _ragged, device), strict=True)
    inputs, dy = _inputs(device)
    leaves = [inputs[name].requires_grad_() for name in TRAINED]
    whole = [y := moe_lora(**inputs), *torch.autograd.grad(y, leaves, dy)]
    for i, truth in enumerate(whole):
        for got in [torch.cat([each[i] for each in found])] if i < 3 else [each[i] for each in found]:
            assert relative_error(got, truth) < 1e-5
    expected = ["input_data: expected a DTensor", "H of gate_lora_a", "weights: expected the placements of input_data"]
    expected.append("lora_alpha: expected a number, got a tensor")
    assert all(words in said for each in refusals for words, said in zip(expected, each, strict=True)), refusals
