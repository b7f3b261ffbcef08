"""`verify_model` at real sizes: it holds little at once, and its quick pass lets no fault through."""

import gc
from unittest import mock

import pytest
import torch
from tiny_models import pair

import compare
from compare.models import judging, rounded_once
from compare.models.in_torch.recording import PartMemory
from compare.models.rounded_once import pass_if_rounded_once
from compare.row import Kind


@pytest.fixture
def truth(draw, monkeypatch):
    """Two rows are far larger than the rest, as in the gradient of a vocabulary's weights."""
    monkeypatch.setattr(rounded_once, "_AT_ONCE", 2**14)
    values = draw().normal(2000, 128).double()
    values[[3, 1500]] *= 2**12
    return values


def test_large_rows_may_have_the_error_of_their_own_sums(truth, draw):
    summed = truth + 2.0**-17 * truth.std(1, keepdim=True) * draw(seed=1).normal(2000, 128).sign()
    verdict = pass_if_rounded_once(summed.bfloat16(), truth)
    assert verdict.status == "pass" and 0.4 < verdict.figures["budget_used"] < 0.6


@pytest.mark.parametrize(("row", "error"), [(3, 40), (4, 0.02), (1999, 0.02), (1999, torch.nan)])
def test_one_element_that_errs_by_more_gets_no_quick_pass(truth, row, error):
    wrong = truth.clone()
    wrong[row, truth[row].abs().argmin()] += error
    assert pass_if_rounded_once(wrong.bfloat16(), truth) is None


def test_no_copy_in_fp64_waits_for_the_garbage_collector(device):
    model, reference, args = pair(device, torch.bfloat16)
    held, judge = [], judging._judged

    def counting(*args):
        if not held:
            held.append(sum(len(x._contents) for x in gc.get_objects() if type(x) is PartMemory))
        return judge(*args)

    gc.collect()
    gc.disable()
    try:
        with mock.patch.object(judging, "_judged", counting):
            assert compare.verify_model(model, reference, args).ok
    finally:
        gc.enable()
    assert held == [0]


@pytest.mark.gpu
def test_a_part_that_the_gpu_has_no_room_for_is_judged_on_the_host(monkeypatch):
    def without_room(part, setting, in_fp32=False):
        if not setting.on_the_host:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return with_room(part, setting, in_fp32)

    with_room, (model, reference, args) = judging.PartAsOp, pair("cuda")
    monkeypatch.setattr(judging, "PartAsOp", without_room)
    monkeypatch.setattr("compare.declare.drawn._FEW_ELEMENTS", 0)
    model.blocks[1].norm.eps = 1e-3
    report = compare.verify_model(model, reference, args, backward=True)
    assert report.first_bad == "blocks.1.norm" and not any(row.kind is Kind.OUT_OF_ROOM for row in report.rows)
