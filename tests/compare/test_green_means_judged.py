"""A run is green only if every result and gradient was judged, by a budget that means something."""

import jax.numpy as jnp
import pytest
import torch
from helpers import failed, fused, judged

import compare
from compare import Case, Op, Report, Row
from compare.report.terminal import as_text
from compare.row import Kind

pytestmark = pytest.mark.usefixtures("unexplained")


@pytest.mark.parametrize("power", [lambda x: x**2.0, lambda x: x ** jnp.float64(3 - 1), lambda x: x**3.0 / x])
def test_no_noise_lands_on_a_whole_exponent(power):
    def backwards(x):
        return (x.detach() - 5 * (x - x.detach())) ** 2

    def draw(draw):
        return {"x": draw.normal(32, 64)}

    assert judged(fused(torch.square), power, draw, differentiable="x").counts().keys() == {"pass"}
    assert failed(judged(backwards, power, draw, differentiable="x")) == {"dx"}


def cancelling(offset):
    """In fp32, the offset costs y about that many half-ulps of itself."""
    return Case(f"{offset:g}", lambda draw: {"x": draw.normal(32, 64), "offset": offset}, checks=())


def both(x, offset):
    return 2 * x, (x + offset) - offset


def test_a_result_that_is_inconclusive_in_every_case_leaves_no_verdict():
    def verify(*offsets):
        return compare.verify(Op("op", both, both, [cancelling(x) for x in offsets], outputs=("easy", "y")))

    report = verify(3e6)
    (row,) = (row for row in report.rows if row.unjudged)
    assert row.relative_spread < 0.45  # All zeros would have failed.
    assert (report.exit_status, report.never_judged) == (3, {"op": ["y"]})
    assert "no case could judge y" in as_text(report) and "NOT JUDGED" in as_text(report)
    assert (verify(3e6, 1.0).exit_status, verify(3e6, 1.0).partial) == (0, True)


def test_one_part_of_a_split_run_leaves_that_to_the_merge():
    rows = [
        Row("op", "a", "accuracy", "y", "pass"),
        Row("op", "a", "gradients", "dx", "inconclusive", kind=Kind.TOO_NOISY),
    ]
    assert [Report(["op"], rows, {"shard": shard}).exit_status for shard in ([1, 2], None)] == [0, 3]
