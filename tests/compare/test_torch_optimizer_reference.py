"""A torch optimizer as the reference of another."""

import functools
import math

import optax
import pytest
import torch
from unusual_optimizers import ClippedAdam, Insists, Prodigy, ScheduleFree, TwoRules

import compare
from compare.budget.stepping.scalars import ScalarErrors
from compare.ops.optimizers import plain
from compare.report.terminal import as_text


class InSingles(plain.AdamW):
    """As a Triton kernel: it gets its options in fp32, and computes the bias corrections in fp32 too."""

    gain = 1.0

    def direction(self, grad, param, state, step, group):
        singles = {"betas": torch.tensor(group["betas"]).unbind()}
        return self.gain * super().direction(grad, param, state, torch.tensor(float(step)), group | singles)


ADAMW = compare.optimizer_op("fused", functools.partial(torch.optim.AdamW, fused=True), torch.optim.AdamW)


@pytest.mark.parametrize(
    "case",
    [
        "usual-fp32",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("usual-bf16", "missing=sometimes-fp32", "groups=late-fp32", "schedule=momentum-fp32")
        ),
    ],
)
def test_a_fused_step_is_the_same_as_the_slow_one_and_a_wrong_one_is_not(case):
    class Off(InSingles):
        gain = 1.001 if case.endswith("fp32") else 1.1

    for kernel in (None, InSingles):
        compare.assert_matches(ADAMW, kernel, pattern=case, strict=True)
    assert compare.verify(ADAMW, Off, pattern=case).exit_status == 1


@pytest.mark.slow
def test_an_ignored_option_is_named():
    def undecayed(params, lr, weight_decay):
        return torch.optim.AdamW(params, lr, weight_decay=0)

    assert "as if weight_decay were 0" in as_text(compare.verify(ADAMW, undecayed, pattern="usual-fp32"))


def test_the_options_are_the_classs_own_in_the_combinations_that_it_takes():
    class Mine(torch.optim.SGD):
        def __init__(self, params, warmup_steps=3, **options):
            super().__init__(params, **options)

    op = compare.optimizer_op("a", torch.optim.SGD, Mine)
    assert op.space.options["momentum"] == (0.0, 0.3) and op.space.options["warmup_steps"] == (3,)
    assert not {"foreach", "fused"} & op.space.options.keys()
    nesterov = [case.choice for case in op.cases if case.choice["nesterov"]]
    assert nesterov and all(choice["momentum"] and not choice["dampening"] for choice in nesterov)
    compare.assert_matches(op, pattern="groups=overriding-fp32", strict=True)


class WithMasters(torch.optim.Optimizer):
    """It keeps its tensors outside `state`: copies of the parameters, and an optimizer of its own."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.pairs = [(p, p.detach().float().clone()) for p in self.param_groups[0]["params"]]
        self.inner = torch.optim.SGD([master for _, master in self.pairs], lr, momentum=0.9)

    def step(self):
        for p, master in self.pairs:
            master.grad = p.grad.float()
        self.inner.step()
        for p, master in self.pairs:
            p.data.copy_(master)


def bound(kind, **fixed):
    return lambda params, lr=0.1: kind(params, lr, **fixed)


class Halved(TwoRules):
    def direction(self, p, group):
        return super().direction(p, group) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "wrong", "declared"),
    [
        (WithMasters, bound(torch.optim.SGD, momentum=0.899), {}),
        (bound(Insists), bound(torch.optim.SGD, weight_decay=0.01), {}),
        (bound(ScheduleFree), bound(ScheduleFree, fault="eval does nothing"), {}),
        (TwoRules, Halved, {"group_keys": lambda p: {"use_sign": p.ndim == 2}}),
        (bound(ClippedAdam), bound(ClippedAdam, fault="each tensor"), {}),
        (bound(Prodigy), bound(Prodigy, gain=1.01), {"vary": {"lr": [3.0]}}),
    ],
    ids=["tensors outside its state", "closure", "modes", "keys", "global norm", "shared step size"],
)
def test_a_reference_may_be_any_kind_of_optimizer(reference, wrong, declared):
    op = compare.optimizer_op("a", reference, reference, **declared)
    judged = [row.status for row in compare.verify(op, pattern="usual-fp32").rows if row.result == "update"]
    assert judged == ["pass"] * 3
    assert "trajectory" in {row.check for row in compare.verify(op, wrong, pattern="usual-fp32").failures}


def test_a_case_that_the_reference_raises_on_is_not_judged_and_no_other_is_excused():
    class OneGroup(torch.optim.SGD):
        def step(self):
            if len(self.param_groups) > 1:
                raise RuntimeError("one group only")
            super().step()

    for kernel in (torch.optim.SGD, OneGroup):
        report = compare.verify(compare.optimizer_op("a", kernel, OneGroup), pattern="groups=three-fp32")
        assert (
            report.exit_status == 3 and "cannot take this case: RuntimeError: one group only" in report.rows[0].reason
        )
    assert (
        compare.verify(compare.optimizer_op("a", OneGroup, torch.optim.SGD), pattern="groups=three-fp32").exit_status
        == 1
    )


def test_what_cannot_be_a_reference_is_refused_by_name():
    class Noisy(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data += torch.randn_like(p)

    with pytest.raises(ValueError, match="it draws random numbers"):
        compare.verify(compare.optimizer_op("a", Noisy, Noisy), pattern="usual-fp32")
    with pytest.raises(ValueError, match="a default for rho"):
        compare.optimizer_op("a", torch.optim.SGD, lambda params, rho: torch.optim.SGD(params))
    with pytest.raises(ValueError, match="raises when it is built with lr=-1"):
        compare.optimizer_op("a", torch.optim.SGD, torch.optim.SGD, vary={"lr": [-1.0]})
    with pytest.raises(ValueError, match="`read_state` cannot apply"):
        compare.optimizer_op("a", torch.optim.SGD, torch.optim.SGD, read_state=lambda optimizer, param: {})
    with pytest.raises(ValueError, match="all in torch or all in JAX"):
        compare.optimizer_op("a", torch.optim.SGD, torch.optim.SGD, forms={"b": lambda: optax.sgd(1)})


def test_a_python_number_gets_the_error_that_fp32_would_give_it():
    errors = ScalarErrors()
    options = errors.of_options({"beta": 0.999, "lr": 0.1})
    correction = 1 - options["beta"] ** 2
    in_singles = float(1 - torch.tensor(0.999) ** 2)
    assert correction == 1 - 0.999**2
    assert abs(in_singles / correction - 1) < errors.relative(correction) < 1e-4
    assert errors.relative(math.sqrt(correction)) == pytest.approx(errors.relative(correction) / 2)
    assert errors.relative(-3 * options["lr"]) < 2e-7
