"""What `compare.watch` adds to a training step of GPT-2 small. It needs a GPU: `python -m benchmarks.time_watch`."""

import contextlib
import statistics
import tempfile
import time

import torch
import transformers

import compare

STEPS, ROUNDS = 12, 3


def main() -> None:
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def time_and_memory(
        tokens: torch.Tensor, context: contextlib.AbstractContextManager[object]
    ) -> tuple[float, float]:
        """The milliseconds of one step, and the peak GiB."""
        with context:
            for step in range(-3, STEPS):
                if step == 0:
                    torch.cuda.synchronize()
                    torch.cuda.reset_peak_memory_stats()
                    start = time.perf_counter()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=tokens, labels=tokens).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / STEPS * 1e3, torch.cuda.max_memory_allocated() / 2**30

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "plain": contextlib.nullcontext,
            "watch": lambda: compare.watch(model, folder, optimizer),
            "every_module": lambda: compare.watch(model, folder, optimizer, every_module=True),
        }
        for batch in (8, 16):
            tokens = torch.randint(50257, (batch, 1024), device="cuda")
            rounds = [{name: time_and_memory(tokens, make()) for name, make in settings.items()} for _ in range(ROUNDS)]
            times = {name: statistics.median(each[name][0] for each in rounds) for name in settings}
            for name, ms in times.items():
                print(
                    f"batch {batch}, {name}: {ms:.2f} ms, {ms / times['plain'] - 1:+.1%}, {rounds[0][name][1]:.1f} GiB"
                )


if __name__ == "__main__":
    main()
