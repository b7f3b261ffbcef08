"""`verify_call` and `assert_close`: one call, with nothing declared."""

import copy
import random

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import failed, python
from torch import nn

import compare
from compare import assert_close, verify_call
from compare.budget.aten.decompositions import OWN

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("unexplained")


def rms_norm(x, weight, eps=1e-6):
    y = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (y * weight).to(x.dtype)


def judged_tensors(report):
    return [row.tensor for row in report.rows if row.is_about_a_result]


@pytest.fixture
def x(draw):
    return draw(BF16).normal(16, 64)


@pytest.fixture
def weight(draw):
    return draw(BF16, seed=1).normal(64)


def test_it_judges_what_requires_a_gradient_and_runs_the_other_checks(x, weight):
    report = assert_close(rms_norm, rms_norm, (x.requires_grad_(), weight), {"eps": 1e-5})
    assert judged_tensors(report) == ["y", "dx"]
    assert {row.check for row in report.rows} >= {"memory", "persistence", "determinism", "layout"}
    assert {row.dtype for row in report.rows} == {"bf16"}
    with torch.no_grad():
        assert judged_tensors(assert_close(rms_norm, rms_norm, (x, weight))) == ["y"]


@pytest.mark.parametrize(
    ("kernel", "wrong"),
    [
        (lambda x, weight: rms_norm(x, weight, 4e-3), {"y"}),
        (lambda x, weight: rms_norm(x + (x - x.detach()) / 16, weight), {"dx"}),
        (lambda x, weight: rms_norm(x, weight).float(), {"y"}),
        (lambda x, weight: rms_norm(x.as_strided((16, 64), (64, 1)), weight), {"sliced", "transposed"}),
    ],
)
def test_a_wrong_kernel_raises_with_its_report(kernel, wrong, x, weight):
    with pytest.raises(AssertionError, match="FAIL") as raised:
        assert_close(kernel, rms_norm, (x.requires_grad_(), weight))
    assert wrong <= failed(raised.value.report) <= wrong | {"dx"}


def test_what_cannot_be_judged_raises_too(x):
    def refuses(x):
        raise NotImplementedError

    with pytest.raises(AssertionError):
        assert_close(refuses, torch.tanh, x)
    with pytest.raises(AssertionError, match="half the truth would pass"):
        assert_close(lambda x: (2 * x, x.clone()), lambda x: (2 * x, x + 1e8 - 1e8), x.float())


def test_a_result_that_is_not_judged_is_no_pass(x):
    class NoBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.tanh())

        @staticmethod
        def backward(ctx, dy):
            raise NotImplementedError("not yet")

    assert verify_call(NoBackward.apply, torch.tanh, x.requires_grad_()).exit_status == 3
    assert_close(NoBackward.apply, torch.tanh, x, forward_only=True)


def test_a_count_among_the_results_does_not_take_the_near_ties_from_a_pooling(x):
    def pooled(x, gain=1.0):
        return F.max_pool1d((x + (gain - 1) * (x - x.detach())).sigmoid(), 4), torch.tensor(1, device=x.device)

    assert_close(pooled, pooled, x.requires_grad_())
    assert failed(verify_call(lambda x: pooled(x, 1.1), pooled, x)) == {"dx"}


def test_the_reference_may_be_in_jax(x):
    assert judged_tensors(assert_close(F.silu, lambda x: jax.nn.silu(x), x.requires_grad_())) == ["y", "dx"]
    assert not verify_call(F.gelu, lambda x: jax.nn.silu(x), x).ok


@pytest.mark.parametrize(
    ("reference", "error"), [(lambda x: torch.mm(x, x), RuntimeError), (lambda x: jax.numpy.dot(x, x), TypeError)]
)
def test_the_references_own_exception_is_raised(reference, error, x):
    with pytest.raises(error, match="shape"):
        verify_call(torch.tanh, reference, x)


def add_and_norm(x, residual, out):
    residual += x
    return torch.mul(residual, 0.5, out=out)


def returns_nothing(x, residual, out):
    add_and_norm(x, residual, out)


def test_what_the_reference_writes_is_a_result(x):
    args = (x, x.flip(0), (x + x.flip(0)) * 0.5)
    for kernel in (add_and_norm, returns_nothing):
        assert judged_tensors(assert_close(kernel, add_and_norm, args)) == ["written.residual", "written.out"]
    # `out` still holds the right values from an earlier call, which must earn nothing.
    assert "written.out" in failed(verify_call(lambda x, residual, out: residual.add_(x) * 0.5, add_and_norm, args))
    assert failed(verify_call(lambda x, r, out: torch.mul(r + x, 0.5, out=out), add_and_norm, args)) == {
        "written.residual"
    }


def test_any_other_write_fails_and_names_the_option(x):
    (row,) = verify_call(lambda x: x.tanh_(), lambda x: x.tanh(), x).failures
    assert (row.tensor, "mutates=" in row.reason) == ("x", True)
    assert_close(lambda x: x.tanh_(), lambda x: x.tanh(), x, mutates="x")


def test_a_mask_leaves_out_what_nobody_reads_and_no_more(x):
    real = (torch.arange(16, device=x.device) < 12)[:, None]

    def kernel(x, rows=12):
        x.register_hook(lambda dx: dx.where(real, 9)) if x.requires_grad else None
        return x.tanh().where((torch.arange(16, device=x.device) < rows)[:, None], torch.nan)

    assert_close(kernel, lambda x: x.tanh(), x, mask=real)
    assert_close(kernel, lambda x: jax.numpy.tanh(x), x, mask=real)
    assert "y" in failed(verify_call(lambda x: kernel(x, 11), lambda x: x.tanh(), x, mask=real))
    assert failed(verify_call(lambda x: kernel(x.clone()), lambda x: x.tanh(), x.requires_grad_(), mask=real)) == {"dx"}
    assert_close(lambda x: kernel(x.clone()), lambda x: x.tanh(), x, mask={"y": real, "dx": real})


@pytest.mark.parametrize(
    ("mask", "said"),
    [
        (torch.zeros(64, dtype=torch.bool), "True for at least one"),
        (torch.ones(16, dtype=torch.bool), r"\[16\] does not broadcast to \[16, 64\]"),
        ({"z": torch.ones(64, dtype=torch.bool)}, "'z' is no result"),
    ],
)
def test_a_mask_that_cannot_apply_is_an_error(mask, said, x):
    with pytest.raises(ValueError, match=said):
        verify_call(torch.tanh, torch.tanh, x, mask=mask)


@pytest.fixture
def modules(device):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 8, bias=False), nn.BatchNorm1d(8)).to(device)
    return copy.deepcopy(reference), reference


def test_two_modules_have_their_gradients_and_buffers_judged(modules, x):
    kernel, reference = modules
    tensors = judged_tensors(assert_close(kernel, reference, x.float()))
    assert {"y", "written.buffers.1.running_var", "dparameters.0.weight", "dparameters.1.bias"} <= set(tensors)
    kernel[1].momentum = 0.11
    assert failed(verify_call(kernel, reference, x.float())) == {
        f"written.buffers.1.running_{x}" for x in ("mean", "var")
    }


def test_a_compiled_module_is_paired_with_its_original(modules, x):
    compiled = torch.compile(modules[0], backend="eager")
    assert "dparameters.0.weight" in judged_tensors(assert_close(compiled, modules[1], x.float(), checks=()))


def test_complex_inputs_and_results(x):
    def rotated(x, turns):
        return torch.view_as_complex(x.float().view(16, 32, 2)) * turns

    args = x.requires_grad_(), torch.polar(torch.ones(32), torch.arange(32.0)).to(x.device)
    assert judged_tensors(assert_close(rotated, rotated, args)) == ["y", "dx"]
    assert failed(verify_call(lambda x, turns: rotated(x, turns.conj()), rotated, args)) == {"y", "dx"}


def test_modules_that_differ_at_the_start_are_an_error(modules, x):
    kernel, reference = modules
    kernel[1].running_mean += 1
    with pytest.raises(ValueError, match=r"differ in the values of 1\.running_mean"):
        verify_call(kernel, reference, x.float())
    with pytest.raises(ValueError, match=r"only the reference has '0\.weight'"):
        verify_call(kernel[0], reference, x.float())


def test_nothing_of_the_users_changes(modules, x):
    def everything():
        state = [{**each.state_dict(), "training": torch.tensor(each.training)} for each in modules]
        streams = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
        return repr(
            (
                [x, *state],
                [p.grad for each in modules for p in each.parameters()],
                x.grad,
                streams[0].tolist(),
                streams[1:],
            )
        )

    def kernel(x):
        random.random(), np.random.rand(), torch.rand(1)
        return modules[0](x.mul_(1))

    x = x.float().requires_grad_()
    before, version = everything(), x._version
    assert_close(*modules, x)
    assert (everything(), x._version) == (before, version)
    modules[0].eval().requires_grad_(False), modules[1].eval().requires_grad_(False)
    before = everything()
    assert_close(kernel, modules[1], x, mutates="input")
    assert (everything(), x._version) == (before, version)


def test_regimes_find_what_mild_values_hide(x):
    def one_pass(x):
        return ((x.float() ** 2).mean(-1) - x.float().mean(-1) ** 2 + 1e-5).to(x.dtype)

    assert_close(one_pass, lambda x: x.var(-1, correction=0), x)
    assert "small" in {
        row.case for row in verify_call(one_pass, lambda x: x.var(-1, correction=0), x, regimes=True).failures
    }
    assert_close(lambda x: x.float().var(-1).to(x.dtype), lambda x: x.var(-1), x, regimes=True)


def test_a_shape_that_has_been_seen_compiles_nothing(x, weight):
    compiles = []
    assert_close(rms_norm, rms_norm, (x.requires_grad_(), weight))

    def count(event, seconds, **details):
        compiles.extend([event] if "compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        assert_close(rms_norm, lambda x, weight: rms_norm(x, weight), (x.flip(0), -weight))
        assert compiles == []
        assert not verify_call(rms_norm, lambda x, weight: rms_norm(x, weight, 0.1), (x, weight)).ok
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return self.linear(x).logsumexp(-1)

class ModelNew(Model):
    def forward(self, x):
        return (4 * self.linear(x)).exp().pow(0.25).sum(-1).log()

def get_inputs():
    return [torch.randn(16, 32)]

def get_init_inputs():
    return [32]
"""


def test_a_benchmarks_problem_file_is_one_command(tmp_path):
    (tmp_path / "1_problem.py").write_text(PROBLEM)
    run = ("-m", "compare", "run", "1_problem.py", "--jobs", 1)
    assert python(*run, "--json", "out.json", cwd=tmp_path).returncode == 1
    cases = {row.case for row in compare.Report.load(tmp_path / "out.json").failures}
    assert "outliers" in cases and "call" not in cases
    path = str(tmp_path / "1_problem.py")
    assert compare.verify(path, f"{path}:Model").ok
    with pytest.raises(ValueError, match="no such file"):
        compare.verify(str(tmp_path / "absent.py"))


def test_a_search_among_edges_has_near_ties_and_no_more(device):
    edges = torch.tensor([0.3, 0.7, 1.3], device=device)
    scale = torch.rand(64, 1, generator=torch.Generator().manual_seed(0)).to(device) + 1

    def kernel(x, scale):
        return torch.searchsorted(edges, x * (1 / scale))

    def reference(x, scale):
        return torch.searchsorted(edges, x / scale)

    assert compare.verify_call(kernel, reference, (edges * scale, scale), checks=()).ok
    below = (0.9999 * edges * scale, scale)
    assert compare.verify_call(lambda x, scale: kernel(1.001 * x, scale), reference, below, checks=()).failures


def test_an_op_without_a_translation_may_count_integers(device):
    def counted(x, ids):
        return x * torch.histc(ids.float(), 4, 0, 3)

    assert compare.verify_call(
        counted, counted, (torch.randn(8, 4, device=device), torch.arange(9, device=device) % 4)
    ).ok


def test_such_an_op_may_count_the_ids_of_a_ranking_but_not_the_scores(x):
    def by_counts(x):
        return x[:, :8] * torch.histc(x.float().argmax(1).float(), 8, 0, 63).to(x.dtype)

    assert_close(by_counts, by_counts, (x,), checks=())
    with pytest.raises(ValueError, match="histc"):
        verify_call(torch.clone, lambda x: x[:, :8] * torch.histc(x.float(), 8).to(x.dtype), (x,))


def test_the_attention_inside_torchs_own_module_is_not_taken_for_random(device):
    layer, x = torch.nn.MultiheadAttention(16, 2).to(device), torch.randn(8, 2, 16, device=device)
    report = compare.verify_call(layer, layer, (x, x, x), {"need_weights": False}, checks=(), forward_only=True)
    assert report.ok and "accuracy" in {row.check for row in report.rows if row.decides}


class ReadsAsDense(nn.Linear):
    """It takes one of its two tensors for dense, whatever that one's strides are."""

    misread = "weight"

    def forward(self, x):
        tensors = {"x": x, "weight": self.weight}
        tensors[self.misread] = tensors[self.misread].as_strided(tensors[self.misread].shape, (64, 1))
        return F.linear(tensors["x"], tensors["weight"], self.bias)


def test_a_module_may_rely_on_the_strides_of_its_own_weights_but_not_on_those_of_its_argument(x):
    reference, kernel = nn.Linear(64, 8).to(x), ReadsAsDense(64, 8).to(x)
    kernel.load_state_dict(reference.state_dict())
    assert_close(kernel, reference, (x,), forward_only=True)
    kernel.misread = "x"
    assert {row.check for row in verify_call(kernel, reference, (x,), forward_only=True).failures} == {"layout"}


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_torchs_recurrent_layers_are_references_on_any_device(kind, draw, device):
    reference = kind(8, 16).to(device)
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN's own cells err by more than fp32 explains.
        assert_close(copy.deepcopy(reference), reference, (draw().normal(3, 2, 8).requires_grad_(),), checks=())


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_the_cells_that_torch_fuses_on_a_gpu_have_its_maths(kind):
    cell, x, hidden, memory = kind(8, 16), torch.randn(2, 8), torch.randn(2, 16), torch.randn(2, 16)
    gates, biases = (x @ cell.weight_ih.T, hidden @ cell.weight_hh.T), (cell.bias_ih, cell.bias_hh)
    if kind is nn.LSTMCell:
        torch.testing.assert_close(OWN["_thnn_fused_lstm_cell"](*gates, memory, *biases), cell(x, (hidden, memory)))
    else:
        torch.testing.assert_close(OWN["_thnn_fused_gru_cell"](*gates, hidden, *biases), cell(x, hidden))
