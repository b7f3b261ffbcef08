"""Other people's KDA kernels, each called as `chunk_kda` is. One that is not installed raises ImportError.

FlashKDA and cuDNN's kernel take bf16 with heads of 128, every activation fused, a gate bounded at -5, and states with
V first. Like ours, they allocate their results in the timed call.
"""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...declare import Inputs, Peer

Settings = dict[str, Callable[..., Any]]


def _fla() -> Any:
    os.environ.setdefault("FLA_USE_FAST_OPS", "1")  # It reads this when it is first imported.
    return importlib.import_module("fla.ops.kda")


def _fla_chunk(inputs: Inputs) -> Settings:
    """The bounded cases also pass `safe_gate`, which is its fast path."""
    return {"": _fla().chunk_kda, "disable_recompute": functools.partial(_fla().chunk_kda, disable_recompute=True)}


def _bounds(inputs: Inputs) -> Tensor:
    """Both kernels take packed sequences only."""
    B, T = inputs["q"].shape[:2]
    return inputs.get("cu_seqlens", torch.arange(B + 1, device=inputs["q"].device) * T).int()


def _flashkda_library() -> str:
    """It is one file of vLLM's wheel, and needs nothing else of vLLM."""
    spec = importlib.util.find_spec("vllm")
    installed = Path(spec.origin).with_name("_flashkda_C.abi3.so") if spec and spec.origin else ""
    if not Path(path := os.environ.get("FLASHKDA_LIBRARY") or installed).is_file():
        raise ImportError("install vllm 0.35, or set FLASHKDA_LIBRARY to its _flashkda_C.abi3.so")
    return str(path)


def _flashkda(inputs: Inputs) -> Settings:
    torch.ops.load_library(_flashkda_library())
    library, bounds = torch.ops._flashkda_C, _bounds(inputs)

    def kernel(*tokens: Tensor, A_log: Tensor, dt_bias: Tensor, initial_state: Tensor, **options: Any) -> Any:
        (B, T, H, K), o, final = tokens[0].shape, torch.empty_like(tokens[2]), torch.empty_like(initial_state)
        scratch = o.new_empty(library.get_workspace_size(B * T, H, len(bounds) - 1), dtype=torch.uint8)
        *packed, packed_o = (x.flatten(0, 1)[None] for x in (*tokens, o))
        gate = (A_log, dt_bias.view(H, K), options["lower_bound"])
        library.fwd(*packed, K**-0.5, packed_o, scratch, *gate, bounds, initial_state, final)
        return o, final

    return {"": kernel}


def _cudnn(inputs: Inputs) -> Settings:
    """It compiles on first use, and wants CUDA_HOME for that. It reads g and beta in fp32, so the casts are timed."""
    host, bounds = importlib.import_module("cudnn.linear_attention.hopper.cuda_host"), _bounds(inputs)

    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **options: Any) -> Any:
        (B, T, H, _), o, final = q.shape, torch.empty_like(v), torch.empty_like(initial_state)
        tensors = (q, k, v, g.float(), beta.float(), bounds, initial_state, o, final)
        host.launch(
            q.device.index, torch.cuda.current_stream().cuda_stream, *(x.data_ptr() for x in tensors), B * T,
            len(bounds) - 1, H, a_log=options["A_log"].data_ptr(), dt_bias=options["dt_bias"].data_ptr(),
            gate_lower_bound=options["lower_bound"], flags=7,  # the norm, the gate and beta
        )  # fmt: skip
        return o, final

    return {"": kernel}


def _cudnn_training(inputs: Inputs) -> Settings:
    """Its backward fuses nothing, so it takes unit keys, the log decay, and beta after its sigmoid."""
    hosts = (f"cudnn.linear_attention.hopper.cuda{way}_host" for way in ("", "_bwd"))
    (ahead, back), bounds, (B, T, H, K) = map(importlib.import_module, hosts), _bounds(inputs), inputs["q"].shape

    def addresses(*tensors: Tensor) -> tuple[int, ...]:
        return bounds.device.index, torch.cuda.current_stream().cuda_stream, *(x.data_ptr() for x in tensors)

    class Kda(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
            ctx.save_for_backward(*tensors)
            results = torch.empty_like(tensors[2]), torch.empty_like(tensors[5])
            ahead.launch(*addresses(*tensors[:5], bounds, tensors[5], *results), B * T, B, H)
            return results

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, ...]:
            (*tokens, initial), (do, d_final) = ctx.saved_tensors, cotangents
            scratch = do.new_empty(back.workspace_bytes(B * T, H, B), dtype=torch.uint8)
            found = tuple(map(torch.empty_like, (*tokens, initial)))
            back.launch(*addresses(scratch, do, *tokens, bounds, initial, d_final, *found), B * T, H, B, K**-0.5)
            return found

    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **options: Any) -> Any:
        return Kda.apply(q, k, v, g, beta.float(), initial_state)

    return {"": kernel}


def _vllm_step(inputs: Inputs) -> Settings:
    """Return vLLM's step for one sequence. It gets a pool of its own to update, where slot 0 stands for padding."""
    module = importlib.import_module("vllm.models.kimi_k3.nvidia.ops.third_party.kda.fused_recurrent")
    pool, bounds = inputs["initial_state"].repeat(2, 1, 1, 1), _bounds(inputs)
    slots, final = torch.ones_like(bounds[:1]), pool[1:]

    def kernel(*tokens: Tensor, A_log: Tensor, dt_bias: Tensor, **options: Any) -> Any:
        o, _ = module.fused_recurrent_kda(*tokens, A_log, dt_bias, options["lower_bound"], pool, bounds, slots)
        return o, final

    return {"": kernel}


FLA_CHUNK = Peer("fla-core", _fla_chunk)
FLA_RECURRENT = Peer("fla-core", lambda inputs: {"": _fla().fused_recurrent_kda})
FLASHKDA = Peer("vLLM FlashKDA", _flashkda)
CUDNN = Peer("cuDNN", _cudnn)
CUDNN_TRAINING = Peer("cuDNN, nothing fused", _cudnn_training)
VLLM_STEP = Peer("vLLM", _vllm_step)
