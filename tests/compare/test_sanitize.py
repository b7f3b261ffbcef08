import shutil

import pytest
from helpers import python

from compare import Report

KERNELS = """
import triton, triton.language as tl
from compare import Case, Op

@triton.jit
def double(x, y, STRAY: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(y + i, 2 * tl.load(x + i))
    if STRAY:
        tl.store(y + 256, 0.0)  # It lands in the allocator's padding, where no number shows it.

def kernel(x, stray):
    y = x.new_empty(256)
    double[(1,)](x, y, stray)
    return y

cases = [Case(str(s), lambda d, s=s: {"x": d.normal(256), "stray": s}, checks=()) for s in (False, True)]
OP = Op("double", kernel, lambda x, stray: 2 * x, cases)
"""


@pytest.mark.slow
def test_the_sanitizer_finds_a_stray_store_or_says_that_it_did_not_run(tmp_path, device):
    (tmp_path / "kernels.py").write_text(KERNELS)
    python("-m", "compare", "run", "kernels:OP", "--sanitize", "--jobs", 1, "--json", "out.json", cwd=tmp_path)
    right, stray = [row for row in Report.load(tmp_path / "out.json").rows if row.check == "sanitizer"]
    if device == "cpu" or not shutil.which("compute-sanitizer"):
        assert (right.status, stray.status) == ("unsupported", "unsupported")
    elif "does not support" in right.reason:
        pytest.skip(right.reason)
    else:
        assert (right.status, stray.status) == ("pass", "fail"), (right.reason, stray.reason)
        assert "Invalid __global__ write" in stray.reason
