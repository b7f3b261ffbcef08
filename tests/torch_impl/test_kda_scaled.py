"""The units of `chunk_kda`'s blocks in fp16, which only the CUDA kernels know of."""

from unittest import mock

import pytest
import torch
from helpers import names, on, one_case, relative_error
from kda_cuda import results

import compare
from compare.ops.kda.inputs import KdaInputs
from torch_impl import chunk_kda
from torch_impl.kda.paths import forcing
from torch_impl.kda.routes import CHUNKWISE, TRITON_CHUNKS

FP16 = torch.float16


@pytest.fixture
def inputs(draw, device):
    return on(device, KdaInputs("plain", 70, 1, 128, 128)(draw(FP16)))


@pytest.mark.slow
@pytest.mark.parametrize("regime", ["steep", "repeated", "huge", "small", "outliers", "tiny-rows"])
def test_they_pass_the_gate_in_fp16(launched, regime):
    if regime in ("steep", "repeated"):
        compare.assert_matches(one_case("kda_chunk", KdaInputs(regime, 85, 1, 128, 128), FP16))
    else:
        compare.assert_matches("kda_chunk", pattern=f"T=65,K=128,V=128,H=1,regime={regime}-fp16")
    assert set(names(launched)) == {"forward", "prepare", "grad_keys"}


@pytest.mark.slow
def test_both_passes_keep_the_range_of_the_state_in_fp16(launched):
    compare.assert_matches("kda_chunk", suite="full", pattern="tuned-large-state-fp16")
    assert {dict(call.args[0].kernel.defines).get("SLICE") for call in launched} == {64, 128, None}
    assert set(names(launched)) == {"forward", "prepare", "grad_keys"}


@pytest.mark.parametrize("power", [pytest.param(-60, marks=pytest.mark.slow), 60])
def test_fp16_blocks_carry_a_state_and_its_gradient_of_any_size(launched, draw, device, power):
    """With no values and no cotangent of o, both are linear in what they start from, and a power of two is exact."""
    inputs = on(device, KdaInputs("bend", 70, 1, 128, 128)(draw(FP16)))
    gains = 2.0 ** (power * (torch.arange(128, device=device) % 2))  # Neighbouring channels of V are far apart.

    def ends(gain):
        start = (inputs["initial_state"] * gain).requires_grad_()
        with forcing(CHUNKWISE):
            _, final = chunk_kda(**inputs | {"v": 0 * inputs["v"], "initial_state": start})
        return final / gain, torch.autograd.grad(final, start, start.detach())[0] / gain

    with mock.patch.dict("torch_impl.plan._kept", clear=True):
        for scaled, plain in zip(ends(gains), ends(1), strict=True):
            assert plain.abs().mean() > 1e-6 and torch.equal(scaled, plain)
    assert names(launched) == ["prepare", "prepare", "grad_keys"] * 2


@pytest.mark.parametrize("regime", ["plain", "bend"])
@pytest.mark.parametrize("power", [pytest.param(-40, marks=pytest.mark.slow), 40])
def test_the_scale_of_q_can_be_any(launched, draw, device, regime, power):
    """With no values, a smaller state makes up for a larger scale."""
    inputs = on(device, KdaInputs(regime, 70, 1, 128, 128)(draw(FP16)))
    inputs["v"].zero_()
    far = inputs | {"scale": 2.0**power, "initial_state": inputs["initial_state"] * 2.0**-power}
    with forcing(CHUNKWISE):
        expected, _ = chunk_kda(**inputs, scale=1.0)
        assert expected.abs().mean() > 0.01 and torch.equal(chunk_kda(**far)[0], expected)
    assert names(launched) == ["prepare"] * 2


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_the_keys_of_one_chunk_can_have_any_lengths(launched, inputs, device, seed):
    """A token writes the same if k and v grow by a factor, and beta shrinks by its square."""
    powers = torch.randint(13, (1, 70, 1), generator=torch.Generator().manual_seed(seed))
    factors, inputs["beta"] = 2.0 ** powers.to(device), inputs["beta"].float()
    far = {name: inputs[name] * factors[..., None].half() for name in "kv"} | {"beta": inputs["beta"] / factors**2}
    with forcing(CHUNKWISE):
        expected, (o, dq, _, _, dg, dbeta, d_initial) = results(inputs), results(inputs | far)
    errors = map(relative_error, (o, dq, dg, dbeta / factors**2, d_initial), expected[:2] + expected[4:])
    assert all(error < 2**-12 for error in errors)  # The smallest entries round differently, among the subnormals.
    assert names(launched).count("grad_keys") == 2


def test_an_inverse_that_grows_past_the_range_of_fp16_passes_the_gate(launched):
    """A step multiplies the state along the repeated key by 2 to 5, so the small values give results that fit."""

    def expanding(draw):
        x = KdaInputs("expanding", 15, 1, 128, 128, state=False)(draw)
        return x | {"v": x["v"] / 2**10, "scale": 2**-10}

    with forcing(CHUNKWISE):
        compare.assert_matches(one_case("kda_chunk", expanding, FP16))
    assert set(names(launched)) == {"prepare", "grad_keys"}


def test_a_chunk_that_diverges_past_the_range_of_its_units_gives_nan_and_no_wrong_number(launched, inputs):
    inputs["k"][:, 40:64] *= 16
    with forcing(CHUNKWISE):
        assert chunk_kda(**inputs)[0].isnan().all()


def test_a_gate_above_zero_does_not_overflow_the_blocks(launched, inputs):
    inputs |= {"g": inputs["g"] * -0.9, "scale": 2**-8}
    with forcing(CHUNKWISE):
        found = results(inputs)
        with forcing(TRITON_CHUNKS):
            assert all(error < 0.004 for error in map(relative_error, found, results(inputs)))
    assert names(launched) == ["prepare", "prepare", "grad_keys"]


def test_an_infinite_query_changes_no_other_output(launched, inputs):
    with forcing(CHUNKWISE):
        expected, _ = chunk_kda(**inputs)
        inputs["q"][0, 20, 0, 3] = torch.inf
        o, _ = chunk_kda(**inputs)
    assert not o[:, 20].isfinite().any()
    o[:, 20] = expected[:, 20]
    assert relative_error(o, expected) < 1e-5 and names(launched) == ["prepare"] * 2
