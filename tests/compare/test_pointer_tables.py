"""The interpreter's bounds checks follow pointers that a kernel reads from a table."""

import pytest
import torch
import triton
import triton.language as tl

import compare
from compare.row import Kind

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter checks each access")


@triton.jit
def double_kernel(table, size, READ_PAST: tl.constexpr, WRITE_PAST: tl.constexpr):
    x, y = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    i = tl.arange(0, 16)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < size + READ_PAST), mask=i < size + WRITE_PAST)


def table_of(*tensors):
    return torch.tensor([x.data_ptr() for x in tensors])


def failures(kernel):
    case = compare.Case("case", lambda draw: {"x": draw.normal(5)}, torch.float32, gradients=False, checks=())
    report = compare.verify(compare.Op("double", kernel, lambda x: 2 * x, [case]))
    assert report.ok or report.failures
    return report.failures


@pytest.mark.parametrize(("read_past", "write_past", "verb"), [(0, 0, None), (1, 0, "loads"), (0, 1, "stores")])
def test_an_access_past_the_end_fails_though_the_result_is_right(read_past, write_past, verb):
    def double(x):
        y = torch.empty_like(x)
        double_kernel[(1,)](table_of(x, y), len(x), read_past, write_past)
        return y

    found = failures(double)
    assert bool(found) == bool(verb)
    assert all(row.kind == Kind.BAD_MEMORY and f"{verb} 1 element(s) outside" in row.reason for row in found)


def test_a_table_that_was_made_before_the_call_is_trusted():
    source, target = torch.zeros(5), torch.zeros(5)
    table = table_of(source, target)

    def double(x):
        source.copy_(x)
        double_kernel[(1,)](table, len(x), 0, 0)
        return target.clone()

    assert not failures(double)


def test_a_table_may_mix_a_new_address_with_an_old_one():
    target = torch.zeros(5)
    table = table_of(target, target)

    def double(x):
        table[0] = x.data_ptr()
        double_kernel[(1,)](table, len(x), 0, 0)
        return target.clone()

    assert not failures(double)
