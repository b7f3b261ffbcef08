"""Time `verify_model` with SDPA against eager attention, at a real model's shape or at several depths.

python -m benchmarks.time_model gpt2|small|llama-1b|llama-8b [--layers N]... [--tokens N] [--dtype fp32] [--backward]
"""

import argparse
import copy
import time
from typing import Any

import jax
import torch
import transformers

import compare
from compare.harness.device import choose_device

from .model_alarms import DTYPES, with_sdpa
from .small_models import small_batch, small_model

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "small": {},
    "llama-1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, **_LLAMA},
    "llama-8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, **_LLAMA},
}


def _reference(shape: str, dtype: torch.dtype, layers: int | None) -> Any:
    """GPT-2 has its real weights, and the others random ones."""
    depth = {"num_hidden_layers": layers} if layers else {}
    if shape == "gpt2":
        options = {"dtype": dtype, "attn_implementation": "eager", **depth}
        return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", **options)
    return small_model("llama", dtype, **SHAPES[shape] | depth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["gpt2", *SHAPES])
    parser.add_argument("--layers", type=int, action="append")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dtype", choices=list(DTYPES), default="bf16")
    parser.add_argument("--backward", action="store_true")
    asked, device = parser.parse_args(), choose_device("auto")
    tokens = small_batch(1, asked.tokens).to(device)
    for layers in asked.layers or [None]:
        with torch.device(device):
            reference = _reference(asked.shape, DTYPES[asked.dtype], layers).to(device)
        model, start = with_sdpa(copy.deepcopy(reference)), time.process_time()
        report = compare.verify_model(model, reference, (tokens,), {"labels": tokens}, backward=asked.backward)
        seconds = f"{report.seconds:.1f} s, {time.process_time() - start:.1f} s of CPU"
        print(f"{reference.config.num_hidden_layers} layers: exit status {report.exit_status}, {seconds}", flush=True)
        if device == "cuda":
            of_jax = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
            print(f"The most GiB: {torch.cuda.max_memory_reserved() / 2**30:.1f} in torch, {of_jax / 2**30:.1f} in JAX")


if __name__ == "__main__":
    main()
