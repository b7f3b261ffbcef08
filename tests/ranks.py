"""Running a test's function on several ranks over gloo. With a GPU they share it."""

import datetime
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from compare.harness.ranks.process import start_method
from compare.harness.ranks.team import GLOO


def _rank(rank, count, folder, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, patience = (folder / "store").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group(
        GLOO if torch.cuda.is_available() else "gloo", init_method=store, rank=rank, world_size=count, timeout=patience
    )
    torch.save(function(*args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *args):
    """Each rank's result. `function` must be at the top of its module."""
    method = start_method("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as name:
        given = (count, Path(name), function, args)
        torch.multiprocessing.start_processes(_rank, given, count, start_method=method)
        return [torch.load(f"{name}/{rank}.pt", weights_only=False) for rank in range(count)]


def refusal(function, *args, **named):
    try:
        function(*args, **named)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
