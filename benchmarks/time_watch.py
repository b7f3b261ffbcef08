"""What `compare.watch` adds to a training step of GPT-2: `python -m benchmarks.time_watch`.

On a GPU the model is GPT-2 small. Without one it is smaller, and the time is the process's own.
"""

import contextlib
import itertools
import statistics
import tempfile
import time

import torch
import transformers

import compare

ROUNDS = 7
USUAL_STEPS, SAMPLED_STEPS = [3, 4, 5, *range(7, 14)], [6, 14]
STEPS_PER_SAMPLE = 128  # once a run is under way


def step_times(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    tokens: torch.Tensor,
    context: contextlib.AbstractContextManager[object],
) -> list[float]:
    """The milliseconds of each step. On a GPU they come from events, so that timing adds no wait."""
    marks = []

    def mark() -> None:
        marks.append(
            torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.process_time()
        )

    on_gpu = tokens.is_cuda
    with context:
        mark()
        for _ in range(max(SAMPLED_STEPS) + 1):
            with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            mark()
    if not on_gpu:
        return [1e3 * (end - start) for start, end in itertools.pairwise(marks)]
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


def main() -> None:
    if torch.cuda.is_available():
        device, sizes, shapes = "cuda", {}, [(8, 1024), (16, 1024)]
    else:
        device, sizes, shapes = "cpu", {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 2048}, [(8, 256)]
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "plain": contextlib.nullcontext,
            "watch": lambda: compare.watch(model, folder, optimizer, every_module=False),
            "every_module": lambda: compare.watch(model, folder, optimizer, every_module=True),
        }
        for shape in shapes:
            tokens = torch.randint(model.config.vocab_size, shape, device=device)
            rounds = [
                {name: step_times(model, optimizer, tokens, make()) for name, make in settings.items()}
                for _ in range(ROUNDS)
            ]
            means = {}
            for name in settings:
                usual = statistics.median(each[name][step] for each in rounds for step in USUAL_STEPS)
                sampled = statistics.median(each[name][step] for each in rounds for step in SAMPLED_STEPS)
                means[name] = usual + (sampled - usual) / STEPS_PER_SAMPLE
                cost = means[name] / means["plain"] - 1
                print(f"{list(shape)}, {name}: {means[name]:.1f} ms, {cost:+.1%}; a sampled step {sampled:.1f} ms")


if __name__ == "__main__":
    main()
