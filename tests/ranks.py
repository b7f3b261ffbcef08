"""Running a test's function on several ranks over gloo. With a GPU they share it."""

import contextlib
import functools
import os
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

from compare.harness.ranks import gloo
from compare.harness.ranks.process import Done, Rank, decode, encode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _rank(rank, count, folder, call, kept):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = gloo.BACKEND if DEVICE == "cuda" else "gloo"
    gloo.mend_gathering(DEVICE)  # On a CPU too, which tests it.
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=count)
    try:
        return True, decode(call, None)()
    except Exception:
        return False, traceback.format_exc()


def on_ranks(count, function, *args):
    """Each rank's result. `function` must be at the top of its module."""
    call, results, deadline = encode(functools.partial(function, *args)), {}, time.monotonic() + 600
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(contextlib.closing(Rank())) for _ in range(count)]
        for i, rank in enumerate(ranks):
            rank.send(encode(functools.partial(_rank, i, count, folder, call)))
        while len(results) < count:
            assert time.monotonic() < deadline, f"only ranks {list(results)} ended"
            time.sleep(0.02)
            for i, rank in enumerate(ranks):
                if data := rank.receive():
                    reply = decode(data, None)
                    assert isinstance(reply, Done), f"rank {i}: {reply}"
                    worked, results[i] = reply.value
                    assert worked, f"rank {i}: {results[i]}"
    return [results[i] for i in range(count)]


def refusal(function, *args, **named):
    try:
        function(*args, **named)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
