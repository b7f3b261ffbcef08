"""Two gloo ranks under `watch`: a fault in the backward of rank 1, and then one in the forward of both."""

import datetime
import sys

import torch
import torch.distributed as dist
from own_op import Gain
from torch import nn

import compare


def train(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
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
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
