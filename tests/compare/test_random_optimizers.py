"""What `optimizer_op` offers beyond a plain reference: random draws, a state that is read, marks, and own cases."""

import dataclasses
import runpy

import jax.numpy as jnp
import optax
import pytest
import torch
from helpers import ROOT

import compare
import jax_ref
from compare.harness.draws import DrawRecorder
from compare.report.terminal import as_text
from compare.row import Kind

EXAMPLE = runpy.run_path(ROOT / "examples/sgld.py")
SGLD = EXAMPLE["SGLD"]


def langevin(noise):
    """The example's optimizer, with `noise(p, size, step)` as its random term."""

    class Langevin(EXAMPLE["Langevin"]):
        steps = 0

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p.add_(p.grad, alpha=-group["lr"])
                    p.add_(noise(p, (2 * group["lr"] * group["temperature"]) ** 0.5, self.steps))
            self.steps += 1

    return Langevin


@pytest.mark.parametrize("case", ["usual-bf16", "missing=sometimes-fp32", "groups=late-fp32", "schedule=lr-fp32"])
def test_the_example_passes_on_its_own_draws(case):
    assert (ROOT / "examples/sgld.py").read_text() in (ROOT / "docs/optimizers.md").read_text()
    report = compare.assert_matches(SGLD, pattern=case, strict=True)
    assert "could not be matched" not in as_text(report)


@pytest.mark.parametrize(
    "noise",
    [
        lambda p, size, step: size * torch.randn(p.numel(), device=p.device).view_as(p),
        lambda p, size, step: torch.empty_like(p).normal_(std=size),
        lambda p, size, step: torch.normal(0.0, size, p.shape, device=p.device),
        lambda p, size, step: size * torch.randn_like(p) + 0 * torch.rand_like(p),
    ],
    ids=["flat", "normal_", "normal", "and a uniform"],
)
def test_how_the_draw_is_spelt_does_not_matter(noise):
    compare.assert_matches(SGLD, langevin(noise), pattern="usual-fp32", strict=True)


def test_noise_that_is_a_little_too_strong_fails():
    hot = langevin(lambda p, size, step: 1.001 * size * torch.randn_like(p))
    assert {row.step for row in compare.verify(SGLD, hot, pattern="usual-fp32").failures} == {0}


def test_noise_that_repeats_fails_although_the_reference_follows_it():
    def noise(p, size, step):
        return size * torch.randn(p.shape, generator=torch.Generator().manual_seed(p.numel() + step)).to(p)

    (row,) = compare.verify(SGLD, langevin(noise), pattern="usual-fp32").failures
    assert (row.tensor, row.reason) == ("p2", "first bad step 0; its random draws repeat earlier ones")


def test_an_optimizer_that_draws_nothing_does_not_pass():
    report = compare.verify(SGLD, langevin(lambda p, size, step: 0), pattern="usual-fp32")
    assert {row.status for row in report.rows if row.check == "trajectory"} == {"inconclusive"}
    assert report.exit_status == 3 and "could not be matched" in as_text(report)


def test_draws_that_cannot_be_matched_do_not_excuse_a_gross_error():
    report = compare.verify(SGLD, langevin(lambda p, size, step: 20 * p.grad), pattern="usual-fp32")
    assert report.exit_status == 1


def test_a_randomness_of_ones_own_supplies_what_a_kernel_draws_unseen():
    def hidden(p, step):
        return torch.sin(torch.arange(p.numel()) ** 2 * (1.1 + step) + p.shape[0]).view(p.shape).to(p)

    class Seeded(compare.Randomness):
        def matched(self, step):
            return [(hidden(p, step.number),) for p in step.params]

        def independent(self, step, draw):
            return [(draw.normal(*p.shape),) for p in step.params]

    op = compare.optimizer_op("a", None, EXAMPLE["reference"], draws=Seeded(), cases=[short_case()])
    compare.assert_matches(op, langevin(lambda p, size, step: size * hidden(p, step)), strict=True)
    late = langevin(lambda p, size, step: size * hidden(p, max(0, step - 1)))
    assert [row.step for row in compare.verify(op, late).failures] == [1]


def test_the_recorder_gives_standard_values_in_order_and_forces_only_single_coins():
    torch.manual_seed(0)
    with DrawRecorder(force_coins=True) as recorder:
        shifted = torch.empty(500).normal_(3.0, 2.0)
        ranged = torch.empty(500).uniform_(-4, to=4)
        coin, many = torch.rand(()), torch.rand(500)
        torch.ones(3)
    assert [draw.distribution for draw in recorder.draws] == ["normal", "uniform", "uniform", "uniform"]
    expected = [(shifted - 3) / 2, (ranged + 4) / 8, coin, many]
    torch.testing.assert_close([draw.values.float() for draw in recorder.draws], expected)
    assert coin < 1e-3 and many.mean() > 0.4


def short_case(dtype=torch.float32, **options):
    def plan(draw):
        return {
            "params": [draw.normal(16, 16)],
            "gradients": lambda draw, step: [draw.normal(16, 16)],
            "steps": 4,
            "options": {"lr": 0.1} | options,
        }

    return compare.Case("short", plan, dtype, checks=())


def sgd(name="trace", **declared):
    def read_state(optimizer, p):
        return {f"0.{name}": optimizer.state[p]["momentum_buffer"]}

    def reference(lr=0.1, momentum=0.9):
        return optax.sgd(lr, momentum)

    return compare.optimizer_op(
        "a", torch.optim.SGD, reference, read_state=read_state, cases=[short_case()], **declared
    )


def test_a_state_that_is_read_is_judged_before_its_fault_reaches_an_update():
    class Spoiled(torch.optim.SGD):
        steps = 0

        def step(self):
            super().step()
            self.steps += 1
            if self.steps == 4:
                next(iter(self.state.values()))["momentum_buffer"].mul_(1.001)

    rows = compare.assert_matches(sgd(state_flaws=lambda state: []), strict=True).rows
    assert [(row.check, row.tensor) for row in rows] == [
        ("trajectory", "p0.update"),
        ("trajectory", "p0.0.trace"),
        ("drift", "p0.update"),
        ("properties", "state"),
    ]
    assert [(row.tensor, row.step) for row in compare.verify(sgd(), Spoiled).failures] == [("p0.0.trace", 3)]
    with pytest.raises(ValueError, match=r"`read_state` gives '0.velocity', but .* are \['0.trace'\]"):
        compare.verify(sgd("velocity"))


class Cubing(torch.optim.Optimizer):
    """It steps along G G^T G, multiplied in `product_dtype`. `cheats` multiplies in bf16 whatever that says."""

    cheats = False

    def __init__(self, params, lr, product_dtype):
        super().__init__(params, {"lr": lr, "product_dtype": product_dtype})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            G = p.grad.to(torch.bfloat16 if self.cheats else group["product_dtype"] or p.dtype)
            p.add_((G @ G.T @ G).to(p.dtype), alpha=-group["lr"])


@pytest.mark.parametrize("marked", [True, False])
def test_an_option_may_say_in_which_dtype_the_products_are(marked):
    traces = []

    def with_marks(lr=0.1, product_dtype=None, *, marks=jax_ref.EXACT, matmul_marks=jax_ref.EXACT):
        def update(G, state, p):
            traces.append(G)
            cube = matmul_marks.stored(matmul_marks.dot("ij,jk->ik", matmul_marks.dot("ij,kj->ik", G, G), G))
            return marks.stored(p - lr * cube) - p, state

        return lambda p: (), update

    def without_marks(lr=0.1, product_dtype=None):
        return lambda p: (), lambda G, state, p: (-lr * jnp.matmul(G @ G.T, G), state)

    op = compare.optimizer_op(
        "a",
        Cubing,
        with_marks if marked else without_marks,
        cases=[short_case(product_dtype=None), dataclasses.replace(short_case(product_dtype=torch.bfloat16), name="b")],
        matmul_dtype=lambda options: options["product_dtype"],
        not_for_update=("product_dtype",),
    )
    compare.assert_matches(op, strict=True)
    assert len(traces) == (2 if marked else 0)  # One exact step and one noisy step serve both dtypes and every lr.
    report = compare.verify(op, type("Cheating", (Cubing,), {"cheats": True}))
    assert [(row.case, row.kind) for row in report.failures] == [("short", Kind.OVER_BUDGET)]


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ({"draws": [compare.Normal()]}, "expected `draws` to be a function"),
        ({"state_flaws": lambda state: []}, "`state_flaws` needs `read_state`"),
        ({"not_for_update": ["temprature"]}, "Did you mean 'temperature'"),
        ({"cases": [short_case()], "vary": {"lr": [0.1]}}, "which `cases` replaces"),
        ({"cases": [dataclasses.replace(short_case(), checks="tangent")]}, "'tangent' cannot apply to an optimizer"),
        ({"differentiable": ["x"]}, "`differentiable` cannot apply to an optimizer"),
    ],
)
def test_an_argument_that_cannot_apply_is_an_error(declared, said):
    with pytest.raises(ValueError, match=said):
        compare.optimizer_op("a", EXAMPLE["Langevin"], EXAMPLE["reference"], **declared)


def test_draws_that_are_not_a_list_are_refused_by_name():
    op = compare.optimizer_op("a", SGLD.kernel, SGLD.reference, draws=lambda p, options: compare.Normal(p.shape))
    with pytest.raises(ValueError, match="expected `draws` to return a list"):
        compare.verify(op, pattern="usual-fp32")
