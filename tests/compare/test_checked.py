"""A pass means that it was checked, and a failure that the kernel is to blame."""

import dataclasses
import errno

import jax
import numpy as np
import pytest
import torch
from helpers import failed, one_case

import compare
from compare import Case, Groups, Op
from compare.ops import OPS
from compare.ops.kda import KdaInputs
from compare.ops.psgd_quad import psgd_inputs
from compare.report.terminal import as_text
from torch_impl import PSGDQuad

CASE = Case("case", lambda draw: {"inp": draw.normal(8, 64)}, checks=())


def op(kernel=lambda inp: 2 * inp, reference=lambda inp: 2 * inp, cases=(CASE,), **fields):
    return Op("double", kernel, reference, cases, **fields)


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


class WrongBackward(NoBackward):
    @staticmethod
    def backward(ctx, dy):
        return 3 * dy


@torch.library.custom_op("kerntwin_tests::double", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize("kernel", [lambda x: 2 * x.detach(), NoBackward.apply, custom_op])
def test_a_missing_backward_fails_unless_none_is_asked_for(kernel):
    declared = op(kernel, differentiable=("inp",))
    (row,) = compare.verify(declared).failures
    assert (row.kind, "--forward-only" in row.reason) == ("no_backward", True)
    report = compare.verify(declared, forward_only=True, strict=True)
    assert (report.ok, "No gradient was judged" in as_text(report)) == (True, True)


def test_on_a_built_in_op_no_backward_at_all_is_a_partial_pass_but_a_patchy_one_fails():
    inputs = KdaInputs("plain", 5, 1, 16, 16)
    cases = [Case(str(dtype), inputs, dtype, checks=()) for dtype in (torch.float32, torch.float16)]
    kda = dataclasses.replace(OPS["kda_chunk"], cases=cases)

    def patchy(q, *args, **options):
        with torch.set_grad_enabled(q.dtype == torch.float32):
            return kda.plain(q, *args, **options)

    report = compare.verify(kda, torch.no_grad()(kda.plain))
    assert (report.ok, report.partial) == (True, True)
    assert "PASS, partial (2 of 2 cases were judged, 2 of them only in part)" in as_text(report)
    assert compare.verify(kda, torch.no_grad()(kda.plain), strict=True).exit_status == 3
    assert [(row.case, row.kind) for row in compare.verify(kda, patchy).failures] == [("torch.float16", "no_backward")]


def passes_on(x):
    try:
        return x.to(torch.float8_e4m3fn).cumprod(0)
    except NotImplementedError:
        raise


@pytest.mark.parametrize(
    "kernel", [lambda x: x.to_sparse().unfold(0, 2, 2), lambda x: torch.nn.Module()(x), passes_on], ids=range(3)
)
def test_torchs_own_not_implemented_error_is_no_refusal(kernel):
    (row,) = compare.verify(op(kernel)).rows
    assert (row.status, row.kind, "raised: NotImplementedError" in row.reason) == ("fail", "raised", True)


def test_an_exception_shows_the_users_own_line_and_keeps_its_traceback():
    def kernel(x):
        return torch.nn.functional.layer_norm(x, (3,))

    report = compare.verify(op(kernel))
    assert f"{__file__}:{kernel.__code__.co_firstlineno + 1}, in kernel" in as_text(report)
    assert "in layer_norm" in report.to_json()["rows"][0]["traceback"]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA"),
        OSError(errno.ENOSPC, "No space left on device"),
        RuntimeError("CUDA error 2: CUDA_ERROR_OUT_OF_MEMORY"),  # the driver's name for it
        RuntimeError("cudaErrorMemoryAllocation"),  # the runtime's
    ],
)
def test_running_out_of_room_blames_nobody_and_is_no_pass(error):
    def kernel(inp):
        if len(inp) == 3:
            raise error
        return 2 * inp

    report = compare.verify(op(kernel, cases=[CASE, Case("large", lambda draw: {"inp": draw.normal(3)})]))
    assert (report.exit_status, report.rows[-1].kind, report.failures) == (3, "out_of_room", [])


@pytest.mark.gpu
def test_a_kernel_is_not_blamed_for_a_fault_that_follows_a_full_card():
    errors = [None, "out of memory"]

    def kernel(inp):
        if error := errors.pop(0) if errors else "an illegal memory access was encountered":
            raise RuntimeError(f"CUDA error: {error}")
        return 2 * inp

    report = compare.verify(op(kernel, cases=[dataclasses.replace(CASE, checks=("determinism", "layout"))]))
    assert (report.exit_status, report.rows[-1].kind, report.failures) == (3, "out_of_room", [])


def test_a_case_that_cannot_be_drawn_blames_nobody_and_is_no_pass():
    report = compare.verify(op(cases=[CASE, Case("broken", lambda draw: 1 / 0)]))
    assert (report.exit_status, report.rows[-1].kind, report.failures) == (3, "judge_broke", [])
    assert __file__ in report.rows[-1].location


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"differentiable": ("Inp",)}, "`differentiable` has 'Inp', which is not an input. Did you mean 'inp'?"),
        ({"differentiable": ("w",), "reference": lambda **x: x["inp"]}, "`differentiable` has 'w'"),
        ({"static": ("lengths",)}, "`static` has 'lengths', which is not an input. Expected one of: inp"),
        ({"not_widened": ("imp",)}, "`not_widened` has 'imp'"),
        ({"mutates": ("dyy",)}, "Did you mean 'dy'?"),
        ({"output_dtypes": {"Y": torch.float32}}, "Did you mean 'y'?"),
        ({"axes": {"out": ("a", "b")}}, "`axes` has 'out'"),
        ({"axes": {"y": ("a", "b", "c")}}, "gives y the 3 axes ('a', 'b', 'c'), but its shape is [8, 64]"),
        ({"axes": {"inp": "token"}}, "gives inp the 1 axes"),
        ({"axes": {"y": ("token", "c")}, "tile": {"tokens": 1}}, "Did you mean 'token'?"),
        ({"groups": Groups("expert", "ids", "expert")}, "`groups` has 'ids'"),
        ({"outputs": ("dinp",), "differentiable": ("inp",)}, "two results are named 'dinp'"),
        ({"cases": [dataclasses.replace(CASE, window={"row": slice(1)})]}, "`window` has 'row'"),
        (
            {"differentiable": "inp", "cases": [dataclasses.replace(CASE, cotangents={"dy": 1})]},
            "`cotangents` has 'dy'",
        ),
        ({"reference": lambda input: 2 * input}, "`draw` has 'inp', which is not an argument of the reference"),
        ({"reference": lambda inp, w: w * inp}, "the reference needs 'w'"),
        ({"reference": lambda inp: 2 * np.asarray(inp)}, "write it with jax.numpy"),
        ({"reference": lambda inp: inp if jax.numpy.sum(inp) > 0 else -inp}, "jnp.where in place of an `if`"),
    ],
)
def test_a_wrong_declaration_is_named(fields, message):
    with pytest.raises(ValueError, match="op double, case case: ") as caught:
        compare.verify(op(**fields))
    assert message in str(caught.value)


def test_a_bare_string_is_one_name():
    assert failed(compare.verify(op(WrongBackward.apply, differentiable="inp", outputs="out"))) == {"dinp"}


SCALE = 2.0


def scaled(carry, x):
    return carry, x * SCALE


@pytest.mark.parametrize(
    "reference",
    [lambda inp: inp * SCALE, jax.jit(lambda inp: inp * SCALE), lambda inp: jax.lax.scan(scaled, 0, inp)[1]],
    ids=["plain", "jit", "scan"],
)
def test_the_reference_is_the_current_one(reference, monkeypatch):
    declared = op(reference=reference)
    assert compare.verify(declared).ok
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert failed(compare.verify(declared)) == {"y"}


@pytest.mark.parametrize("step", [1, 4])
def test_convergence_sees_a_nan_in_any_parameter_at_any_step(step):
    def course(draw):
        return psgd_inputs([(4,), (4,)], 5)(draw) | {"target": lambda grads: grads, "within": 0.01}

    class Descent(torch.optim.SGD):
        spoiled, t = None, -1

        def __init__(self, params, lr, seed):
            super().__init__(params, lr)

        def step(self):
            super().step()
            self.t += 1
            self.param_groups[0]["params"][1].data *= torch.nan if self.t == self.spoiled else 1

    assert compare.verify(one_case("psgd_quad", course), Descent).ok
    Descent.spoiled = step
    assert [row.kind for row in compare.verify(one_case("psgd_quad", course), Descent).failures] == ["not_finite"]


def test_a_summary_does_not_drop_what_is_not_finite():
    cases = [Case(str(n), lambda draw, n=n: {"inp": draw.normal(n, 64)}, checks=()) for n in (1, 2, 3)]
    measures = {"peak": lambda inputs, results: float(results["y"].max())}
    said = as_text(compare.verify(op(lambda x: x * (torch.nan if len(x) == 2 else 3), cases=cases, measures=measures)))
    assert "largest peak not finite (2)" in said
    assert said.splitlines()[2].split()[-3:-1] == ["2,", "y"]


SETTINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older flag": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "newer flag": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_kernel_may_read_the_matmul_precision_in_any_way_and_the_users_is_restored(setting, tf32):
    matmul, seen = torch.backends.cuda.matmul, set()

    def kernel(x):
        seen.add((torch.get_float32_matmul_precision(), matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return 2 * x

    try:
        setting()
        before = matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
        assert compare.verify(op(kernel, cases=[dataclasses.replace(CASE, tf32=tf32)])).ok
        assert seen == {("high" if tf32 else "highest", tf32, tf32)}
        assert (matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision) == before
        assert (matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")


class Counting(PSGDQuad):
    """It makes state of its own in its first step, and relies on it afterwards."""

    def step(self, closure=None):
        new = [p for p in self.param_groups[0]["params"] if not self.state.get(p)]
        super().step()
        for p in self.param_groups[0]["params"]:
            self.state[p]["Quota"] = torch.zeros(()) if p in new else self.state[p]["Quota"] + 1


@pytest.mark.slow
def test_a_subclass_with_more_state_is_judged_on_cases_and_on_a_dump(tmp_path, unexplained):
    class Hasty(Counting):
        def step(self, closure=None):
            self.param_groups[0]["lr_preconditioner"] = 0.2
            super().step()

    assert compare.verify(one_case("psgd_quad", psgd_inputs([(8, 8)], 2)), Counting).ok
    grad = compare.Draw(0, "", torch.float32, "cpu").normal(9, 4)
    torch.save({"param": 0 * grad, "grad": grad}, path := str(tmp_path / "step.pt"))
    assert [compare.verify(path, optimizer).exit_status for optimizer in (PSGDQuad, Counting, Hasty)] == [0, 0, 1]


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return dy.mul_(2)


def test_only_a_declared_overwrite_is_allowed():
    def declared(*mutates, kernel=InPlace.apply):
        return op(kernel, cases=[Case("case", CASE.draw)], differentiable=("inp",), mutates=mutates)

    def overshooting(x):
        x.data.as_strided((), (), x.storage_offset() + x.numel()).fill_(0)
        return InPlace.apply(x)

    report = compare.assert_matches(declared("inp", "dy"))
    assert {"determinism", "stale", "layout"} < {row.check for row in report.rows}
    (row,) = compare.verify(declared("inp")).failures
    assert (row.tensor, "mutates=" in row.reason) == ("cotangent of y", True)
    assert failed(compare.verify(declared())) == {"inp", "cotangent of y"}
    assert "past the end" in compare.verify(declared("inp", "dy", kernel=overshooting)).failures[0].reason
