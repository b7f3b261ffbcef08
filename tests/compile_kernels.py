"""Compile every kernel for a card that is not there: `python tests/compile_kernels.py 90 [GROUP...]`.

The real launchers run on CPU tensors, and each launch is replaced by a compilation with the same specialisation.
Prints one JSON line per kernel. It must be its own process, since the tests turn the interpreter on.
"""

import json
import sys
import time
from unittest import mock

import sass
import torch
import torch.distributed as dist
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.backends.compiler import GPUTarget

import torch_impl
from torch_impl import interpreter, launch
from torch_impl.kda.compose import compose
from torch_impl.kda.paths import forcing
from torch_impl.kda.scan_paths import NARROW_SCAN, ONE_SCAN, SEGMENTED_SCANS, TWO_SCANS
from torch_impl.moe_lora import paths as moe_paths
from torch_impl.plan import Plan

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448}


def stand_in(capability):
    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device=None):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **kwargs):
        start = time.time()
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            wgmma = "wgmma.mma" in kernel.asm["ptx"]
            tensor_cores = wgmma or any(name in kernel.asm["ptx"] for name in ("mma.sync", "tcgen05.mma"))
            line = {"kernel": self.__name__, "shared": kernel.metadata.shared, "tensor_cores": tensor_cores}
            line["spilled"] = sass.stack_bytes(kernel.asm["cubin"])
            line["unset_reads"] = sass.wrong_descriptors(sass.disassemble(kernel.asm["cubin"])) if wgmma else []
            print(json.dumps(line | {"seconds": round(time.time() - start, 1), "hash": kernel.hash}), flush=True)

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    interpreter.require = lambda dtype: None
    launch.Card = lambda *_, card=launch.Card: card(132, SHARED_BYTES[capability], capability == 90)


def kda(dtype, size, packed, scans=ONE_SCAN):
    q, k, v, g = (torch.zeros(1, 64, 16, size, dtype=dtype, requires_grad=True) for _ in range(4))
    options = {
        "A_log": torch.zeros(16),
        "dt_bias": torch.zeros(16 * size),
        "initial_state": torch.zeros(1, 16, size, size),
        "cu_seqlens": torch.tensor([0, 64]) if packed else None,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }
    beta = torch.zeros(1, 64, 16, dtype=dtype)
    torch_impl.fused_recurrent_kda(q, k, v, g, beta, **options)
    for scan in scans:
        with forcing(scan):
            o, _ = torch_impl.chunk_kda(q, k, v, g, beta, **options)
            o.backward(torch.zeros_like(o))
    torch_impl.solve_tril(torch.zeros(1, 64, 2, 64, dtype=dtype))
    compose(torch.zeros(2, 16, size, 2 * size), range(2))


def kda_in_scaled_fp16(size=128, scans=(NARROW_SCAN, SEGMENTED_SCANS)):
    """Only Hopper takes this path. These are its Triton kernels, without the CUDA ones."""
    with (
        mock.patch("torch_impl.nvrtc.device_refusal", return_value=None),
        mock.patch.object(Plan, "launch_cuda"),
    ):
        kda(torch.float16, size, True, scans)


def kda_on_a_middle_rank(dtype, K, V):
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=5)
    for T in (64, 2048):  # Long scans run two at a time.
        q, v = (torch.zeros(1, T, 16, size, dtype=dtype, requires_grad=True) for size in (K, V))
        context = torch_impl.build_cp_context(torch.tensor([0, 5 * T]))
        o, _ = torch_impl.chunk_kda(q, q, v, q, torch.zeros(1, T, 16, dtype=dtype), cp_context=context)
        o.backward(torch.zeros_like(o))
    dist.destroy_process_group()


def moe(dtype, r):
    E, I, H = 2, 512, 512
    shapes = [(E, I, H), (E, I, H), (E, H, I), (E, r, H), (E, I, r), (E, r, H), (E, I, r), (E, r, I), (E, H, r)]
    tokens = torch.zeros(4, H, dtype=dtype), torch.zeros(4, 2, dtype=torch.int64), torch.zeros(4, 2)
    for name in ("short tiles", "tall tiles"):
        with moe_paths.forcing(name):
            torch_impl.moe_lora(*tokens, *(torch.zeros(s, dtype=dtype) for s in shapes), lora_alpha=16)


def psgd(dtype):
    matrix, vector = torch.zeros(256, 2048, dtype=dtype), torch.zeros(768, dtype=dtype)
    matrix.grad, vector.grad = torch.zeros_like(matrix), torch.zeros_like(vector)
    torch_impl.PSGDQuad([matrix, vector]).step()
    key = torch_impl.psgd_quad.draws.Key(0, 0, torch.zeros(1, dtype=torch.int32))
    torch_impl.psgd_quad.draws.noise(key, (16,))


GROUPS = {
    "model": lambda: (kda(torch.bfloat16, 128, True, TWO_SCANS), moe(torch.bfloat16, 8), psgd(torch.bfloat16)),
    "scaled": kda_in_scaled_fp16,
    "widest": lambda: kda(torch.float32, 256, True),
    "heads": lambda: (
        [kda(dtype, size, True) for dtype in (torch.float32, torch.float16) for size in (96, 128, 256)],
        [kda(torch.bfloat16, size, True) for size in (192, 256)],
        [kda_in_scaled_fp16(size, TWO_SCANS) for size in (64, 96)],
        kda_on_a_middle_rank(torch.bfloat16, 256, 256),
    ),
    "largest": lambda: (kda(torch.bfloat16, 256, True), moe(torch.bfloat16, 128)),
    "ranks": lambda: [
        kda_on_a_middle_rank(*x)
        for x in ((torch.bfloat16, 128, 256), (torch.float16, 60, 40), (torch.float32, 128, 128))
    ],
    "others": lambda: (
        kda(torch.float16, 128, False),
        kda(torch.float32, 128, False),
        moe(torch.float16, 32),
        psgd(torch.float32),
    ),
}

if __name__ == "__main__":
    stand_in(int(sys.argv[1]))
    for group in sys.argv[2:] or GROUPS:
        GROUPS[group]()
