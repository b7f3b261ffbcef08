"""A new length costs `chunk_kda` no new plan, and after the first few no new kernel."""

import random
from unittest import mock

import pytest
import torch
from emulator import emulating

from torch_impl import chunk_kda, fused_recurrent_kda, nvrtc, plan
from torch_impl.kda import ahead, routes, runs, scan
from torch_impl.kda.validate import validate

BF16 = torch.bfloat16


def pack(lengths, heads, device, K=128, make=torch.empty):
    q, k, v, g = (make(1, sum(lengths), heads, K, dtype=BF16, device=device) for _ in range(4))
    return {
        "q": q, "k": k, "v": v, "g": g, "beta": make(q.shape[:3], dtype=BF16, device=device),
        "A_log": torch.zeros(heads, device=device), "lower_bound": -5.0, "output_final_state": True,
        "initial_state": make(len(lengths), heads, K, K, device=device),
        "cu_seqlens": torch.tensor([0, *lengths], device=device).cumsum(0),
        "use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True,
    }  # fmt: skip


def random_lengths(count, longest):
    generator = random.Random(0)
    return [[generator.randint(1, longest) for _ in range(generator.randint(1, 5))] for _ in range(count)]


def both_passes(inputs):
    o, final = chunk_kda(**inputs | {"q": inputs["q"].requires_grad_()})
    return o, final, *torch.autograd.grad((o, final), inputs["q"], (inputs["v"], inputs["initial_state"]))


@pytest.mark.interpreter
@pytest.mark.parametrize(("heads", "most"), [(32, 8), (4, 20)])
def test_a_few_plans_serve_every_pack(heads, most):
    """They are only made here, and not run."""
    made = {}

    def kept(planner, tensors, options, varying):
        plans = made.setdefault(planner, [])
        if not any(x.fits(tensors) for x in plans):
            plans.append(plan.plan_for(planner, tensors, options, varying))
        return mock.Mock(run=lambda *_: [tensors[0]] * 2)

    with emulating(), mock.patch.object(runs, "plan_for", kept):
        for lengths in random_lengths(100, 3000):
            p = validate(**pack(lengths, heads, "cpu"))
            runs.forward(p, None, True), runs.forward(p, None, False), runs.gradients(p, p.v, p.initial_state)
    assert len(made) == 3 and max(map(len, made.values())) <= most, [len(x) for x in made.values()]


@pytest.mark.interpreter
@pytest.mark.parametrize("heads", [1, 4, 12, 24, 32, 64, 96])
@pytest.mark.parametrize("route", [routes.forward_route, routes.backward_route])
def test_the_routes_that_are_built_ahead_are_all_that_packs_take(heads, route):
    with emulating():
        built = ahead.routes_at_any_length(validate(**pack([5], heads, "cpu")), route)
        taken = {route(validate(**pack(x, heads, "cpu"))) for x in random_lengths(40, 300) + random_lengths(40, 6000)}
    assert taken <= set(built)


def test_the_third_length_of_a_kind_of_call_is_reported_once():
    plans = [mock.Mock(), mock.Mock()]
    calls = [([5], 1), ([5], 1), ([2, 3], 1), ([6], 2), ([7], 1), ([8], 1), ([7], 2), ([8], 2)]
    found = [ahead.lengths_change(plans[0], plans[heads - 1], validate(**pack(x, heads, "cpu"))) for x, heads in calls]
    assert [i for i, changes in enumerate(found) if changes] == [4, 7]


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [4, 32])
def test_nothing_compiles_after_three_lengths_and_a_kept_plan_gives_the_bits_of_a_new_one(heads):
    def compiled():
        kernels = (scan.scan_kernel, scan.scan_back_kernel)
        return nvrtc.load.cache_info().currsize, [len(x.device_caches[0][0]) for x in kernels]

    for length in (30, 31, 32):
        both_passes(pack([length], heads, "cuda", make=torch.randn))
    before = compiled()
    packs = [pack(lengths, heads, "cuda", make=torch.randn) for lengths in random_lengths(30, 4000)]
    found = [(*both_passes(x), *fused_recurrent_kda(**x | {"q": x["q"].detach()})) for x in packs]
    assert compiled() == before
    for x, expected in zip(packs, found, strict=True):
        plan._kept.clear()
        assert all(map(torch.equal, (*both_passes(x), *fused_recurrent_kda(**x | {"q": x["q"].detach()})), expected))
