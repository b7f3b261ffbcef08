"""Optimizers that we did not write, against the ready ops and against a reference of a user's own."""

import dataclasses
import functools
import runpy

import jax
import numpy as np
import optax
import pytest
import torch
from eager_psgd import EagerPSGD
from helpers import ROOT

import compare
from compare.ops.optimizers import OPTIMIZERS, plain
from compare.ops.registry import NAMED
from compare.report.html import as_html
from compare.report.terminal import as_text


def quick_case(op, name):
    (case,) = [case for case in NAMED[op].cases if case.name == name and case.quick]
    return dataclasses.replace(NAMED[op], cases=[case])


@pytest.mark.parametrize("op", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_torchs_class_and_a_plain_one_pass_and_their_states_are_matched(op):
    for kernel in (op.kernel, op.plain):
        report = compare.assert_matches(op, kernel, pattern="groups=late-fp32", strict=True)
        assert len([row for row in report.rows if row.tensor.startswith("p2.")]) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("op", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_they_pass_the_whole_quick_suite(op):
    def meets_torchs_fault(case):
        """With no Nesterov step, torch 2.13's Muon normalises the momentum of a bf16 parameter in place."""
        has_none = "nesterov=false" in case.name or (op.name == "muon" and "groups=overriding" in case.name)
        return has_none and ("bf16" in case.name or "mixed" in case.name)

    sound = dataclasses.replace(op, cases=[case for case in op.cases if not meets_torchs_fault(case)])
    assert compare.verify(sound, strict=True).ok and compare.verify(op, op.plain, strict=True).ok


def test_the_example_declares_an_optimizer_in_a_few_lines():
    text, op = (ROOT / "examples/sgd.py").read_text(), runpy.run_path(ROOT / "examples/sgd.py")["SGD"]
    assert len(text.splitlines()) < 25 and text in (ROOT / "docs/optimizers.md").read_text()
    assert compare.verify(op, pattern="groups=three-fp32").ok
    damped = functools.partial(torch.optim.SGD, dampening=0.01)
    assert [row.step for row in compare.verify(op, damped, pattern="usual-fp32").failures][:2] == [1, 1]


def test_any_init_and_update_will_do_even_one_that_branches_on_an_option():
    def reference(lr=0.1, weight_decay=0.0):
        return lambda p: (), lambda g, state, p: (-lr * (g + weight_decay * p if weight_decay else g), state)

    assert compare.verify(compare.optimizer_op("a", torch.optim.SGD, reference), pattern="groups=three-fp32").ok
    bare = compare.optimizer_op("b", lambda params: torch.optim.SGD(params, 0.01), optax.sgd(0.01))
    assert compare.verify(bare, pattern="usual-fp32").ok


def test_a_wrong_declaration_is_refused_by_name():
    with pytest.raises(ValueError, match="Did you mean 'momentum'"):
        compare.optimizer_op("a", torch.optim.SGD, lambda momentum=0.9: optax.sgd(1, momentum), vary={"momentun": [0]})
    with pytest.raises(ValueError, match="a default for lr"):
        compare.optimizer_op("a", torch.optim.SGD, lambda lr: optax.sgd(lr))


class Faulty(plain.AdamW):
    def __init__(self, params, fault, **options):
        super().__init__(params, **options)
        self.fault, self.steps = fault, 0

    def step(self, closure=None):
        self.steps += 1
        for p in (p for group in self.param_groups for p in group["params"]):
            if self.fault == "steps without a gradient" and p.grad is None:
                p.grad = torch.zeros_like(p)
            if self.fault == "ignores strides":
                p.grad = p.grad.as_strided(p.shape, p.contiguous().stride())
        for group in self.param_groups:
            if self.fault == "one decay for all":
                group["weight_decay"] = self.defaults["weight_decay"]
            if self.fault == "ignores schedulers":
                group["lr"] = self.defaults["lr"]
        super().step()

    def direction(self, g, p, state, t, o):
        b1, b2 = o["betas"]
        t = {"one count for all": self.steps, "count stops at 256": min(t, 256)}.get(self.fault, t)
        if self.fault == "folded":
            m, v = state.get("m", 0), state.get("v", 0)
            state.update(m=m + (1 - b1) / (1 - b1**t) * (g - m), v=v + (1 - b2) / (1 - b2**t) * (g * g - v))
            return state["m"] / (state["v"].sqrt() + o["eps"])
        coupled = self.fault == "coupled"
        u = super().direction(g + coupled * o["weight_decay"] * p, p, state, t, o) - coupled * o["weight_decay"] * p
        if self.fault == "late drift" and t == 5:
            state["v"] *= 1.01
        if self.fault == "bf16 state":
            state.update({name: x.bfloat16().float() for name, x in state.items()})
        if self.fault == "eps inside":
            return state["m"] / (1 - b1**t) / (state["v"] / (1 - b2**t) + o["eps"]).sqrt()
        return state["m"] / (state["v"].sqrt() + o["eps"]) if self.fault == "uncorrected" else u


@pytest.mark.parametrize(
    ("fault", "case", "said"),
    [
        ("eps inside", "eps=0.1", "epsilon inside the root"),
        ("coupled", "weight_decay=0.5", "weight decay is coupled"),
        ("uncorrected", "usual", "no bias correction"),
        ("folded", "schedule=momentum", "it folds the bias correction into the betas"),
        ("folded", "schedule=momentum", "momentum-fp32: first bad step 2"),
        ("late drift", "usual", "first bad step 4, in p0.v"),
        ("bf16 state", "usual", "is rounded to bf16"),
        ("ignores schedulers", "schedule=lr", "it ignores the lr that its group or a scheduler sets"),
        ("one decay for all", "groups=three", "it ignores the weight_decay"),
        ("steps without a gradient", "missing=always", "it moved although its grad is None"),
        ("one count for all", "missing=sometimes", "first bad step 2"),
        ("one count for all", "groups=late", "first bad step 3"),
        ("count stops at 256", "steps=300", "first bad step 256"),
        ("ignores strides", "parameters=transposed", "first bad step 0"),
    ],
)
def test_a_quick_case_catches_the_fault_and_says_what_differs(fault, case, said):
    report = compare.verify(quick_case("adamw", f"{case}-fp32"), functools.partial(Faulty, fault=fault))
    assert report.exit_status == 1 and said in as_text(report), as_text(report)
    assert "<polyline" in as_html(report)


def test_a_constructor_gets_only_what_it_takes_and_the_report_lists_the_rest():
    def narrow(params, lr, betas):
        return torch.optim.AdamW(params, lr, betas, weight_decay=0.3)

    def forwarding(params, **options):
        return narrow(params, **options)

    assert "it acts as if" not in as_text(compare.verify("adamw", narrow, pattern="usual-fp32"))
    assert not compare.verify("adamw", narrow, pattern="usual-fp32").ok
    for kernel in (narrow, forwarding):
        report = compare.assert_matches("adamw", kernel, pattern="groups=three-fp32", where={"weight_decay": 0.3})
        assert "constructor lacks them: eps=1e-08, weight_decay=0.3, amsgrad=false, maximize=false" in as_text(report)


def with_master_copies(inner, stochastic=False, gain=1.0):
    class Master(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})
            self.pairs = [(p, p.detach().float().clone()) for p in self.param_groups[0]["params"]]
            self.inner = inner([master for _, master in self.pairs], lr)

        def step(self, closure=None):
            for p, master in self.pairs:
                master.grad = p.grad.float()
            self.inner.param_groups[0]["lr"] = gain * self.param_groups[0]["lr"]
            self.inner.step()
            for p, master in self.pairs:
                if stochastic:
                    bits = master.view(torch.int32)
                    bits.add_(torch.randint_like(bits, 2**16)).bitwise_and_(-(2**16))
                p.data.copy_(master)

    return Master


@pytest.mark.parametrize(
    ("op", "inner", "stochastic"),
    [
        ("adamw", torch.optim.AdamW, False),
        ("adamw", torch.optim.AdamW, True),
        pytest.param("psgd_quad", EagerPSGD, False, marks=pytest.mark.slow),
    ],
)
def test_master_copies_and_stochastic_rounding_get_a_verdict(op, inner, stochastic):
    assert compare.verify(op, with_master_copies(inner, stochastic), pattern="usual-bf16").ok
    assert compare.verify(op, with_master_copies(inner, stochastic, 1.1), pattern="usual-bf16").exit_status == 1


def test_lions_sign_may_fall_either_way_in_a_near_tie_only():
    class Deaf(plain.Lion):
        def direction(self, g, p, state, t, o):
            return super().direction(g, p, state, t, o | {"betas": (0.88, 0.99)})

    assert all(compare.verify("lion", pattern="usual-bf16", seed=seed).ok for seed in range(3))
    assert not compare.verify("lion", Deaf, pattern="usual-fp32").ok


def test_the_references_own_adam_is_optaxs():
    from jax_ref.optimizers import adamw

    gradients = (
        np.random.default_rng(0).normal(size=(1, 7)) * np.arange(1, 6)[:, None]
    )  # Growing, they reach no maximum.
    with jax.enable_x64(True):
        updates = []
        for init, update in (adamw(0.1, amsgrad=True), adamw(0.1), optax.adamw(0.1, weight_decay=0.01)):
            state = init(gradients[0])
            for g in gradients:
                u, state = update(g, state, gradients[0])
            updates.append(u)
    np.testing.assert_allclose(updates[:2], [updates[2]] * 2, rtol=1e-12)


class FaultyPSGD(EagerPSGD):
    def __init__(self, params, change, **options):
        super().__init__(params, **options)
        self.change = change

    def step(self, closure=None):
        self.change(self.param_groups[0])
        super().step()


def zeros_for_none(group):
    for p in (p for p in group["params"] if p.grad is None):
        p.grad = torch.zeros_like(p)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda o: o.update(momentum=min(0.9, o["momentum"])), "steps=24"),
        (lambda o: o.update(preconditioner_update_probability=1.0), "preconditioner_update_probability=0.0"),
        (lambda o: o.update(weight_decay=0.0), "weight_decay=0.5"),
        (zeros_for_none, "missing=always"),
    ],
)
def test_the_quick_suite_catches_a_psgd_that_ignores_something(change, pattern):
    op = quick_case("psgd_quad", next(x.name for x in NAMED["psgd_quad"].cases if pattern in x.name))
    assert compare.verify(op, EagerPSGD).ok
    assert compare.verify(op, functools.partial(FaultyPSGD, change=change)).exit_status == 1


def test_a_psgd_wrapper_needs_only_the_usual_three_arguments():
    report = compare.assert_matches(
        "psgd_quad", lambda params, lr, momentum: EagerPSGD(params, lr, momentum), pattern="skipped-updates-bf16"
    )
    assert report.counts()["pass"] >= 4
