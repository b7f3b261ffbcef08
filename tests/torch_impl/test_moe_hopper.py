"""MoE-LoRA's CUDA kernels, on a Hopper GPU or else in the emulator."""

import dataclasses
from unittest import mock

import pytest
import torch
from helpers import names, one_case, relative_error
from moe_gradients import LORA, TRAINED, assert_equal, gradients

import compare
from compare.ops.moe_lora import WEIGHTS, MoeInputs, plain
from torch_impl import moe_lora, nvrtc
from torch_impl.launch import Card
from torch_impl.moe_lora.hopper import launch
from torch_impl.moe_lora.paths import forcing
from torch_impl.moe_lora.twofold import twofold_kernel

BF16 = torch.bfloat16
SMALL = MoeInputs(T=21, E=3, H=72, I=40, k=2, r=(8, 3, 20), routing="hostile")


@pytest.fixture
def launched(launched):
    with forcing("cuda"):
        yield launched


def assert_close_to_plain_torch(x, names=TRAINED):
    found = gradients(x, names=names)
    for name, truth in gradients(x, plain.moe_lora, names).items():
        assert relative_error(found[name], truth) < 2 * torch.finfo(BF16).eps, name


def test_they_pass_the_gate_stage_by_stage(launched):
    compare.assert_matches(one_case("moe_lora", SMALL, BF16, checks=("stages",)))
    assert set(names(launched)) == {"project", "outer"}


@pytest.mark.parametrize(
    "sizes",
    [
        MoeInputs(T=170, E=2, H=264, I=272, k=1, r=0, routing="last"),
        MoeInputs(T=110, E=3, H=136, I=136, k=2, r=(0, 72, 1), fp32_adapters=True, peft=True, shard=True),
        pytest.param(MoeInputs(T=1400, E=1, H=8, I=136, k=1, r=0), marks=pytest.mark.slow),
    ],
    ids=["several-tiles-and-an-idle-expert", "as-in-peft", "several-bands"],
)
def test_they_have_the_gradients_of_plain_torch(launched, draw, sizes):
    assert_close_to_plain_torch(sizes(draw(BF16)))
    assert names(launched).count("outer") == 3 and names(launched).count("project") >= 4


def test_the_fused_backward_of_the_activation_takes_the_adapter_of_down(launched, draw):
    assert_close_to_plain_torch(SMALL(draw(BF16)), ("input_data", "weights", "down_proj", "gate_lora_a"))
    assert 2 in [dict(call.args[0].kernel.defines).get("EPILOGUE") for call in launched]


@pytest.mark.parametrize(
    ("H", "ranks", "of_up", "launches"),
    [
        (512, (20, 20, 0), torch.clone, 1),
        (504, (20, 20, 0), torch.clone, 2),
        (512, (20, 20, 0), torch.Tensor.float, 2),
        (512, (20, 20, 0), lambda B: B.mT.contiguous().mT, 2),
        (512, (20, 3, 0), torch.clone, 2),
        (16, (0, 3, 0), torch.clone, 1),
    ],
    ids=["alike", "no-room", "other-dtype", "other-strides", "other-rank", "up-alone"],
)
def test_one_pass_gives_both_products_of_an_adapter_with_its_gradient(launched, draw, H, ranks, of_up, launches):
    """An expert has several tiles of rows, and each row has two shares."""
    x = MoeInputs(T=90, E=3, H=H, I=272, k=2, r=ranks, routing="hostile", unread_nan=True)(draw(BF16))
    x |= {"lora_alpha": (8.0, 32.0, 16.0), "up_lora_b": of_up(x["up_lora_b"])}
    with mock.patch.object(twofold_kernel, "run", wraps=twofold_kernel.run) as spy:
        found = gradients(x, names=LORA)
    assert spy.call_count == launches
    with forcing("tall tiles"):
        for name, expected in gradients(x, names=LORA).items():
            assert relative_error(found[name], expected) < torch.finfo(BF16).eps, name


def test_they_read_weights_that_are_stored_transposed(launched, draw):
    x = SMALL(draw(BF16))
    assert_close_to_plain_torch(x | {name: x[name].mT.contiguous().mT for name in WEIGHTS}, LORA)
    assert names(launched) == ["project"] * 4


def test_triton_takes_each_product_that_they_cannot(launched, draw):
    assert_close_to_plain_torch(dataclasses.replace(SMALL, up_transposed=True)(draw(BF16)), LORA)
    assert names(launched) == ["project"] * 2


@pytest.mark.parametrize(("dtype", "H", "reason"), [(torch.float16, 72, "needs bf16"), (BF16, 36, "multiples of 8")])
def test_the_path_says_why_it_refuses_a_call(launched, draw, dtype, H, reason):
    with pytest.raises(NotImplementedError, match=reason):
        moe_lora(**dataclasses.replace(SMALL, H=H)(draw(dtype)))


@pytest.mark.parametrize("ranks", [0, SMALL.r])
def test_nan_in_one_expert_reaches_no_other(launched, draw, ranks):
    x = dataclasses.replace(SMALL, r=ranks, routing="top-k", k=1)(draw(BF16))
    clean, spoiled = gradients(x), x["expert_ids"][:, 0] == 1
    x["input_data"][spoiled] = torch.nan
    assert spoiled.any()
    for name, found in gradients(x).items():
        others = [0, 2] if name in WEIGHTS else ~spoiled
        assert torch.equal(found[others], clean[name][others]), name


def test_what_is_not_routed_is_not_read_and_inference_has_the_bits_of_training(launched, draw):
    x = SMALL(draw(BF16))
    found = gradients(x)
    assert_equal(gradients(dataclasses.replace(SMALL, unread_nan=True)(draw(BF16))), found)
    assert torch.equal(moe_lora(**x), found["y"])
    x["expert_ids"].fill_(-1)
    assert not any(each.any() for each in gradients(x).values())


@pytest.mark.parametrize("multiprocessors", [2, 6])
def test_the_bits_do_not_depend_on_which_cluster_takes_a_tile(launched, draw, multiprocessors):
    """Some pairs of tiles share their weights and some do not."""
    x = MoeInputs(T=400, E=3, H=16, I=136, k=1, r=(4, 0, 4), routing="zipf")(draw(BF16))
    expected = gradients(x, names=LORA)
    with (
        mock.patch.object(launch, "card", return_value=Card(multiprocessors, 232_448, True)),
        mock.patch.dict("torch_impl.plan._kept", clear=True),
    ):
        assert_equal(gradients(x, names=LORA), expected)
    assert launched[-1].args[1] == multiprocessors


@pytest.mark.interpreter
def test_they_compile_with_nvrtc(launched, draw):
    if nvrtc.compiler() is None:
        pytest.skip("needs NVRTC")
    gradients(dataclasses.replace(SMALL, r=0)(draw(BF16)))
    kernels = {call.args[0].kernel for call in launched}
    assert [nvrtc.build(kernel, nvrtc.compiler())[:4] for kernel in kernels] == [b"\x7fELF"] * 6
