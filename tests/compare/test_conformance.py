"""What every op must offer. A new op gets these tests by being in the registry."""

import dataclasses

import pytest
import torch

import compare
from compare.checks.runner import exam_for
from compare.ops.registry import NAMED


def tensors(tree):
    if isinstance(tree, dict | list | tuple):
        return [x for each in (tree.values() if isinstance(tree, dict) else tree) for x in tensors(each)]
    return [tree] if isinstance(tree, torch.Tensor) else []


@pytest.fixture(params=NAMED)
def op(request):
    return NAMED[request.param]


def test_it_is_described_and_has_both_suites_and_a_second_opinion(op):
    assert op.summary and op.plain not in (None, op.kernel)
    assert 0 < sum(case.quick for case in op.cases) < len(op.cases)
    assert not [case.name for case in op.cases if case.quick and case.gpu_gib]
    assert {torch.bfloat16, torch.float32} <= {case.dtype for case in op.cases if case.quick}


def test_every_small_case_is_declared_rightly_and_depends_on_the_seed_alone(op, device):
    for case in (case for case in op.cases if not case.gpu_gib and (case.quick or not case.choice)):
        first, again, other = (exam_for(op, case, device, seed) for seed in (0, 0, 1))
        assert next(first.checks())  # The names are checked before the first check is offered.
        drawn = [tensors(exam.trial.inputs) for exam in (first, again, other)]
        torch.testing.assert_close(drawn[0], drawn[1], rtol=0, atol=0, equal_nan=True)
        same = all(a.shape == b.shape and torch.equal(a, b) for a, b in zip(drawn[0], drawn[2], strict=True))
        assert not same or not any(x.any() for x in drawn[0] if x.is_floating_point()), case.name


def test_a_kernel_that_does_nothing_fails_and_every_bad_row_has_a_kind(op, unexplained):
    def zeros(*args, **options):
        result = op.plain(*args, **options)
        if isinstance(result, torch.optim.Optimizer):
            return torch.optim.SGD([torch.zeros(1)], lr=0)
        for x in tensors(result):  # A result may be an input that the kernel writes.
            x.zero_()
        return result

    case = next(case for case in op.cases if case.quick)
    report = compare.verify(dataclasses.replace(op, cases=[case]), zeros, forward_only=True)
    assert report.exit_status == 1
    assert {row.kind for row in report.rows if row.status not in ("pass", "info")} <= {"over_budget", "not_equal"}


def test_a_refusal_is_never_a_pass(op):
    def refusing(*args, **options):
        raise NotImplementedError("not today")

    report = compare.verify(op, refusing, pattern=next(case.name for case in op.cases if case.quick))
    assert (report.exit_status, [row.kind for row in report.rows]) == (3, ["refused"])
