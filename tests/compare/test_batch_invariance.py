"""The check that a row keeps its bits in any batch, and a sequence however it is cut."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from click.testing import CliRunner

import compare
from compare.checks.function.invariance.batches import Along
from compare.cli import main
from compare.harness.patches.even_dots import even_dots
from torch_impl import chunk_kda
from torch_impl.moe_lora.paths import forcing

pytestmark = pytest.mark.usefixtures("unexplained")
CHECK = "batch_invariance"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def rows_of(report):
    return [row for row in report.rows if row.check.endswith("_invariance")]


def judged(kernel, reference, *args, **options):
    report = compare.verify_call(kernel, reference, args, checks=CHECK, **options)
    assert {row.check for row in report.failures} <= {CHECK}
    return report, *rows_of(report)


def split_matmul(a, b, splits=1):
    """Each split is summed exactly enough to have one value, and the splits are added in fp32."""
    parts = zip(a.double().chunk(splits, -1), b.double().chunk(splits, 0), strict=True)
    return sum((x @ y).float() for x, y in parts).to(a.dtype)


def matmul(a, b):
    return a @ b


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
def test_a_matmul_whose_splits_depend_on_m_fails_with_the_smallest_pair(dtype):
    """In bf16 few results show it, and the case's own four rows would not."""
    a, b = randn(4, 512, dtype=dtype), randn(512, 64, dtype=dtype)
    report, row = judged(lambda a, b: split_matmul(a, b, 64 if len(a) <= 40 else 1), matmul, a, b)
    assert report.exit_status == 1 and "in a batch of 41 than alone" in row.reason and "axis 0 of a" in row.reason
    report, row = judged(lambda a, b: split_matmul(a, b, 64), matmul, a, b)
    assert report.ok and "batches of 1, 2, 3, 4, 5, 8, 17" in row.reason


@triton.jit
def partial_products(a, b, out, M, K: tl.constexpr, SPLITS: tl.constexpr):
    rows, columns, split = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 16), tl.program_id(1)
    total = tl.zeros([64, 16], tl.float32)
    for first in range(split * 16, K, SPLITS * 16):
        b_a = tl.load(a + rows * K + first + columns[None, :], mask=rows < M, other=0.0)
        b_b = tl.load(b + (first + columns[:, None]) * 16 + columns[None, :])
        total = tl.dot(b_a, b_b, total, input_precision="ieee")
    tl.store(out + (split * M + rows) * 16 + columns[None, :], total, mask=rows < M)


@pytest.mark.parametrize(("few", "status"), [(0, "pass"), (32, "fail")])
def test_in_triton_only_the_splits_count_and_not_the_interpreters_own_dot(device, few, status):
    def kernel(a, b):
        splits = 2 if len(a) <= few else 1
        out = a.new_empty(splits, len(a), 16)
        partial_products[triton.cdiv(len(a), 64), splits](a, b, out, len(a), 64, splits)
        return out.sum(0)

    _, row = judged(kernel, matmul, randn(20, 64).to(device), randn(64, 16).to(device))
    assert row.status == status and (status == "pass" or "in a batch of 33 than alone" in row.reason)


def by_place(a, b):
    return torch.cat([split_matmul(row[None], b, 2 if place == 5 else 1) for place, row in enumerate(a)])


def by_the_other_rows(a, b):
    peak = a.abs().max()
    return split_matmul(a / peak, b) * peak


WRONG = {
    "one row alone": (lambda a, b: split_matmul(a, b, 1 + (len(a) == 1)), "in a batch of 2 than alone"),
    "whole tiles": (lambda a, b: split_matmul(a, b, 1 + (len(a) % 64 == 0)), "in a batch of 64 than alone"),
    "the place": (by_place, "at place 5 in a batch of 6 than alone"),
    "the other rows": (by_the_other_rows, "than alone"),
    "a large batch is wrong": (lambda a, b: split_matmul(a, b) * (1 + (len(a) > 300)), "in a batch of 301 than alone"),
}


@pytest.mark.parametrize(("kernel", "said"), WRONG.values(), ids=WRONG)
def test_whatever_the_bits_depend_on_is_found_although_every_axis_has_one_length(kernel, said):
    _, row = judged(kernel, matmul, randn(12, 12), randn(12, 12).T + 1)
    assert row.status == "fail" and said in row.reason and row.reason.endswith("axis 0 of a")


def test_a_kernel_that_does_not_repeat_itself_is_told_so():
    calls = itertools.count()
    _, row = judged(lambda a, b: split_matmul(a, b, 1 + next(calls) % 2), matmul, randn(4, 32), randn(32, 8))
    assert row.kind == "not_repeatable" and "two calls on the same batch" in row.reason


def test_refused_sizes_are_listed_and_a_kernel_of_one_size_is_not_green():
    def only(sizes):
        def kernel(a, b):
            assert len(a) in sizes
            return split_matmul(a, b, 1 + (len(a) == 1024))

        return kernel

    a, b = randn(16, 32), randn(32, 8)
    report, row = judged(only(range(16, 999, 16)), matmul, a, b)
    assert report.ok and "batches of 16, 64, 256 along" in row.reason and "refuses batches of 1, 2" in row.reason
    report, row = judged(only([16]), matmul, a, b)
    assert (report.exit_status, row.status) == (3, "unsupported")


@pytest.mark.parametrize("function", [lambda x: x - x.mean(0), lambda x: x.sum(), lambda x: x / x.abs().max()])
def test_maths_that_mixes_the_rows_is_neither_a_pass_nor_a_fault_of_the_kernel(function):
    x = randn(6, 5)
    x[0, 0] = 9  # So the first trial, on rows 5 and 0, has the same largest value.
    report, row = judged(function, function, x)
    assert (report.exit_status, row.status) == (3, "unsupported")


def test_tokens_are_a_second_batch_unless_the_reference_mixes_them():
    x, w = randn(2, 9, 16), randn(16, 8)
    _, batch, tokens = judged(lambda x, w: split_matmul(x, w, 1 + (x.shape[1] == 1)), lambda x, w: x @ w, x, w)
    assert (batch.status, tokens.status) == ("pass", "fail") and "axis 1 of x" in tokens.reason
    report, row = judged(lambda x: x.double().cumsum(1).float(), lambda x: x.cumsum(1), x)
    assert report.ok and "axis 0 of x" in row.reason


def test_what_a_mask_hides_is_not_compared_and_the_rest_is():
    a, b, mask = randn(6, 32), randn(32, 8), torch.arange(6)[:, None] < 5
    assert judged(split_matmul, matmul, a, b, mask=mask)[0].ok
    assert judged(WRONG["one row alone"][0], matmul, a, b, mask=mask)[1].status == "fail"


def test_rows_that_write_to_one_cache_are_never_repeated():
    def step(x, slots, cache):
        for row, slot in zip(x, slots.tolist(), strict=True):
            cache[slot] += row
        return cache[slots]

    def reference(x, slots, cache):
        return cache.index_add_(0, slots, x)[slots]

    report, row = judged(step, reference, randn(4, 3), torch.tensor([5, 0, 2, 6]), randn(7, 3))
    assert report.ok and "batches of 1, 2, 3, 4 along axis 0 of x, slots" in row.reason


def test_packed_sequences_are_the_rows():
    def sums(x, cu_seqlens, tile=None):
        """With `tile`, it sums in tiles of the whole buffer, and not of each sequence."""
        totals = []
        for start, stop in itertools.pairwise(cu_seqlens.tolist()):
            cuts = [-start % tile] if tile else [4]
            totals.append(sum(part.double().sum(0).to(x.dtype) for part in x[start:stop].tensor_split(cuts)))
        return torch.stack(totals)

    def reference(x, cu_seqlens):
        tokens = torch.arange(len(x))
        return ((tokens >= cu_seqlens[:-1, None]) & (tokens < cu_seqlens[1:, None])).to(x.dtype) @ x

    x, bounds = randn(30, 8), torch.tensor([0, 9, 9, 23, 30])
    report, row = judged(sums, reference, x, bounds)
    assert report.ok and "the sequences of cu_seqlens" in row.reason
    assert "in a batch of 2 than alone" in judged(lambda *args: sums(*args, 4), reference, x, bounds)[1].reason


def running_sum(x, state=None, chunk=1):
    """Within a chunk, it adds the state last."""
    state, parts = torch.zeros_like(x[:, 0]) if state is None else state, []
    for part in x.split(chunk, 1):
        parts.append(state[:, None] + part.double().cumsum(1).to(x.dtype))
        state = parts[-1][:, -1]
    return torch.cat(parts, 1), state


def running_sum_op(kernel, checks=()):
    def reference(x, state=None):
        y = x.cumsum(1) + (0 if state is None else state[:, None])
        return y, y[:, -1]

    axes = {"x": ("batch", "token", "channel"), "state": ("batch", "channel")}
    case = compare.Case("case", lambda draw: {"x": draw.normal(2, 20, 8), "state": draw.normal(2, 8)}, checks=checks)
    return compare.Op(
        "sum", kernel, reference, [case], axes | {"y": axes["x"], "last": axes["state"]}, ("y", "last"),
        carry=compare.Carry("token", "state", "last"),
    )  # fmt: skip


CHUNKED = running_sum_op(lambda x, state=None: running_sum(x, state, 4))


def test_with_a_carry_a_sequence_is_cut_too():
    rows, cuts = rows_of(compare.verify(running_sum_op(running_sum, CHECK)))
    assert (rows.status, cuts.status) == ("pass", "pass") and "cut in 4 ways" in cuts.reason
    rows, cuts = rows_of(compare.verify(CHUNKED, checks=CHECK))
    assert (rows.status, cuts.status) == ("pass", "fail")
    assert cuts.reason.startswith("one call on 2 along `token` and two calls on 1 and 1 give other bits")
    report = compare.verify(CHUNKED, checks="row_invariance")
    assert report.ok and len(rows_of(report)) == 1 and not rows_of(compare.verify(CHUNKED))


def test_any_op_can_be_asked_and_so_can_a_case_that_no_suite_has():
    def kernel(a, b):
        return split_matmul(a, b, 4 if len(a) < 16 else 1)

    (row,) = compare.verify("matmul", kernel, pattern="M=3-fp32", checks=CHECK).failures
    assert row.check == CHECK and "in a batch of 16 than alone" in row.reason
    with pytest.raises(ValueError, match="--check: expected one of"):
        compare.verify("matmul", checks="invariant")
    with pytest.raises(ValueError, match="cannot apply to an optimizer"):
        compare.verify("adamw", checks=CHECK)


@pytest.mark.slow
def test_from_the_command_line():
    result = CliRunner().invoke(main, ["run", f"{__file__}:CHUNKED", "--check", CHECK, "--jobs", "1"])
    assert result.exit_code == 1 and "two calls on 1 and 1" in result.output and f"--check {CHECK}" in result.output


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("op", "case", "statuses"),
    [
        ("kda_recurrent", "usual-fp32", ["pass", "pass"]),
        ("kda_chunk", "usual-fp32", ["pass", "fail"]),
        ("kda_decode", "in-place-fp32", ["pass"]),
        ("kda_prefill", "in-place-fp32", ["pass"]),
        ("solve_tril", "cu_seqlens=true-fp32", ["pass"]),
        ("moe_lora", "H=128-fp32", ["fail"]),
    ],
)
def test_what_the_docs_say_of_our_kernels(op, case, statuses):
    assert [
        row.status for row in rows_of(compare.verify(op, pattern=case, checks=CHECK, forward_only=True))
    ] == statuses


@pytest.mark.slow
@pytest.mark.interpreter
def test_what_the_docs_say_of_a_forced_path_and_of_whole_chunks():
    with forcing("short tiles"):
        assert compare.verify("moe_lora", pattern="H=128-fp32", checks=CHECK, forward_only=True).ok
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v = F.normalize(randn(3, 1, 150, 1, 32), dim=-1).to(dtype)
        inputs = q, k, v, -0.1 * randn(1, 150, 1, 32).abs(), randn(1, 150, 1, dtype=dtype).sigmoid()
        with even_dots():
            whole = chunk_kda(*inputs, output_final_state=True)
            first, state = chunk_kda(*(x[:, :64] for x in inputs), output_final_state=True)
            second, state = chunk_kda(*(x[:, 64:] for x in inputs), initial_state=state, output_final_state=True)
        torch.testing.assert_close((torch.cat([first, second], 1), state), tuple(whole), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_rows_that_are_taken_twice_are_those_taken_once(seed):
    generator = torch.Generator().manual_seed(seed)
    along = Along(seed % 3, (0, *torch.randint(4, (5,), generator=generator).cumsum(0).tolist()))
    shape = [along.bounds[-1] + 1 if axis == along.axis else 3 for axis in range(3)]
    x = F.pad(torch.randn(shape[::-1], generator=generator), (0, 1))[..., :-1].permute(2, 1, 0)
    rows, places = torch.randint(12, (6,), generator=generator).tolist(), [4, 0, 2]
    once = along.take(x, [rows[place] for place in places])
    assert torch.equal(along.of_batch(rows).take(along.take(x, rows), places), once)
    assert once.permute(2, 1, 0).is_contiguous()
