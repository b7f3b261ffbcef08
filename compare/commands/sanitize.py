"""Running a case's kernel once more, under NVIDIA's compute-sanitizer. As a module, this is the program it watches."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

from ..checks.runner import exam_for
from ..harness.device import require_backends
from ..harness.failure import KernelFailure
from ..harness.processes import path_to_this_package
from ..row import Kind, Row, Status
from .request import RunRequest
from .tasks import CaseTask


def sanitize(task: CaseTask) -> Row:
    def row(status: Status, kind: Kind | None, reason: str) -> Row:
        return Row(task.op, task.case, "sanitizer", "", status, reason, kind=kind)

    tool = shutil.which("compute-sanitizer")
    if tool is None or task.request.device != "cuda":
        why = "it needs a GPU" if task.request.device != "cuda" else "compute-sanitizer is not on PATH"
        return row("unsupported", Kind.UNAVAILABLE, f"--sanitize did nothing: {why}")
    program = [sys.executable, "-P", "-m", __name__, json.dumps(vars(task.request)), task.case]
    # With torch's cache, a stray access would land in the same large block and look legal.
    environment = os.environ | {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTHONPATH": os.pathsep.join(path_to_this_package()),
    }
    command = [tool, "--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "1", *program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    said = [line.removeprefix("=========").strip() for line in done.stdout.splitlines() if line.startswith("=========")]
    if "Device not supported" in done.stdout:
        return row("unsupported", Kind.UNAVAILABLE, "compute-sanitizer does not support this device")
    if done.returncode == 0 and "ERROR SUMMARY: 0 errors" in said:
        return row("pass", None, "memcheck found nothing")
    found = [line for line in said[1:] if line and not re.match("ERROR SUMMARY", line)][:4]
    if "ERROR SUMMARY: 0 errors" in said or not found:
        return row("inconclusive", Kind.JUDGE_BROKE, f"the run under memcheck failed: {done.stderr.strip()[-300:]}")
    return row("fail", Kind.BAD_MEMORY, "; ".join(found))


def _run_kernel(request: RunRequest, name: str) -> None:
    op = request.prepare()
    case = op.case(name)
    assert case is not None
    require_backends("cuda")
    with contextlib.suppress(KernelFailure):  # The case's own rows tell of that.
        exam_for(op, case, "cuda", request.seed).exercise()


if __name__ == "__main__":
    _run_kernel(RunRequest(**json.loads(sys.argv[1])), sys.argv[2])
