"""The ready ops that are paged, packed or fused: honest kernels pass, and a quick case catches each known fault."""

import dataclasses

import fused_kernels
import pytest

import compare
from compare.ops.ready import READY

pytestmark = pytest.mark.usefixtures("unexplained")

KERNELS = {
    "linear_cross_entropy": (fused_kernels.HONEST_LOSSES, fused_kernels.WRONG_LOSSES),
    "causal_conv1d": (fused_kernels.HONEST_CONVS, fused_kernels.WRONG_CONVS),
}
OF_THE_MATHS = {"over_budget", "not_finite", "not_equal"}


def with_quick_case(name, case):
    (found,) = (x for x in READY[name].cases if x.name == case and x.quick)
    return dataclasses.replace(READY[name], cases=[found])


def faults():
    """CI has time for the faults that share the first two cases of each op."""
    for name, (_, wrong) in KERNELS.items():
        cheap = [case for case in dict.fromkeys(case for case, _ in wrong.values()) if "many" not in case][:2]
        for fault, (case, kernel) in wrong.items():
            marks = () if case in cheap else pytest.mark.slow
            yield pytest.param(name, case, kernel, id=f"{name}-{fault}", marks=marks)


@pytest.mark.parametrize(("name", "case", "kernel"), faults())
def test_a_quick_case_catches_the_fault_and_passes_the_same_code_without_it(name, case, kernel):
    op = with_quick_case(name, case)
    assert {row.kind for row in compare.verify(op, kernel).failures} & OF_THE_MATHS
    without_further_checks = dataclasses.replace(op, cases=[dataclasses.replace(op.cases[0], checks=())])
    compare.assert_matches(without_further_checks, next(iter(KERNELS[name][0].values())))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_honest_kernels_in_each_style_pass_the_quick_suite(name):
    for kernel in (None, READY[name].plain, *KERNELS[name][0].values()):
        report = compare.assert_matches(name, kernel)
        assert not [row for row in report.rows if row.status == "inconclusive"]
