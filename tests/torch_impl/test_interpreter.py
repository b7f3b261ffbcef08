from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from helpers import python

import compare
from compare.errors import is_library
from torch_impl import interpreter, solve_tril


@triton.jit
def _arithmetic(x, out, steps):
    i = tl.arange(0, 64)
    a = tl.load(x + i).to(tl.bfloat16)
    total = tl.zeros([64], tl.float32)
    for _ in range(steps):
        total += a.to(tl.float32)
    tl.store(out + i, -a)
    tl.store(out + 64 + i, tl.where(a > 0.5, a, a * a - a))
    tl.store(out + 128 + i, total)


def test_bf16_arithmetic_and_run_time_loops_agree_with_torch(draw, device):
    x = draw().normal(64)
    x[:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, torch.nan])  # two ties, which round to even
    out, a = x.new_zeros(3, 64), x.bfloat16()
    if device == "cpu":
        interpreter.require(torch.bfloat16)
    _arithmetic[(1,)](x, out, 2, enable_fp_fusion=False)
    expected = torch.stack([-a, torch.where(a > 0.5, a, a * a - a), 2 * a]).float()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.interpreter
def test_the_self_test_sees_the_stock_interpreter_fail():
    script = "from torch_impl import interpreter as i; print(i.bf16_is_right(), i.install())"
    assert python("-c", script).stdout.split() == ["False", "True"]


@pytest.mark.interpreter
def test_bf16_is_refused_when_the_correction_does_not_take(monkeypatch):
    monkeypatch.setattr(interpreter, "install", lambda: False)
    with pytest.raises(RuntimeError, match="computes bf16 wrongly"):
        solve_tril(torch.zeros(1, 4, 1, 16, dtype=torch.bfloat16))
    report = compare.verify("solve_tril", pattern="T75-bf16")
    assert (report.exit_status, dict(report.counts())) == (3, {"unsupported": 1})


def test_the_shortcuts_change_no_result_and_no_error():
    quick, plain = (python("tests/interpreted.py", *flag, TRITON_INTERPRET="1") for flag in ((), ("--plain",)))
    assert (quick.returncode, plain.returncode) == (0, 0), quick.stderr + plain.stderr
    lines = plain.stdout.splitlines()
    assert quick.stdout.splitlines() == lines
    assert 0.2 < sum(line.startswith("refused") for line in lines) / len(lines) < 0.8


def test_no_patch_to_the_interpreter_is_taken_for_the_kernels_own_line():
    patches = [file.stem for file in Path(interpreter.__file__).parent.glob("interpreter*.py")]
    assert len(patches) > 1
    assert [name for name in (*patches, "plan") if not is_library(f"torch_impl.{name}")] == ["plan"]


def test_cpu_tensors_without_the_interpreter_are_told_what_to_do():
    result = python(
        "-c", "import torch, torch_impl; torch_impl.solve_tril(torch.zeros(1, 4, 1, 16))", TRITON_INTERPRET=None
    )
    assert "set TRITON_INTERPRET=1" in result.stderr
