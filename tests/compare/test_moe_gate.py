"""What the gate says of other people's MoE-LoRA kernels, forward and backward."""

import dataclasses

import pytest
import torch
from helpers import failed, one_case

import compare
import torch_impl
from compare.commands.replay.session import replay_dump
from compare.ops import OPS
from compare.ops.moe_lora import WEIGHTS, MoeInputs, plain
from compare.report.text import headline
from torch_impl.moe_lora import activation, backward

pytestmark = pytest.mark.usefixtures("unexplained")
SIZES = MoeInputs(T=40, E=6, H=32, I=32, k=2, r=4)
NAMES = ["input_data", "expert_ids", "weights", *WEIGHTS]


def with_gradient(name, change):
    """The plain kernel, with one gradient changed on its way back."""

    def kernel(*tensors, lora_alpha):
        named = dict(zip(NAMES, tensors, strict=True))
        if named[name].requires_grad:
            named[name] = named[name].view_as(named[name])
            named[name].register_hook(change)
        return plain.moe_lora(*named.values(), lora_alpha=lora_alpha)

    return kernel


def times(factor, part):
    return lambda gradient: gradient.index_copy(0, part.to(gradient.device), factor * gradient[part])


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_weights_gradient_is_judged_and_told_by_expert(name):
    report = compare.verify(one_case("moe_lora", SIZES), with_gradient(name, times(1.001, torch.tensor([2, 3, 5]))))
    assert (failed(report), headline(report.failures)) == ({f"d{name}"}, "experts 2-3, 5")


@pytest.mark.parametrize("name", ["input_data", "weights"])
def test_the_tokens_gradients_are_judged(name):
    report = compare.verify(one_case("moe_lora", SIZES), with_gradient(name, times(1.001, torch.tensor([7]))))
    assert failed(report) == {f"d{name}"}


def _combine_twice(*args, combine=backward.combine):
    combine(*args)
    args[-1].plan.call(torch.Tensor.mul_, args[-1], 2)


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("module", "name", "wrong", "stage"),
    [
        (activation, "sigmoid", torch_impl.tile_math.exp, "activation backward"),
        (backward, "combine", _combine_twice, "sum over slots"),
    ],
)
def test_a_fault_in_the_backward_is_laid_to_its_stage(monkeypatch, module, name, wrong, stage):
    monkeypatch.setattr(module, name, wrong)
    report = compare.verify(one_case("moe_lora", SIZES))
    assert "y" not in failed(report) and headline(report.failures).endswith(f"first at {stage}")


def test_a_forward_only_kernel_with_the_first_releases_arguments_still_passes_in_part():
    @torch.no_grad()
    def kernel(*tensors, lora_alpha):
        return plain.moe_lora(*(x.contiguous() for x in tensors), lora_alpha=float(lora_alpha))

    cases = [
        case for case in OPS["moe_lora"].cases if (case.optional and not case.choice) or case.name == "zero-b-bf16"
    ]
    report = compare.verify(dataclasses.replace(OPS["moe_lora"], cases=cases), kernel, suite="full")
    assert report.exit_status == 0
    assert {row.kind for row in report.rows if row.status == "unsupported"} == {"no_backward", "refused"}
    assert {row.case for row in report.rows if row.kind == "refused"} == {case.name for case in cases if case.optional}


@pytest.mark.parametrize(
    ("case", "narrow"), [("down-overflows", "down"), ("hidden-overflows", "hidden"), ("slots-cancel", "term")]
)
def test_an_intermediate_in_fp16_is_caught_and_ours_is_not_one(case, narrow):
    def kernel(*tensors, lora_alpha):
        stages, weights = torch_impl.moe_lora_stages(*tensors, lora_alpha=lora_alpha), tensors[2][..., None]
        stages["term"] = stages["down"] * weights
        return stages["y"] + 0 * stages[narrow].half().amax((1, 2))[:, None]

    assert {row.kind for row in compare.verify("moe_lora", kernel, suite="full", pattern=case).failures} == {
        "not_finite"
    }
    assert compare.verify("moe_lora", suite="full", pattern=case).ok


def test_the_expert_whose_output_overflows_fp16_until_it_is_weighted(device):
    def full(value, *shape):
        return torch.full(shape, value, dtype=torch.float16, device=device)

    weights = [full(value, 1, 16, 16) for value in (2, 2, 5)] + [None] * 6
    y = torch_impl.moe_lora(full(1, 1, 16), full(0, 1, 1).long(), full(0.125, 1, 1), *weights, lora_alpha=1)
    assert y.unique().tolist() == [0.125 * 16 * 5 * 32 * 32]


def test_a_nan_gradient_is_captured_with_its_cotangent_and_replayed(draw, tmp_path):
    x = dataclasses.replace(SIZES, r=(4, 0, 2), lora_alpha=(8.0, 1.0, 3.0), fp32_adapters=True)(draw(torch.bfloat16))
    wrong = with_gradient("down_lora_a", times(torch.nan, torch.tensor([4])))

    def layer(input_data, expert_ids, weights, *, lora_alpha, **named):
        return wrong(input_data, expert_ids, weights, *named.values(), lora_alpha=lora_alpha)

    x["down_lora_a"].requires_grad_()
    with pytest.warns(UserWarning, match="A gradient is not finite"):
        compare.capture(layer, path := tmp_path / "dump.pt")(**x).backward(x["input_data"])
    ours, theirs = replay_dump(path), replay_dump(path, kernel=wrong)
    assert ours.run["diagnosis"] == "recorded_output_wrong"
    assert [row.status for row in ours.rows if row.check == "gradients"] == ["pass"] * 9
    assert theirs.run["diagnosis"] == "kernel_fault"
    assert "expert 4; ddown_lora_a is worst" in theirs.run["sentence"]
