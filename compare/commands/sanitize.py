"""Running a case's kernel once more, under NVIDIA's compute-sanitizer. As a module, this is the program it watches."""

import json
import os
import re
import shutil
import subprocess
import sys

from ..checks.optimizer.training import Training
from ..checks.trial import Trial
from ..ops.selection import find_op
from ..result import Row


def sanitize(spec: str, kernel: str | None, op: str, case: str, seed: int, device: str) -> Row:
    tool = shutil.which("compute-sanitizer")
    if tool is None or device != "cuda":
        why = "it needs a GPU" if device != "cuda" else "compute-sanitizer is not on PATH"
        return Row(op, case, "sanitizer", "", "unsupported", f"--sanitize did nothing: {why}")
    program = [sys.executable, "-m", __name__, json.dumps([spec, kernel, case, seed])]
    # With torch's cache, a stray access would land in the same large block and look legal.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [tool, "--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "1", *program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    said = [line.removeprefix("=========").strip() for line in done.stdout.splitlines() if line.startswith("=========")]
    if "Device not supported" in done.stdout:
        return Row(op, case, "sanitizer", "", "unsupported", "compute-sanitizer does not support this device")
    if done.returncode == 0 and "ERROR SUMMARY: 0 errors" in said:
        return Row(op, case, "sanitizer", "", "pass", "memcheck found nothing")
    found = [line for line in said[1:] if line and not re.match("ERROR SUMMARY", line)][:4]
    return Row(op, case, "sanitizer", "", "fail", "; ".join(found) or f"the run failed: {done.stderr.strip()[-300:]}")


def _run_kernel(spec: str, kernel: str | None, name: str, seed: int) -> None:
    op = find_op(spec, kernel)
    trial = Trial(op, next(case for case in op.cases if case.name == name), "cuda", seed)
    if op.stepper is None:
        trial.run(trial.inputs)
        return
    training = Training(trial)
    for t in range(min(trial.inputs["steps"], 6)):
        training.step(t)


if __name__ == "__main__":
    _run_kernel(*json.loads(sys.argv[1]))
