"""`torchrun --standalone --nproc-per-node 2 examples/train_on_ranks.py` trains a small model on one long pack.

Each rank holds a part of the tokens (context parallelism), a part of the experts (expert parallelism), and a part of
every other weight and of the optimizer's state (FSDP2). Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from torch_impl import PSGDQuad, build_cp_context, chunk_kda, moe_lora

WORDS, WIDTH, EXPERTS, LORA = 12, 16, 4, 2
BOUNDS = [0, 7, 41, 48]  # three sequences, whose total the count of ranks must divide


class Experts(nn.Module):
    """Frozen weights and trained factors, all cut by expert."""

    def __init__(self, mesh: Any) -> None:
        super().__init__()
        self.mesh = mesh
        shapes = [(WIDTH, WIDTH)] * 3 + [(LORA, WIDTH), (WIDTH, LORA)]
        self.stacks = nn.ParameterList(
            nn.Parameter(
                distribute_tensor(torch.randn(EXPERTS, *shape) / 4, mesh, [Shard(0)], src_data_rank=None), i > 2
            )
            for i, shape in enumerate(shapes)
        )

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        own = DTensor.from_local(x, self.mesh, [Shard(0)])  # These tokens are this rank's alone.
        gate, up, down, a, b = self.stacks
        y: Any = moe_lora(own, ids, weights, gate, up, down, None, None, None, None, a, b, lora_alpha=LORA)
        return y.to_local()


class Model(nn.Module):
    def __init__(self, mesh: Any) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.project, self.experts = nn.Linear(WIDTH, 4 * WIDTH + 1 + EXPERTS, bias=False), Experts(mesh)

    def forward(self, tokens: Tensor, context: Any) -> Tensor:
        x = self.embed(tokens)
        q, k, v, g, beta, scores = self.project(x)[None, :, None].split([WIDTH] * 4 + [1, EXPERTS], -1)
        decay, strength = nn.functional.logsigmoid(g + 3), beta[..., 0].sigmoid()
        o, _ = chunk_kda(q, k, v, decay, strength, use_qk_l2norm_in_kernel=True, cp_context=context)
        x = x + o[0, :, 0]
        weights, ids = scores[0, :, 0].softmax(-1).topk(2)
        return self.head(x + self.experts(x, ids, weights))


def train(steps: int, folder: str | None, device: str) -> None:
    mesh, rank, ranks = dist.init_device_mesh(device, (dist.get_world_size(),)), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model: Any = Model(mesh)
    fully_shard(model, mesh=mesh, ignored_params=set(model.experts.parameters()))
    optimizer = PSGDQuad([p for p in model.parameters() if p.requires_grad], lr=0.03, preconditioner_init_scale=None)

    def saved() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if folder and os.path.isdir(folder):
        dcp.load(state := saved(), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    text = torch.arange(BOUNDS[-1] + 1, device=device) ** 2 // 3 % WORDS
    tokens, targets = text[:-1].chunk(ranks)[rank], text[1:].chunk(ranks)[rank]
    context = build_cp_context(torch.tensor(BOUNDS, device=device), mesh)
    for step in range(optimizer.param_groups[0]["step"], steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens, context), targets)
        loss.backward()
        for p in model.experts.parameters():  # FSDP2 averages over the ranks, and moe_lora sums.
            p.grad = None if p.grad is None else p.grad / ranks
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step}: loss {total / ranks:.4f}", flush=True)
    if folder:
        dcp.save(saved(), checkpoint_id=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10, help="the step at which to stop")
    parser.add_argument("--checkpoint", help="a folder to resume from, if it exists, and to save to")
    arguments = parser.parse_args()
    if cards := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
        torch.cuda.init()
        dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu:gloo,cuda:gloo")
    else:
        dist.init_process_group("gloo")
    train(arguments.steps, arguments.checkpoint, "cuda" if cards else "cpu")
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # DTensor's caches keep gloo's threads alive, and one that runs while Python ends aborts the process.
