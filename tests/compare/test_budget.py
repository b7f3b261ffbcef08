import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compare.budget.tiles import Tiling
from compare.budget.verdict import Budget, ulp
from compare.result import fold

SHAPES = st.lists(st.integers(1, 40), max_size=3)


def budget(truth, spread, generator=None, draws=16):
    made = Budget(truth, Tiling(truth.shape, None, {}))
    generator = generator or torch.Generator().manual_seed(0)
    made.add(truth + spread * torch.randn((draws, *truth.shape), generator=generator, dtype=torch.float64))
    return made


@settings(max_examples=150, deadline=None, derandomize=True)
@given(SHAPES, st.integers(0, 2**31), st.sampled_from([1e-25, 1.0, 1e60]))
def test_an_error_like_the_noise_passes_at_any_shape_and_scale_and_a_large_one_fails(shape, seed, scale):
    generator = torch.Generator().manual_seed(seed)

    def normal():
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    truth = scale * (2 * normal()).exp()  # heavy tails, as under strong decay
    made = budget(truth, 1e-3 * truth, generator)
    assert made.judge(truth * (1 + 1e-3 * normal())).status == "pass"
    assert made.judge(truth * 1.05).status == "fail"


@settings(max_examples=50, deadline=None, derandomize=True)
@given(SHAPES, st.data())
def test_the_worst_tile_holds_the_one_wrong_element(shape, data):
    index = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    truth = torch.ones(shape, dtype=torch.float64)
    got = truth.clone()
    got[index] = 2
    verdict = budget(truth, 1e-3).judge(got)
    assert verdict.status == "fail"
    assert all(a <= i <= b for i, (a, b) in zip(index, verdict.figures["worst_tile"].values(), strict=True))


@pytest.mark.parametrize(
    ("truth", "got", "status"),
    [
        (math.inf, math.inf, "pass"),
        (math.nan, math.nan, "pass"),
        (math.inf, -math.inf, "fail"),
        (math.inf, 6e4, "fail"),
        (math.inf, math.nan, "fail"),
        (math.nan, 0.0, "fail"),
        (1.0, math.inf, "fail"),
        (1e5, math.inf, "pass"),  # It does not fit fp16.
        (1e5, 65504.0, "fail"),
    ],
)
def test_values_that_are_not_finite_must_match(truth, got, status):
    made = budget(torch.tensor([truth, 1.0], dtype=torch.float64), 1e-3)
    assert made.judge(torch.tensor([got, 1.0], dtype=torch.float16)).status == status


def test_a_truth_of_exact_zeros_wants_exact_zeros():
    made = budget(torch.zeros(5, dtype=torch.float64), 0)
    assert (made.judge(torch.zeros(5)).status, made.judge(torch.full((5,), 1e-20)).status) == ("pass", "fail")


def test_ranges_fold():
    assert fold([24, 3, *range(17, 24), 30, 31]) == "3, 17-24, 30-31"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_the_step_of_a_dtype_doubles_exactly_at_each_power_of_two(dtype, device):
    info = torch.finfo(dtype)
    exponents = range(round(math.log2(info.tiny)) + 1, int(math.log2(info.max)))
    powers = torch.tensor([2.0**n for n in exponents], dtype=torch.float64, device=device)
    assert torch.equal(ulp(-powers, dtype), powers * info.eps)
    assert torch.equal(ulp(powers.nextafter(0 * powers), dtype), powers * info.eps / 2)
    assert ulp(0 * powers, dtype).eq(info.tiny * info.eps).all()


def test_fp8_that_is_rounded_to_nearest_passes_wherever_it_is_judged(device):
    truth = torch.linspace(-448, 448, 2**16, dtype=torch.float64).to(device)
    made = Budget(truth, Tiling(truth.shape, None, {}))
    made.add(truth.expand(4, -1))
    assert made.judge(truth.to(torch.float8_e4m3fn)).status == "pass"
    assert made.judge((truth * 1.002).clamp(-448, 448).to(torch.float8_e4m3fn)).status == "fail"
