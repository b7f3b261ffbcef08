"""Optimizers that need a closure, a mode or a key in their groups, that refuse an option, or that quantise."""

import functools

import optax
import pytest
import torch
from unusual_optimizers import Insists, ScheduleFree, TwoRules

import compare
from compare.declare.optimizer import ParamGroup
from compare.ops.optimizers import plain
from compare.report.terminal import as_text
from jax_ref.optimizers import adamw


def sgd(lr=0.1):
    return optax.sgd(lr)


SGD = compare.optimizer_op("sgd", torch.optim.SGD, sgd)


# Closures


class Differentiates(torch.optim.SGD):
    """As upstream's PSGD, it takes the gradients from the closure's loss."""

    gain = 1.0

    def step(self, closure):
        params = self.param_groups[0]["params"]
        for p, grad in zip(params, torch.autograd.grad(closure(), params), strict=True):
            p.grad = self.gain * grad
        super().step()


class CallsNone(torch.optim.SGD):
    def step(self, closure=None):
        closure()
        super().step()


@pytest.mark.parametrize("kernel", [Differentiates, Insists, CallsNone])
def test_a_step_that_asks_for_a_closure_gets_one(kernel):
    compare.assert_matches(SGD, kernel, pattern="usual-fp32", strict=True)


def test_a_closure_excuses_neither_wrong_maths_nor_a_slip_without_one():
    class Wrong(Differentiates):
        gain = 1.001

    class Slips(torch.optim.SGD):
        def step(self, closure=None):
            if closure is not None:
                loss = closure()
            super().step()
            return loss

    assert compare.verify(SGD, Wrong, pattern="usual-fp32").exit_status == 1
    assert "UnboundLocalError" in compare.verify(SGD, Slips, pattern="usual-fp32").failures[0].reason


# train() and eval()


def schedule_free(lr=0.1):
    return optax.contrib.schedule_free_sgd(lr)


def verify_modes(fault, **declared):
    op = compare.optimizer_op("a", functools.partial(ScheduleFree, fault=fault), schedule_free, **declared)
    return compare.verify(op, pattern="usual-fp32", strict=True)


def test_a_schedule_free_optimizer_trains_resumes_and_has_its_evaluated_values_judged():
    report = verify_modes(None, eval_params=optax.contrib.schedule_free_eval_params)
    assert report.ok, as_text(report)
    assert {"p0.evaluated", "params", "updates"} <= {row.tensor for row in report.rows if row.status == "pass"}
    wrong = verify_modes("eval does nothing", eval_params=optax.contrib.schedule_free_eval_params)
    assert {row.result for row in wrong.failures} == {"evaluated"}


@pytest.mark.parametrize(
    ("fault", "said"),
    [("no guard", "a second eval() moves p0"), ("far", "does not bring p0 back"), ("forgets", "change the next step")],
)
def test_a_visit_to_evaluation_must_change_nothing(fault, said):
    (row,) = verify_modes(fault).failures
    assert row.check == "modes" and said in row.reason


# Required keys


class IgnoresTheKey(TwoRules):
    def direction(self, p, group):
        return group.get("scale", 2.0) * p.grad.sign()


def two_rules(lr=0.1, scale=2.0, weight_decay=0.2, use_sign=True):
    if use_sign:
        return optax.chain(optax.scale_by_sign(), optax.scale(-lr * scale))
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(lr))


@pytest.mark.parametrize("case", ["usual-fp32", "groups=late-fp32", "groups=overriding-fp32"])
def test_groups_are_split_by_the_keys_that_their_parameters_need(case):
    op = compare.optimizer_op("a", TwoRules, two_rules, group_keys=lambda p: {"use_sign": p.ndim == 2})
    compare.assert_matches(op, pattern=case, strict=True)
    assert {row.tensor for row in compare.verify(op, IgnoresTheKey, pattern=case).failures} == {"p1.update"}


@pytest.mark.parametrize("case", ["usual-fp32", "use_sign=false-fp32", "groups=three-fp32"])
def test_a_key_that_the_reference_names_needs_no_declaration(case):
    op = compare.optimizer_op("a", TwoRules, two_rules)
    compare.assert_matches(op, pattern=case, strict=True)
    assert compare.verify(op, IgnoresTheKey, pattern=case).ok == (case == "usual-fp32")


def test_a_case_of_ones_own_may_set_the_keys():
    def draw(d):
        groups = [ParamGroup([0], {"use_sign": True}), ParamGroup([1], {"use_sign": False})]
        plan = {"params": [d.normal(9), d.normal(9)], "steps": 3, "options": {"lr": 0.1}, "groups": groups}
        return plan | {"gradients": lambda d, step: [d.normal(9), d.normal(9)]}

    op = compare.optimizer_op("a", TwoRules, two_rules, cases=[compare.Case("two", draw, quick=True)])
    assert compare.verify(op, strict=True).ok and compare.verify(op, IgnoresTheKey).exit_status == 1


# A constructor that refuses an option


def without_amsgrad(params, lr=1e-3, amsgrad=False):
    if amsgrad:
        raise ValueError("amsgrad is not supported")
    return torch.optim.AdamW(params, lr)


def test_a_refused_option_is_not_a_failure_and_the_report_says_how_to_pin_it():
    report = compare.verify("adamw", without_amsgrad, pattern="amsgrad=true-fp32")
    assert (
        not report.failures
        and not compare.verify("adamw", without_amsgrad, pattern="amsgrad=true-fp32", strict=True).ok
    )
    text = " ".join(as_text(report).split())
    assert "refuses amsgrad=true" in text and "--where amsgrad=false" in text
    compare.assert_matches(
        "adamw", without_amsgrad, pattern="groups=overriding-fp32", where={"amsgrad": False}, strict=True
    )


def test_a_group_does_not_set_what_the_constructor_refuses():
    class Plain(plain.AdamW):
        def __init__(self, params, lr, amsgrad=False):
            assert not amsgrad
            super().__init__(params, lr)

        def direction(self, grad, param, state, step, group):
            return super().direction(grad, param, state, step, group | {"amsgrad": False})

    compare.assert_matches("adamw", Plain, pattern="groups=three-fp32", strict=True)


def test_a_constructor_that_slips_or_always_raises_still_fails():
    def slips(params, lr=1e-3, amsgrad=False):
        return torch.optim.AdamW(params, {False: lr}[amsgrad])

    def broken(params, lr=1e-3, amsgrad=False):
        raise ValueError("no")

    for kernel in (slips, broken):
        assert compare.verify("adamw", kernel, pattern="amsgrad=true-fp32").exit_status == 1


# A quantised state


def stored(x, bits):
    """Blocks of 256 as signed integers."""
    blocks, top = x.view(-1, 256), 2 ** (bits - 1) - 1
    scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / top
    return ((blocks / scales).round() * scales).view_as(x)


class LowBit(plain.AdamW):
    def __init__(self, params, lr, bits=8, min_size=4096, late_gain=1.0):
        super().__init__(params, lr)
        self.bits, self.min_size, self.late_gain = bits, min_size, late_gain

    def direction(self, grad, param, state, step, group):
        direction = super().direction(grad, param, state, step, group)
        if param.numel() >= self.min_size:
            padded = {name: torch.nn.functional.pad(x.flatten(), (0, -x.numel() % 256)) for name, x in state.items()}
            state.update({name: stored(x, self.bits)[: grad.numel()].view_as(grad) for name, x in padded.items()})
        return direction * (self.late_gain if step > 1 else 1)


def low_bit(bits, **declared):
    def draw(d):
        plan = {"params": [d.normal(64, 64, std=0.05), d.normal(16, 32, std=0.05)], "steps": 4, "redrawn": False}
        return plan | {
            "options": {"lr": 0.05},
            "gradients": lambda d, step: [1 + d.normal(*p.shape, std=0.3) for p in plan["params"]],
        }

    state = compare.QuantizedState(bits, levels="linear") if bits else None
    kernel, cases = functools.partial(LowBit, bits=bits or 8), [compare.Case("two", draw, quick=True)]
    return compare.optimizer_op("a", kernel, adamw, cases=cases, quantized_state=state, **declared)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_state_passes_once_it_is_declared(bits):
    compare.assert_matches(low_bit(bits), strict=True)
    assert compare.verify(low_bit(None), functools.partial(LowBit, bits=bits)).exit_status == 1


@pytest.mark.parametrize(
    ("wrong", "tensor"), [({"bits": 6}, "p0"), ({"late_gain": 1.02}, "p0"), ({"min_size": 1}, "p1")], ids=str
)
def test_the_declaration_covers_no_fewer_bits_no_wrong_scale_and_no_small_tensor(wrong, tensor):
    report = compare.verify(low_bit(8), functools.partial(LowBit, **wrong))
    assert f"{tensor}.update" in [row.tensor for row in report.failures]


def test_a_state_that_is_read_back_leaves_the_updates_their_tight_budget():
    def read_state(optimizer, param):
        return {"mu": optimizer.state[param]["m"], "nu": optimizer.state[param]["v"]}

    op = low_bit(4, read_state=read_state)
    compare.assert_matches(op, strict=True)
    report = compare.verify(op, functools.partial(LowBit, bits=4, late_gain=1.0001))
    assert "p0.update" in [row.tensor for row in report.failures]


@pytest.mark.parametrize(
    ("declare", "said"),
    [
        (lambda: compare.QuantizedState(3), "`bits` to be 8 or 4"),
        (lambda: compare.QuantizedState(8, levels="nf4"), "`levels` to be one of"),
        (lambda: compare.QuantizedState(8, block=0), "`block` to be a whole number"),
        (lambda: compare.QuantizedState(8, min_scale=-1), "`min_scale` to be a number"),
        (lambda: compare.optimizer_op("a", LowBit, adamw, quantized_state=8), "a compare.QuantizedState, got 8"),
        (lambda: compare.optimizer_op("a", LowBit, adamw, group_keys={"a": 1}), "`group_keys` to be a function"),
        (lambda: compare.optimizer_op("a", LowBit, adamw, group_keys=lambda p: True), "`group_keys` to return a dict"),
    ],
)
def test_a_wrong_declaration_is_refused_by_name(declare, said):
    with pytest.raises(ValueError, match=said):
        declare()
