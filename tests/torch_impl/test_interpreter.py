import pytest
import torch
import triton
import triton.language as tl
from helpers import python

import compare
from compare.errors import is_library
from compare.harness.device import require_dtype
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


@triton.jit
def _add_to_two(total, terms):
    i = tl.arange(0, 8)
    tl.atomic_add(total + i % 2, tl.load(terms + i), mask=i < 7)


def test_an_atomic_add_in_bf16_rounds_each_sum(device):
    if device == "cpu":
        interpreter.require(torch.bfloat16)
    total = torch.tensor([256, 1], dtype=torch.bfloat16, device=device)
    _add_to_two[(1,)](total, total.new_full([8], 0.5))
    assert total.tolist() == [256, 2.5]


@triton.jit
def _stored_as(x, out):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("integers", "expected"),
    [
        (torch.uint8, [0, 2, 255, 0]),
        (torch.int16, [-3, 258, 2**15 - 1, -(2**15)]),
        (torch.int64, [-3, 258, 2**63 - 1, -(2**63)]),
    ],
)
def test_a_cast_to_integers_saturates_as_on_a_gpu(dtype, integers, expected, device):
    if device == "cpu":
        interpreter.require(dtype)
    x = torch.tensor([-3.5, 258, 1e30, -torch.inf], dtype=dtype, device=device)
    _stored_as[(1,)](x, out := x.new_ones(4, dtype=integers))
    assert out.tolist() == expected


@triton.jit
def _tile_and_scalar(x, out, count):
    i, first = tl.arange(0, 8), tl.load(x)
    tile = i[:, None] * 8 + i[None, :]
    tl.store(out + i, tl.load(x + i, mask=(i < 5) & (count > 0), other=-1))
    tl.store(out + 8 + i, tl.load(x + i, mask=(count.to(tl.int64) < 0) | (i >= 5), other=-1))
    tl.store(out + 16 + i, 7, mask=~(first > 100) & (i % 2 == 0))
    tl.store(out + 24 + i, tl.sum(tl.load(x + tile, mask=(first < 100) ^ (tile >= 8), other=0), 0))
    tl.store(out + 32 + i, tl.where((first == first) & (i < 1), 1, 0) + (count > 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_mask_may_join_a_tile_with_a_scalar(dtype, device):
    x, out = torch.arange(64, device=device).to(dtype), torch.zeros(5, 8, dtype=dtype, device=device)
    if device == "cpu":
        interpreter.require(dtype)
    _tile_and_scalar[(1,)](x, out, 2)
    assert out.tolist() == [
        [0, 1, 2, 3, 4, -1, -1, -1],
        [-1, -1, -1, -1, -1, 5, 6, 7],
        [7, 0, 7, 0, 7, 0, 7, 0],
        [0, 1, 2, 3, 4, 5, 6, 7],
        [2, 1, 1, 1, 1, 1, 1, 1],
    ]


PATCHING = """
from triton.runtime import interpreter as stock
from torch_impl.interpreter import corrections, shortcuts

names, all_shortcuts = list(corrections.CORRECTIONS), shortcuts.SHORTCUTS
def fails(name):
    return not corrections.keep_if_it_holds(lambda patches: None, corrections.CORRECTIONS[name][1])
print("stock:", [name for name in ("masks", "bf16", "tf32") if fails(name)])

def renamed(patches):
    patches.replace(stock, "_a_name_of_the_past", None)
def wrong(patches):
    patches.wrap(stock.InterpreterBuilder, "create_fmul", lambda original, self, a, b: self.create_fadd(a, b))
def raising(patches):
    patches.replace(stock, "_patch_lang", None)

tf32 = corrections.CORRECTIONS["tf32"]
corrections.CORRECTIONS["tf32"] = renamed, tf32[1]
corrections.CORRECTIONS["mended by Triton"] = renamed, lambda: True
print("refused:", corrections.install())

before = shortcuts._probe_result()
shortcuts.SHORTCUTS = (renamed, wrong, raising, *all_shortcuts)
print("all ours and no other:", shortcuts.install() == [x.__name__ for x in all_shortcuts])
print("unchanged:", shortcuts._probe_result() == before)
"""


def test_a_correction_that_does_not_fit_is_refused_and_such_a_shortcut_is_skipped():
    result = python("-c", PATCHING, TRITON_INTERPRET="1")
    assert result.stdout.splitlines() == [
        "stock: ['masks', 'bf16', 'tf32']",
        "refused: {'tf32'}",
        "all ours and no other: True",
        "unchanged: True",
    ], result.stderr


@pytest.mark.interpreter
@pytest.mark.parametrize(("wrong", "fp16_runs"), [("bf16", True), ("masks", False), ("loops", False)])
def test_what_needs_a_correction_that_does_not_hold_is_refused(wrong, fp16_runs, monkeypatch):
    assert not interpreter.install()
    monkeypatch.setattr(interpreter, "install", lambda: {wrong})
    with pytest.raises(RuntimeError, match=f"computes {wrong} wrongly"):
        solve_tril(torch.zeros(1, 4, 1, 16, dtype=torch.bfloat16))
    report = compare.verify("solve_tril", pattern="T75-bf16")
    assert (report.exit_status, dict(report.counts())) == (3, {"unsupported": 1})
    assert (require_dtype("cpu", torch.float16) is None) == fp16_runs


def test_the_shortcuts_change_no_result_and_no_error():
    quick, plain = (python("tests/interpreted.py", *flag, TRITON_INTERPRET="1") for flag in ((), ("--plain",)))
    assert (quick.returncode, plain.returncode) == (0, 0), quick.stderr + plain.stderr
    lines = plain.stdout.splitlines()
    assert quick.stdout.splitlines() == lines
    assert 0.2 < sum(line.startswith("refused") for line in lines) / len(lines) < 0.8


def test_no_patch_to_the_interpreter_is_taken_for_the_kernels_own_line():
    modules = ("interpreter", "interpreter.corrections", "interpreter.patches", "interpreters", "plan")
    assert [name for name in modules if not is_library(f"torch_impl.{name}")] == ["interpreters", "plan"]


def test_cpu_tensors_without_the_interpreter_are_told_what_to_do():
    result = python(
        "-c", "import torch, torch_impl; torch_impl.solve_tril(torch.zeros(1, 4, 1, 16))", TRITON_INTERPRET=None
    )
    assert "set TRITON_INTERPRET=1" in result.stderr
