"""`python -m benchmarks.measure_ranks` prints what one rank of 2 to 64 costs, beside the unsharded run.

This process plays one rank at a time in torch's fake process group, whose collectives move nothing. So a time is the
rank's own compute. Without a GPU the kernels are skipped, and only the state and the bytes are measured.
"""

import contextlib
import functools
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
from compare.ops.psgd_quad.bench import GPT2_BLOCK, LLAMA_1B_BLOCK  # noqa: E402
from torch_impl import PSGDQuad, build_cp_context, chunk_kda  # noqa: E402
from torch_impl.meshes import as_dtensor, local  # noqa: E402
from torch_impl.psgd_quad.sharded import step as sharded  # noqa: E402

COUNTS, MIB = (2, 4, 8, 16, 32, 64), 2**20
PSGD_MODELS = {
    "GPT-2 small in fp32": (GPT2_BLOCK * 12, torch.float32),
    "GPT-2 small and its embeddings in fp32": ([(50257, 768), (1024, 768), *GPT2_BLOCK * 12], torch.float32),
    "Llama-1B in bf16": (LLAMA_1B_BLOCK * 16, torch.bfloat16),
}


@contextlib.contextmanager
def playing(rank, ranks):
    """Yields a list that gets the bytes which this rank hands to each collective for the others."""
    sent = []

    def gather(everyones, own, group):
        sent.append(own.nbytes)

    @functools.cache
    def values(size, dtype):
        return 0.02 * torch.randn(size, dtype=dtype, device=DEVICE)  # The GPU multiplies constants faster.

    def swap(inbox, outbox, received, counts, group):
        sent.append((sum(counts) - counts[rank]) * outbox.element_size())
        inbox.copy_(values(len(inbox), inbox.dtype))

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    with mock.patch.multiple(dist, all_gather=gather, all_to_all_single=swap):
        yield sent
    dist.destroy_process_group()


def cost(call):
    """The median times as `kerntwin bench` takes them, and the peak memory with the inputs."""
    if DEVICE == "cpu":
        return call() and {}
    torch.cuda.reset_peak_memory_stats()
    found = {"wall ms": clock.wall_ms(call), "peak MiB": torch.cuda.max_memory_allocated() / MIB}
    return found | {"GPU ms": clock.device_ms(call)}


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


def busy_ms(call, repeats=3):
    """The time in which the GPU runs anything. Unlike events, this also works for a call that waits for the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    on_gpu = [x.time_range for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    busy = reached = 0
    for start, end in sorted((x.start, x.end) for x in on_gpu):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / repeats / 1e3


def psgd(model, place=lambda x: x):
    shapes, dtype = PSGD_MODELS[model]
    params = [torch.nn.Parameter(place(torch.zeros(shape, dtype=dtype, device=DEVICE))) for shape in shapes]
    for p in params:
        p.grad = torch.zeros_like(p)
    optimizer = PSGDQuad(params, lr=0.0)
    optimizer.step()  # With no rate and no gradient, this only makes the state.
    optimizer.param_groups[0]["lr"] = 1e-3
    for p in params:
        local(p.grad).normal_()
    state = [local(x) for each in optimizer.state.values() for x in each.values() if torch.is_tensor(x)]
    return optimizer, {"state MiB": sum(x.untyped_storage().nbytes() for x in state) / MIB}


def psgd_cost(optimizer):
    if DEVICE == "cpu":
        return {}
    found = {"wall ms": clock.wall_ms(optimizer.step), "scratch MiB": clock.peak_mib(optimizer.step)}
    return found | {"GPU ms": busy_ms(optimizer.step)}


def one_psgd_rank(model, rank, ranks):
    skipped = mock.patch.object(sharded, "step_owned", lambda jobs, _: [job.grad.whole for job in jobs])
    with playing(rank, ranks) as sent, skipped if DEVICE == "cpu" else contextlib.nullcontext():
        mesh, by_rows = dist.init_device_mesh(DEVICE, (ranks,)), [Shard(0)]

        def place(x):
            size = -(-len(x) // ranks)
            return as_dtensor(x[rank * size : (rank + 1) * size].clone(), mesh, by_rows, x.shape)

        optimizer, state = psgd(model, place)
        optimizer.step()
        return state | {"MiB sent": sum(sent) / MIB} | psgd_cost(optimizer)


def measure_psgd():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise an import could start CUDA before the fork.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "jax"])
    for model in PSGD_MODELS:
        optimizer, state = psgd(model)
        print(f"PSGDQuad on {model}, unsharded:", state | psgd_cost(optimizer))
        del optimizer
        # Rank 0 owns the dearest parameter. Each rank has a process, since DTensor's caches remember it.
        with ProcessPoolExecutor(1, forks, max_tasks_per_child=1) as fresh:
            for ranks in COUNTS:
                found = [fresh.submit(one_psgd_rank, model, rank, ranks).result() for rank in (0, ranks - 1)]
                print(ranks, {name: round(max(each[name] for each in found), 2) for name in found[0]})


if __name__ == "__main__":
    measure_kda()
    measure_psgd()
