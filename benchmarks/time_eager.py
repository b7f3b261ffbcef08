"""What Python adds to a small eager call: `python -m benchmarks.time_eager`, on a GPU. These times are not verified."""

import contextlib

from compare.checks.runner import exam_for
from compare.commands.bench import clock
from compare.ops.kda import KDA_CHUNK, KDA_RECURRENT
from compare.ops.moe_lora import MOE_LORA

CALLS = [
    (KDA_CHUNK, "softplus-B1-T1024-H32-bf16", False),
    (KDA_RECURRENT, "step-H32-bf16", True),
    (MOE_LORA, "train-qwen3-30b-a3b-T512-bf16", False),
    (MOE_LORA, "train-qwen3-30b-a3b-T4096-bf16", False),
]

if __name__ == "__main__":
    for op, name, with_peers in CALLS:
        benchmark = next(x for x in op.benchmarks if x.case.name == name)
        exam, kernels = exam_for(op, benchmark.case, "cuda", 0), {"ours": op.kernel}
        for peer in benchmark.peers if with_peers else ():
            with contextlib.suppress(ImportError):
                kernels[peer.name] = peer.settings(exam.trial.inputs)[""]
        for who, kernel in kernels.items():
            call = exam.passes()[-1].prepare(kernel)
            print(f"{name}, {who}: {clock.device_ms(call):.4f} ms on the GPU, {clock.wall_ms(call):.3f} by wall clock")
