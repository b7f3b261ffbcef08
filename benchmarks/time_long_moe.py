"""Whether `moe_lora`'s time and memory stay linear: `python -m benchmarks.time_long_moe`, on a GPU.

These are the training benchmarks at up to ten times their greatest length, where the reference is too slow to verify.
"""

import dataclasses

from compare.checks.runner import exam_for
from compare.commands.bench import clock
from compare.ops.moe_lora import MOE_LORA

if __name__ == "__main__":
    for case in (x.case for x in MOE_LORA.benchmarks if x.case.gradients and x.case.draw.T == 16384):
        for T in (16384, 40960, 163840):
            longer = dataclasses.replace(case, draw=dataclasses.replace(case.draw, T=T))
            step = exam_for(MOE_LORA, longer, "cuda", 0).passes()[-1].prepare(MOE_LORA.kernel)
            print(f"{case.name} at T={T}: {clock.device_ms(step):.2f} ms, {clock.peak_mib(step):.0f} MiB")
