"""`python tests/two_processes.py JOB FOLDER` runs a job on two ranks over gloo, and saves each rank's result."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import torch_impl


def tensor_parallel(rank, folder):
    y = torch_impl.moe_lora(**torch_impl.shard_moe_lora(torch.load(folder / "inputs.pt"), rank, 2)).cpu()
    dist.all_reduce(y)
    return y


def data_parallel(rank, folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(rank)  # The ranks' data and global generators differ.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 6).to(device))
    start = [p.detach().clone() for p in model.parameters()]
    optimizer = torch_impl.PSGDQuad(model.parameters(), damping=0.1, preconditioner_update_probability=0.7)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 6, device=device)).square().sum().backward()
        optimizer.step()
    return {"start": start, "end": [p.detach() for p in model.parameters()], "state": optimizer.state_dict()["state"]}


def run(rank, job, folder):
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    torch.save(globals()[job](rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(run, (sys.argv[1], Path(sys.argv[2])), nprocs=2)
