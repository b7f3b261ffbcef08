"""Optimizers in which one parameter's update depends on the others."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from unusual_optimizers import MAX_NORM, ClippedAdam, Prodigy

import compare
from compare.budget.stepping.coupled import couples_parameters
from compare.report.terminal import as_text
from jax_ref.optimizers import adamw


def clipped_adam(lr=1e-3):
    return optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adam(lr))


CLIPPED = compare.optimizer_op("clipped", ClippedAdam, clipped_adam)


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("usual-fp32", "each tensor"),
        pytest.param("usual-fp32", "skips the vector", marks=pytest.mark.slow),
        pytest.param("groups=three-fp32", "each group", marks=pytest.mark.slow),
        pytest.param("usual-bf16", "each tensor", marks=pytest.mark.slow),
        pytest.param("missing=sometimes-fp32", "counts twice", marks=pytest.mark.slow),
    ],
)
def test_a_global_norm_passes_and_one_over_less_fails(case, fault):
    compare.assert_matches(CLIPPED, pattern=case, strict=True)
    assert compare.verify(CLIPPED, functools.partial(ClippedAdam, fault=fault), pattern=case).exit_status == 1


@pytest.mark.slow
def test_a_late_parameter_may_count_its_own_steps_and_the_report_says_so():
    report = compare.assert_matches(CLIPPED, pattern="groups=late-fp32", strict=True)
    noted = {row.tensor for row in report.rows if "counts only the steps" in row.reason}
    assert noted == {"p2.update"}


def prodigy(lr=1.0):
    return optax.contrib.prodigy(lr, estim_lr0=0.01)


PRODIGY = compare.optimizer_op("prodigy", Prodigy, prodigy, vary={"lr": [3.0]})


@pytest.mark.parametrize(
    "case",
    ["usual-fp32", *(pytest.param(f"{x}-fp32", marks=pytest.mark.slow) for x in ("missing=sometimes", "steps=300"))],
)
def test_a_shared_step_size_passes_and_one_that_is_slightly_off_fails(case):
    report = compare.assert_matches(PRODIGY, pattern=case, strict=True)
    assert any("grow without bound" in row.reason for row in report.rows) == ("steps" in case)
    assert compare.verify(PRODIGY, functools.partial(Prodigy, gain=1.001), pattern=case).exit_status == 1


def test_an_optimizer_that_runs_away_by_its_own_fault_still_fails():
    class Exploding(Prodigy):
        def step(self):
            super().step()
            if self.param_groups[0]["t"] == 3:
                self.param_groups[0]["params"][0].data *= 1e12

    assert {row.step for row in compare.verify(PRODIGY, Exploding, pattern="usual-fp32").failures} == {2}


def test_a_reference_that_is_nan_gives_no_verdict_either_way():
    report = compare.verify(PRODIGY, functools.partial(Prodigy, gain=2.0), pattern="gradients=zero-fp32")
    assert report.exit_status == 3 and "the reference gives NaN at step 0" in as_text(report)


def test_coupling_is_told_from_the_graph_and_under_the_cases_options():
    def clipping(max_norm=None):
        return optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()

    def jitted():
        init, update = optax.adam(0.1)
        return init, jax.jit(update)

    assert couples_parameters(clipping, {"max_norm": 1e30}) and couples_parameters(prodigy, {})
    assert not any(couples_parameters(reference, {}) for reference in (clipping, jitted, adamw))


@pytest.mark.slow
def test_a_reference_may_join_the_parameters_into_one_array():
    def reference(lr=0.1):
        def update(grads, state, params):
            mean = 0.5 * state + jnp.concatenate([g.ravel() for g in grads])
            return [-lr * g / jnp.linalg.norm(mean) for g in grads], mean

        return lambda params: jnp.zeros(sum(p.size for p in params)), update

    class Flat(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr, "mean": 0})

        def step(self):
            (group,) = self.param_groups
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in group["params"]]
            group["mean"] = 0.5 * group["mean"] + torch.cat([g.flatten() for g in grads])
            for p, g in zip(group["params"], grads, strict=True):
                p.data -= group["lr"] * g / group["mean"].norm()

    compare.assert_matches(compare.optimizer_op("flat", Flat, reference), pattern="missing=sometimes-fp32", strict=True)


def test_what_cannot_apply_to_a_coupled_reference_is_refused_by_name():
    op = compare.optimizer_op("a", ClippedAdam, clipped_adam, read_state=lambda optimizer, param: {})
    with pytest.raises(ValueError, match="`read_state` cannot apply, since the reference couples"):
        compare.verify(op, pattern="usual-fp32")
