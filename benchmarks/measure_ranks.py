"""`python -m benchmarks.measure_ranks` prints what one rank of 2 to 64 costs, beside the unsharded run.

This process plays one rank at a time in torch's fake process group, whose collectives move nothing. So a time is the
rank's own compute. Without a GPU the kernels are skipped, and only the state and the bytes are measured.
"""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from compare import Draw
from compare.commands.bench import clock
from compare.harness.device import choose_device

DEVICE = choose_device("auto")

from compare.ops.kda.inputs import KdaInputs  # noqa: E402 (the device comes before Triton)
from torch_impl import PSGDQuad, build_cp_context, chunk_kda  # noqa: E402
from torch_impl.meshes import as_dtensor, local  # noqa: E402
from torch_impl.psgd_quad.sharded import step as sharded  # noqa: E402

COUNTS, MIB = (2, 4, 8, 16, 32, 64), 2**20
GPT2_SMALL = [(50257, 768), (1024, 768), *[(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12]


@contextlib.contextmanager
def playing(rank, ranks):
    """Yields a list that gets the bytes which this rank hands to each collective for the others."""
    sent = []

    def gather(everyones, own, group):
        sent.append(own.nbytes)

    def swap(inbox, outbox, received, counts, group):
        sent.append((sum(counts) - counts[rank]) * outbox.element_size())
        inbox.fill_(0.01)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    with mock.patch.multiple(dist, all_gather=gather, all_to_all_single=swap):
        yield sent
    dist.destroy_process_group()


def cost(call, waits=False):
    """The median times as `kerntwin bench` takes them, and the peak memory with the inputs.

    A call that `waits` for the GPU has only a wall time.
    """
    if DEVICE == "cpu":
        return call() and {}
    torch.cuda.reset_peak_memory_stats()
    found = {"wall ms": clock.wall_ms(call), "peak MiB": torch.cuda.max_memory_allocated() / MIB}
    return found | ({} if waits else {"GPU ms": clock.device_ms(call)})


def kda(tokens, **options):
    heads = 32 if DEVICE == "cuda" else 1
    x = KdaInputs("model", tokens, heads, 128, 128, state=False)(Draw(0, "kda", torch.bfloat16, DEVICE, True))
    leaves = [x[name].requires_grad_() for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias")]
    return lambda: torch.autograd.grad(chunk_kda(**x, **options)[0], leaves, x["v"].detach())


def measure_kda():
    total = 131072 if DEVICE == "cuda" else 64
    print(f"chunk_kda, forward and backward, T={total}, unsharded: {(whole := cost(kda(total)))}")
    for ranks in COUNTS:
        with playing(ranks // 2, ranks) as sent:  # A rank in the middle has the most to do.
            found = cost(kda(total // ranks, cp_context=build_cp_context(torch.tensor([0, total], device=DEVICE))))
        ratio = {f"{x} of an even share": found[x] * ranks / whole[x] for x in found if x.endswith("ms")}
        print(ranks, found | ratio | {"KiB sent": sum(sent[:2]) / 1024})


def psgd(place=lambda x: x):
    params = [torch.nn.Parameter(place(torch.zeros(shape, device=DEVICE))) for shape in GPT2_SMALL]
    for p in params:
        p.grad = torch.zeros_like(p)
    optimizer = PSGDQuad(params, lr=0.0)
    optimizer.step()  # With no rate and no gradient, this only makes the state.
    optimizer.param_groups[0]["lr"] = 1e-3
    for p in params:
        local(p.grad).normal_()
    state = [local(x) for each in optimizer.state.values() for x in each.values() if torch.is_tensor(x)]
    return optimizer, sum(x.untyped_storage().nbytes() for x in state) / MIB


def one_psgd_rank(rank, ranks, all_ready, alone):
    skipped = mock.patch.multiple(sharded, run_batch=lambda _, grads, *rest: grads, _advance_momentum=lambda *_: None)
    with playing(rank, ranks) as sent, skipped if DEVICE == "cpu" else contextlib.nullcontext():
        mesh, by_rows = dist.init_device_mesh(DEVICE, (ranks,)), [Shard(0)]

        def place(x):
            size = -(-len(x) // ranks)
            return as_dtensor(x[rank * size : (rank + 1) * size].clone(), mesh, by_rows, x.shape)

        optimizer, state = psgd(place)
        optimizer.step()
        all_ready.wait()
        with alone:
            return {"state MiB": state, "MiB sent": sum(sent) / MIB} | (
                cost(optimizer.step, waits=True) if DEVICE == "cuda" else {}
            )


def measure_psgd():
    optimizer, whole = psgd()
    print(
        f"PSGDQuad on GPT-2 small, unsharded: state {whole:.1f} MiB",
        cost(optimizer.step, waits=True) if DEVICE == "cuda" else "",
    )
    del optimizer
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise an import could start CUDA before the fork.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "jax"])
    # Rank 0 owns the embedding, and has the largest shards. Each has a process, since DTensor's caches remember it.
    with forks.Manager() as shared, ProcessPoolExecutor(2 * len(COUNTS), forks) as fresh:
        turns = shared.Barrier(2 * len(COUNTS), timeout=600), shared.Lock()
        played = {ranks: [fresh.submit(one_psgd_rank, rank, ranks, *turns) for rank in (0, 1)] for ranks in COUNTS}
    for ranks in COUNTS:
        found = [each.result() for each in played[ranks]]
        worst = {name: round(max(each[name] for each in found), 2) for name in found[0]}
        print(ranks, worst | {"of an even share": round(worst["state MiB"] * ranks / whole, 3)})


if __name__ == "__main__":
    measure_kda()
    measure_psgd()
