"""Two gloo ranks under `watch`, with DDP or with `fully_shard`."""

import contextlib
import datetime
import sys

import torch
import torch.distributed as dist
from own_op import Gain
from torch import nn
from torch.distributed.fsdp import fully_shard

import compare


def with_ddp(rank, folder):
    """A fault in the backward of rank 1, and then one in the forward of both."""
    for gain, ranks, at in ((0.0, [1], 1), (-1.0, [0, 1], 0)):
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Gain()))
        optimizer = torch.optim.SGD(model.parameters())
        with compare.watch(model, folder, optimizer):
            for step in range(3):
                if step == at and rank in ranks:
                    model.module[2].gain.data.fill_(gain)
                with model.no_sync():
                    model(torch.randn(3, 4)).square().sum().backward()
                model(torch.randn(3, 4)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()


class Root(nn.Module):
    """At an offset of 0 its gradient is NaN, and below that its output."""

    offset = 1.0

    def forward(self, x):
        return (0 * x + self.offset).sqrt() * x


def sharded(rank, folder):
    """Two good steps, and then a fault. The watch begins before the model is sharded, or after."""
    mesh = dist.init_device_mesh("cpu", (2,))
    runs = [
        (True, True, "backward", [1], "1" if rank == 1 else None),
        (True, False, "forward", [0, 1], ""),
        (False, False, "backward", [1], ""),
        (False, True, "step", [0, 1], "0"),
    ]
    for number, (begins_first, every_module, phase, ranks, module) in enumerate(runs):
        model = nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 3))
        with contextlib.ExitStack() as stack:
            if begins_first:
                watch = stack.enter_context(compare.watch(model, f"{folder}/{number}", every_module=every_module))
            fully_shard(model[0], mesh=mesh)
            fully_shard(model, mesh=mesh)
            optimizer = torch.optim.AdamW(model.parameters())
            if not begins_first:
                watch = compare.watch(model, f"{folder}/{number}", optimizer, every_module=every_module)
                stack.enter_context(watch)
            for step in range(4):
                if step == 2:
                    assert watch.found is None
                if step == 2 and rank in ranks:
                    model[1].offset = {"forward": -1.0, "backward": 0.0, "step": 1.0}[phase]
                    optimizer.param_groups[0]["lr"] = torch.inf if phase == "step" else 1e-3
                model(torch.randn(3, 4)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        found = watch.found and (watch.found.module, watch.found.phase, watch.found.step)
        assert found == (None if module is None else (module, phase, 2)), (number, rank, found)


def train(rank, folder, how="with_ddp"):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    globals()[how](rank, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, sys.argv[1:], 2, start_method="fork")
