"""Wrong optimizers that only a group, a resume, a dtype or a large tensor shows, and right ones that look like them."""

import dataclasses

import jax.numpy as jnp
import pytest
import torch
from soap import SOAP

import compare
from compare.ops.optimizers import plain
from compare.ops.registry import NAMED
from compare.report.terminal import as_text
from compare.row import Kind, Row


def verify(kernel, name, **options):
    """The report on one of the quick cases of `adamw`."""
    (case,) = [case for case in NAMED["adamw"].cases if case.name == name and case.quick]
    return compare.verify(dataclasses.replace(NAMED["adamw"], cases=[case]), kernel, **options)


def changing(options_of):
    """An AdamW that steps each parameter with the options that `options_of(optimizer, param, group)` changes."""

    class Changing(plain.AdamW):
        def _step_one(self, param, grad, group):
            super()._step_one(param, grad, group | options_of(self, param, group))

    return Changing


# Options in groups


class OneDecay(changing(lambda self, param, group: {"weight_decay": self.decay})):
    def __init__(self, params, lr, weight_decay):
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
        torch.optim.Optimizer.__init__(self, params, defaults)
        self.decay = weight_decay


def test_an_option_that_the_groups_do_not_keep_fails_unless_it_is_fixed():
    report = verify(OneDecay, "groups=three-fp32")
    assert report.exit_status == 1 and "it ignores the weight_decay that its group sets" in as_text(report)
    compare.assert_matches("adamw", OneDecay, pattern="groups=three-fp32", where={"weight_decay": 0.1}, strict=True)


def test_a_groups_zero_is_not_the_lack_of_a_value():
    def falling_back(self, param, group):
        return {"weight_decay": group["weight_decay"] or self.defaults["weight_decay"]}

    assert verify(changing(falling_back), "groups=overriding-fp32").exit_status == 1


@pytest.mark.parametrize("reads", [True, False])
def test_groups_may_keep_an_option_under_other_names(reads):
    def joined(self, param, group):
        source = group if reads else self.defaults
        return {"betas": (source["beta1"], source["beta2"])}

    class Renaming(changing(joined)):
        def __init__(self, params, lr, betas):
            defaults = {"lr": lr, "eps": 1e-8, "weight_decay": 0.01, "amsgrad": False}
            torch.optim.Optimizer.__init__(self, params, defaults | {"beta1": betas[0], "beta2": betas[1]})

    report = verify(Renaming, "groups=three-fp32", strict=True)
    assert report.exit_status == (0 if reads else 1), as_text(report)


def test_an_option_may_be_refused_loudly_in_a_group():
    class Refusing(OneDecay):
        def add_param_group(self, group):
            if "weight_decay" in group:
                raise ValueError("weight_decay is the same for all groups")
            super().add_param_group(group)

    assert verify(Refusing, "groups=three-fp32", strict=True).ok


# Resuming


class Forgets(plain.AdamW):
    def load_state_dict(self, saved):
        pass


class DropsTheMaximum(plain.AdamW):
    def state_dict(self):
        saved = super().state_dict()
        state = {i: {name: x for name, x in each.items() if name != "most"} for i, each in saved["state"].items()}
        return saved | {"state": state}


class CountsOutsideItsState(plain.AdamW):
    steps = 0

    def step(self):
        self.steps += 1
        super().step()

    def direction(self, grad, param, state, step, group):
        return super().direction(grad, param, state, self.steps, group)


class KeepsItsOwnEps(plain.AdamW):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.param_groups[0]["eps"] = self.defaults["eps"]


class CannotLoad(plain.AdamW):
    def load_state_dict(self, saved):
        raise KeyError("exp_avg")


class WideState(plain.AdamW):
    """torch's `load_state_dict` casts its fp32 moments to the parameter's dtype."""

    def direction(self, grad, param, state, step, group):
        wide = self.state[param].setdefault("wide", {})
        wide.update({name: x.float() for name, x in wide.items()})
        return super().direction(grad, param, wide, step, group)

    def _step_one(self, param, grad, group):
        step = self.state[param]["step"] = self.state[param].get("step", 0) + 1
        direction = self.direction(grad.float(), param, {}, step, group)
        param.copy_(param.float() * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction)


class SavesNothing(plain.AdamW):
    def state_dict(self):
        return super().state_dict() | {"state": {}}


class OwnGenerator(plain.AdamW):
    """It rounds the parameter at random, by a generator that it does not save."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.generator = torch.Generator().manual_seed(0)

    def _step_one(self, param, grad, group):
        wide = param.float()
        self.state[wide] = self.state[param]
        super()._step_one(wide, grad, group)
        self.state[param] = {name: x.to(param) if name != "step" else x for name, x in self.state.pop(wide).items()}
        bits = wide.view(torch.int32)
        noise = torch.randint(2**16, bits.shape, generator=self.generator).to(bits)
        bits.add_(noise).bitwise_and_(-(2**16))
        param.copy_(wide)


class OwnGeneratorAndCount(CountsOutsideItsState, OwnGenerator):
    pass


@pytest.mark.parametrize(
    ("kernel", "case", "status", "said"),
    [
        (Forgets, "usual-fp32", "fail", "loading drops or changes state.0.m"),
        (DropsTheMaximum, "amsgrad=true-fp32", "fail", "not saved or not loaded"),
        (CountsOutsideItsState, "usual-fp32", "fail", "not saved or not loaded"),
        (KeepsItsOwnEps, "usual-fp32", "fail", "the new constructor's eps in place"),
        (CannotLoad, "usual-fp32", "fail", "KeyError"),
        (WideState, "usual-bf16", "fail", "loading drops or changes state.0.wide.m"),
        (SavesNothing, "usual-fp32", "unsupported", "it saves no state"),
        (OwnGenerator, "usual-bf16", "unsupported", "one more rounding may explain"),
        (OwnGeneratorAndCount, "usual-bf16", "fail", "not saved or not loaded"),
    ],
)
def test_losing_a_state_fails_and_saving_none_is_partial(kernel, case, status, said):
    report = verify(kernel, case)
    (row,) = [row for row in report.rows if row.status in ("fail", "unsupported")]
    assert (row.check, row.status) == ("resume", status) and said in row.reason, row.reason


# Dtypes and large tensors


@pytest.mark.parametrize(
    ("is_on_its_path", "case"),
    [
        (lambda param, group: param.dtype is torch.bfloat16, "maximize=true-bf16"),
        (lambda param, group: param.dtype != group["params"][0].dtype, "maximize=true,parameters=mixed-fp32"),
        (lambda param, group: param.numel() > 2**16 and param.numel() % 4096 == 0, "maximize=true,parameters=blocks"),
    ],
    ids=["bf16", "mixed", "blocks"],
)
def test_an_option_that_one_path_ignores_fails(is_on_its_path, case):
    kernel = changing(lambda self, param, group: {"maximize": False} if is_on_its_path(param, group) else {})
    name = next(each.name for each in NAMED["adamw"].cases if each.quick and case in each.name)
    assert verify(kernel, name).exit_status == 1


class Quantised(torch.Tensor):
    """As a low-bit optimizer's state: codes and scales, inside a tensor that supports next to no operation."""

    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def with_extra_state(extra):
    class Extra(torch.optim.AdamW):
        def step(self):
            super().step()
            for param, state in self.state.items():
                state["extra"] = extra(param)

    return Extra


@pytest.mark.parametrize(
    ("extra", "tensor"),
    [
        (lambda p: p.new_full((3,), torch.nan), "p0.extra"),
        (lambda p: [p.new_tensor(torch.inf)], "p0.extra.0"),
        (lambda p: Quantised(p.to(torch.uint8), p.new_zeros(2) / 0), "p0.extra.scales"),
        (lambda p: Quantised(p.to(torch.uint8), p.new_ones(2)), None),
        (lambda p: p.new_empty(7), None),
    ],
    ids=["unmatched", "nested", "subclass", "finite subclass", "unused workspace"],
)
def test_a_state_must_be_finite_in_any_form(extra, tensor):
    report = verify(with_extra_state(extra), "gradients=zero-fp32")
    if tensor:
        assert (report.failures[0].tensor, report.failures[0].kind) == (tensor, Kind.NOT_FINITE)
    else:
        assert report.ok, as_text(report)


# Budgets that judge nothing


@pytest.mark.parametrize("case", ["usual-fp32", "usual-bf16"])
def test_a_soap_with_no_preconditioner_gets_no_pass_from_its_first_step_or_its_vector(case):
    report = compare.verify(SOAP, pattern=case)
    statuses = {row.tensor: row.status for row in report.rows if row.result == "update"}
    assert statuses["p1.update"] == "pass" and "pass" not in (statuses["p0.update"], statuses["p2.update"])
    assert not report.ok


@pytest.mark.parametrize(("sharp_steps", "status"), [(1, "inconclusive"), (5, "inconclusive"), (8, "pass")])
def test_sharp_early_steps_do_not_make_up_for_blind_later_ones(sharp_steps, status):
    def reference(lr=0.1):
        def update(g, t, p):
            offset = jnp.where(t < sharp_steps, 0.0, 1e9) * jnp.abs(g)
            return -lr * (g + offset - offset), t + 1

        return lambda p: jnp.zeros((), int), update

    report = compare.verify(compare.optimizer_op("a", torch.optim.SGD, reference), pattern="usual-fp32")
    assert {row.status for row in report.rows if row.result == "update"} == {status}
    assert report.exit_status == (0 if status == "pass" else 3)


def test_a_parameter_needs_most_cases_of_some_dtype_to_be_judged():
    def report(*of_the_matrix):
        rows = [Row("a", "vector", "trajectory", "p1.update", "pass", dtype="fp32")]
        for i, (dtype, passes) in enumerate(of_the_matrix):
            status, kind = ("pass", None) if passes else ("inconclusive", Kind.TOO_NOISY)
            rows.append(Row("a", str(i), "trajectory", "p0.update", status, kind=kind, dtype=dtype))
        return compare.Report(["a"], rows)

    blind = report(("fp32", True), ("fp32", False), ("fp32", False), ("bf16", False))
    assert blind.exit_status == 3 and "too few cases could judge p0.update" in as_text(blind)
    assert report(("fp32", True), ("bf16", False), ("bf16", False)).ok


@pytest.mark.parametrize("case", ["usual-fp32", "usual-bf16", "schedule=lr-fp32", "amsgrad=true-bf16"])
def test_an_error_of_the_reported_sensitivity_fails(case):
    def row(gain):
        kernel = changing(lambda self, param, group: {"lr": gain * group["lr"]})
        return next(row for row in verify(kernel, case).rows if row.tensor == "p0.update")

    sensitivity = row(1).sensitivity
    statuses = [row(1 + factor * sensitivity).status for factor in (1.2, -1.2, 0.05)]
    assert sensitivity > 0 and statuses == ["fail", "fail", "pass"]


def test_an_fp32_parameter_in_a_mixed_group_does_not_count_as_a_sharp_result_in_bf16():
    report = compare.verify("adamw", pattern="parameters=mixed-bf16")
    rows = [row for row in report.rows if row.result == "update" and row.check == "trajectory"]
    sharpest = {dtype: min(row.sensitivity for row in rows if row.dtype == dtype) for dtype in ("bf16", "fp32")}
    assert sharpest["fp32"] < 1e-3 < sharpest["bf16"]


# Explanations


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda u, grad: u, "is rounded to bf16"),
        (lambda u, grad: u + 0.05 * grad.roll(1), "the maths differs: the error is too large"),
        (lambda u, grad: 1.002 * u, "the error is systematic"),
    ],
    ids=["only rounding", "a larger error", "a small wrong scale"],
)
def test_a_state_in_bf16_is_blamed_only_for_an_error_of_its_size_and_kind(spoil, said):
    class Narrow(plain.AdamW):
        def direction(self, grad, param, state, step, group):
            direction = super().direction(grad, param, state, step, group)
            state.update({name: x.bfloat16().float() for name, x in state.items()})
            return spoil(direction, grad)

    (explanation,) = [row.explanation for row in verify(Narrow, "usual-fp32").failures if row.explanation]
    assert said in explanation
