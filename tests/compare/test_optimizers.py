import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch
from eager_psgd import EagerPSGD
from helpers import failed, one_case

import compare
import jax_ref
from compare.budget.noise import noise_draws
from compare.budget.tiles import Tiling
from compare.budget.verdict import Budget
from compare.ops.psgd_quad import psgd_inputs
from compare.ops.psgd_quad.draws import PSGDRandomness
from compare.report.terminal import as_text
from torch_impl import PSGDQuad
from torch_impl.psgd_quad import draws

SHORT = one_case("psgd_quad", psgd_inputs([(8, 8)], 4))


def test_the_reference_gets_each_gradient_in_the_dtype_of_its_parameter():
    """The automatic scale comes from all the gradients, so a bf16 one's rounding shows in an fp32 parameter."""
    draw = psgd_inputs([(8, 8), (8, 8)], 1, last=3.0, preconditioner_init_scale=None)

    def mixed(d):
        course = draw(d)
        return course | {"params": [course["params"][0], course["params"][1].bfloat16()]}

    compare.assert_matches(one_case("psgd_quad", mixed))


@pytest.mark.slow
def test_a_strangers_optimizer_passes_on_its_own_draws_and_its_resume_has_a_row():
    report = compare.assert_matches("psgd_quad", EagerPSGD, pattern="*-*-*")
    assert "could not be matched" not in as_text(report)
    assert {row.status for row in report.rows if row.check == "resume"} == {"unsupported"}
    assert "does not survive a save and a resume" in as_text(report)


def test_a_gain_that_rounds_the_same_way_at_every_step_is_no_false_alarm():
    """Under tiny gradients, each diagonal factor grows by 1.05 squared a step, and bf16 makes that 1.047."""
    name = "preconditioner_max_size=4,damping=0.05,gradients=tiny,groups=late,steps=24-bf16"
    compare.assert_matches("psgd_quad", EagerPSGD, pattern=name, seed=1)
    assert failed(compare.verify("psgd_quad", functools.partial(EagerPSGD, fault="no half"), pattern=name, seed=1))


@pytest.mark.parametrize(("fault", "step"), [("warm-up", 0), ("no half", 0), ("deaf", 1)])
@pytest.mark.parametrize("probes", [32, 24], ids=["matched", "unmatched"])
def test_each_fault_fails_at_its_first_bad_step(fault, step, probes):
    report = compare.verify(SHORT, functools.partial(EagerPSGD, fault=fault, probes=probes))
    assert [row.step for row in report.failures] == [step]
    assert f"first bad step {step}" in as_text(report)


def test_a_failure_against_the_marked_reference_is_explained():
    (row,) = compare.verify(SHORT, functools.partial(EagerPSGD, fault="deaf")).failures
    assert row.explanation == "the maths differs: it ignores the lr that its group or a scheduler sets"


def test_draws_that_cannot_be_matched_widen_the_budget_and_the_report_says_so():
    matched, unmatched = (compare.assert_matches(SHORT, functools.partial(EagerPSGD, probes=n)) for n in (32, 24))
    assert "could not be matched" in as_text(unmatched)
    assert unmatched.rows[0].relative_spread > 10 * matched.rows[0].relative_spread


def spoiling(change):
    class Spoiled(PSGDQuad):
        def step(self, closure=None):
            super().step()
            if self.param_groups[0]["step"] == 4:
                change(next(iter(self.state.values())))

    return Spoiled


@pytest.mark.parametrize("name", ["momentum", "Q1", "L0"])
def test_a_fault_in_the_state_is_seen_before_it_reaches_a_parameter(name):
    report = compare.verify(SHORT, spoiling(lambda state: state[name].mul_(1.001)))
    assert [(row.tensor, row.step) for row in report.failures] == [(f"p0.{name}", 3)]


def test_a_factor_that_loses_its_properties_fails_them():
    def change(state):
        state["Q0"][0, 1] += 1e-7
        state["Q1"].neg_()

    (row,) = [row for row in compare.verify(SHORT, spoiling(change)).failures if row.check == "properties"]
    assert "Q0 is not symmetric; Q1 is not positive definite" in row.reason


def test_a_state_that_is_cast_on_load_fails_the_resume():
    class Casting(PSGDQuad):
        load_state_dict = torch.optim.Optimizer.load_state_dict

    op = one_case(
        "psgd_quad", psgd_inputs([(40, 5)], 2, preconditioner_init_scale=3.0), torch.bfloat16, ("determinism",)
    )
    assert {row.check: row.status for row in compare.verify(op, Casting).rows}["resume"] == "fail"


@pytest.mark.slow
def test_whitening_converges_and_diagonal_factors_do_not():
    options = {"suite": "full", "pattern": "whitening-fp32"}
    assert compare.verify("psgd_quad", **options).ok
    assert failed(compare.verify("psgd_quad", functools.partial(EagerPSGD, preconditioner_max_size=1), **options))


def test_the_cases_cross_a_balancing_step_and_a_skipped_update(draw):
    seed = psgd_inputs([(8, 8)], 6, preconditioner_update_probability=0.7)(draw())["options"]["seed"]
    updates = [draws.update_coin(seed, t, 0.7) for t in range(6)]
    assert not all(updates)
    assert any(update and draws.balance_coin(seed, t, 0) for t, update in enumerate(updates))


def test_the_shipped_draws_are_standard_normal_and_independent(device):
    def key(seed=0, step=0, position=0):
        return draws.Key(seed, step, torch.tensor([position], dtype=torch.int32, device=device))

    keys = [key(), key(seed=2**40), key(step=1), key(position=1)]
    x = torch.stack([*(draws.noise(k, (8192,))[0] for k in keys), draws.probe(key(), 0, 256).flatten()])
    assert (x.cov() - torch.eye(5, device=device)).abs().max() < 0.06
    assert abs(x.mean()) < 0.02
    assert abs(x.pow(4).mean() - 3) < 0.2


def test_the_noisy_runs_take_both_sides_of_a_near_tie_and_of_no_other():
    with jax.enable_x64(True):
        noise = noise_draws(0, 16, torch.float32)
        assert {int(n.argmax(jax.numpy.array([0.9, 1.0, 1.0 - 1e-7]))) for n in noise} == {1, 2}
        assert {tuple(np.asarray(n.sign(jax.numpy.array([1e-8, 0.1]), 1.0))) for n in noise} == {(1, 1), (-1, 1)}


@pytest.mark.parametrize("seed", range(4))
def test_a_near_tie_in_the_norm_bound_raises_no_false_alarm(seed):
    def tied(draw):
        """A circulant gradient: every row of Z Z^T has the same norm, but for the last bits."""
        row = draw.normal(8)
        gradient = torch.stack([row.roll(i) for i in range(8)])
        return psgd_inputs([(8, 8)], 2)(draw) | {"steps": 1, "gradients": lambda draw, t: [gradient]}

    assert compare.verify(one_case("psgd_quad", tied), seed=seed).ok


def test_rounding_may_lift_the_latest_bound_over_the_running_one():
    """Below L, a tenth of the latest bound's error reaches the new L. Above it, all does."""
    gradient, options = np.random.default_rng(0).normal(size=3) * 3, jax_ref.PSGDOptions()
    (start,) = jax_ref.psgd_quad_init([gradient], options)
    coins = jax_ref.PSGDDraws(True, False, np.zeros(3), (None,))

    def budget(L):
        def new_L(**marks):
            _, state = jax_ref.psgd_quad_step(gradient, gradient, start._replace(L=(L,)), coins, options, **marks)
            return torch.tensor([float(state.L[0])], dtype=torch.float64)

        made = Budget(new_L(), Tiling((1,), None, {}))
        made.add(torch.stack([new_L(marks=noise) for noise in noise_draws(0, 16, torch.bfloat16)]))
        return made

    def status(L, latest):
        return budget(L).judge(torch.tensor([max(0.9 * L + 0.1 * latest, latest)], dtype=torch.float64)).status

    first = budget(0.0)
    latest, spread = float(first.truth), first.judge(first.truth).figures["relative_spread"]
    for gap in np.linspace(0, 3, 13) * spread:
        assert status(latest * (1 + gap), latest * (1 + 3 * spread)) == "pass"
        assert status(latest * (1 + gap), latest * (1 + 12 * spread)) == "fail"
    assert status(1.2 * latest, latest * (1 + 12 * spread)) == "fail"


def test_our_own_draws_may_not_repeat():
    class Stuck(PSGDQuad):
        def step(self, closure=None):
            super().step()
            self.param_groups[0]["step"] = 0

    class FirstStepsDraws(PSGDRandomness):
        def matched(self, step):
            return super().matched(step._replace(number=0))

    op = dataclasses.replace(SHORT, kernel=Stuck, rule=dataclasses.replace(SHORT.rule, randomness=FirstStepsDraws()))
    (row,) = compare.verify(op).failures
    assert (row.check, row.reason) == ("properties", "first bad step 1; its random draws repeat earlier ones")
