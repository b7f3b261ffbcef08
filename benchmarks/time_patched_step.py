"""Steps of transformers' `Trainer` on a few full-size layers, before and after `patch`.

`python -m benchmarks.time_patched_step MODEL [TOKENS] [--rank RANK] [--fp16]`. No two steps have the same length: each
has between half of TOKENS and all of them. The weights are random. The vocabulary is cut to 1,024, since a whole model
shares the cost of its logits among many layers.
"""

import argparse
import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

import torch_impl

_STEPS, _WARM_UP = 24, 6
_COMMON: dict[str, Any] = {"vocab_size": 1024, "use_cache": False}


def _qwen3(dtype: torch.dtype, rank: int, **sizes: int) -> Any:
    """Layers of a Qwen3 with adapters on their experts. PEFT keeps those in fp32."""
    config = transformers.Qwen3MoeConfig(
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
        **sizes, **_COMMON,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=[], target_parameters=targets))


def _kimi_linear(dtype: torch.dtype, rank: int) -> Any:
    """Three KDA layers of Kimi-Linear with dense MLPs, trained whole. They have no adapters."""
    config = transformers.KimiLinearConfig(
        num_hidden_layers=3, layer_types=["linear_attention"] * 3, mlp_layer_types=["dense"] * 3,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, **_COMMON,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


MODELS: dict[str, Callable[[torch.dtype, int], Any]] = {
    "qwen3-30b": functools.partial(
        _qwen3, num_hidden_layers=4, hidden_size=2048, num_attention_heads=32, moe_intermediate_size=768
    ),
    "qwen3-235b": functools.partial(
        _qwen3, num_hidden_layers=2, hidden_size=4096, num_attention_heads=64, moe_intermediate_size=1536
    ),
    "kimi-linear": _kimi_linear,
}


class _Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        torch.accelerator.synchronize()
        self.ends.append(1e3 * time.perf_counter())


def _step_times(model: Any, tokens: int) -> list[float]:
    lengths = random.Random(0).sample(range(tokens // 2, tokens + 1), _STEPS)
    data = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(3, 1024, (length,)) for length in lengths)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=1, max_steps=_STEPS, learning_rate=1e-6, save_strategy="no",
            logging_strategy="no", report_to=[], disable_tqdm=True, fp16=model.dtype == torch.float16,
        )  # fmt: skip
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[watch := _Stopwatch()]).train()
    return [end - start for start, end in itertools.pairwise(watch.ends[_WARM_UP - 1 :])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("tokens", type=int, nargs="?", default=4096)
    parser.add_argument("--rank", type=int, default=16, help="of the experts' adapters")
    parser.add_argument("--fp16", action="store_true", help="for a model with adapters: fp16 weights, and a loss scale")
    asked = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = MODELS[asked.model](torch.float16 if asked.fp16 else torch.bfloat16, asked.rank)
    for patched in (False, True):
        if patched:
            print(torch_impl.patch(model))
        torch.cuda.reset_peak_memory_stats()
        times, peak = _step_times(model, asked.tokens), torch.cuda.max_memory_allocated() / 2**20
        figures = f"median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms, {peak:,.0f} MiB in all"
        print(f"{'Patched' if patched else 'As it comes'}: {figures}", flush=True)


if __name__ == "__main__":
    main()
