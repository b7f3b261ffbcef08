"""Without gradients, with an input frozen, under torch.compile, and as a CUDA graph."""

import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

import compare
from compare import Case, Op
from compare.checks.function import exam, graphed
from compare.harness import cuda_graph
from compare.report.terminal import as_text

pytestmark = pytest.mark.usefixtures("unexplained")


def product(x, w):
    return x * w


def verify(kernel, check, differentiable=("x", "w"), **fields):
    case = Case("case", lambda draw: {"x": draw.normal(8, 32), "w": draw.normal(8, 32)}, checks=check)
    return compare.verify(Op("product", kernel, product, [case], differentiable=differentiable, **fields), strict=True)


def outcomes(report, check):
    return [row.status for row in report.rows if row.check == check]


@pytest.mark.parametrize(
    ("is_wrong", "expected"),
    [
        (lambda x: False, ["pass", "pass"]),
        (lambda x: not torch.is_grad_enabled(), ["fail", "fail"]),
        (lambda x: x.requires_grad and not torch.is_grad_enabled(), ["fail", "pass"]),
        (lambda x: x.is_inference(), ["pass", "fail"]),
        (lambda x: x._version < 0, ["pass", "fail"]),  # It raises for an inference tensor.
    ],
)
def test_without_gradients(is_wrong, expected):
    assert outcomes(verify(lambda x, w: x + 0 if is_wrong(x) else x * w, "no_grad"), "no_grad") == expected


def test_a_kernel_that_is_itself_a_backward_may_need_gradients():
    def kernel(x, w):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(leaf * x, leaf, w)[0]

    report = verify(kernel, "no_grad", differentiable=())
    assert (report.ok, outcomes(report, "no_grad")) == (True, ["info", "info"])


@pytest.mark.parametrize(("needs", "expected"), [((), ["pass", "pass"]), ((0,), ["fail"]), ((1,), ["pass", "fail"])])
def test_a_backward_that_is_skipped_for_one_frozen_input_fails(needs, expected):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            return (dy * w, dy * x) if all(ctx.needs_input_grad[i] for i in needs) else (None, None)

    assert outcomes(verify(Product.apply, "frozen"), "frozen") == expected


def test_outputs_may_lose_their_gradient_only_if_no_other_input_matters():
    assert outcomes(verify(lambda x, w: x * w if x.requires_grad else (x * w).detach(), "frozen"), "frozen") == ["fail"]
    case = Case("case", lambda draw: {"x": draw.normal(8, 32), "w": draw.normal(8, 32)}, checks="frozen")
    compare.assert_matches(Op("first", lambda x, w: 2 * x, lambda x, w: 2 * x, [case], differentiable=("x", "w")))


@triton.jit
def _multiply(x, w, y):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i) * tl.load(w + i))


def launched(x, w):
    y = torch.empty_like(x)
    _multiply[(1,)](x, w, y)
    return y


def as_custom_op(name, mutates):
    @torch.library.custom_op(f"kerntwin_tests::{name}", mutates_args=mutates)
    def multiply_into(y: torch.Tensor, w: torch.Tensor) -> None:
        y.mul_(w)

    multiply_into.register_fake(lambda y, w: None)

    def kernel(x, w):
        multiply_into(y := x.clone(), w)
        return y

    return kernel


def test_a_custom_op_that_hides_its_write_fails_once_compiled():
    for kernel, expected in [
        (launched, "pass"),
        (as_custom_op("declared", ("y",)), "pass"),
        (as_custom_op("hidden", ()), "fail"),
    ]:
        report = verify(kernel, "compiled", differentiable=())
        assert (outcomes(report, "accuracy"), outcomes(report, "compiled")) == (["pass"], [expected])


def test_a_kernel_that_cannot_be_compiled_has_not_failed():
    @torch.library.custom_op("kerntwin_tests::without_a_fake", mutates_args=())
    def without_a_fake(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x * w

    def refusing(x, w):
        if torch.compiler.is_compiling():
            return without_a_fake(x, w.T)
        return x * w

    report = verify(refusing, "compiled", differentiable=())
    assert report.ok and "cannot be compiled" in as_text(report)


def test_a_wrong_gradient_under_torch_compile_fails():
    assert outcomes(verify(product, "compiled"), "compiled") == ["pass"]
    report = verify(lambda x, w: x * (w.detach() if torch.compiler.is_compiling() else w), "compiled")
    assert [(row.check, row.tensor) for row in report.failures] == [("compiled", "dw")]


def test_the_compiler_gets_no_offset_that_the_case_does_not_have():
    """Inductor can misread such a tensor, which would be blamed on the kernel."""
    offsets = []

    @torch.compiler.disable
    def look(*tensors):
        offsets.append([x.storage_offset() for x in tensors])

    def kernel(x, w):
        look(x, w)
        return x.mul_(w)

    assert outcomes(verify(kernel, "compiled", differentiable=(), mutates="x"), "compiled") == ["pass"]
    assert all(offsets[0]) and offsets[-1] == [0, 0]


def test_a_long_loop_in_python_is_not_compiled():
    def looping(x, w):
        return torch.stack([a * b + 0 for a, b in zip(x.flatten(), w.flatten(), strict=True)]).view_as(x)

    report = verify(looping, "compiled", differentiable=())
    assert report.ok and "torch.compile was not tried" in as_text(report)


@pytest.mark.parametrize(("factor", "exit_status"), [(1, 0), (1.05, 1)])
@pytest.mark.parametrize(
    ("check", "falls_back"),
    [("no_grad", lambda: not torch.is_grad_enabled()), ("compiled", lambda: torch.compiler.is_compiling())],
)
def test_an_eager_fallback_earns_its_own_level_and_no_more(check, falls_back, factor, exit_status):
    def cancelling(x, w):
        return (x + 8 * w) * w - 8 * w * w

    def kernel(x, w):
        return factor * cancelling(x, w) if falls_back() else cancelling(x.float(), w.float()).to(x.dtype)

    case = Case(
        "case", lambda draw: {"x": draw.normal(8, 32), "w": draw.normal(8, 32) / 2}, torch.bfloat16, checks=check
    )
    assert compare.verify(Op("cancelling", kernel, cancelling, [case])).exit_status == exit_status


def traced_capture(step, prepare):
    """It stands in for a CUDA graph. A trace too replays the tensor ops on the same memory, and no host code."""
    prepare()
    step()
    prepare()
    graph = make_fx(step, _error_on_data_dependent_ops=True)()
    results = {}

    def replay():
        with torch.no_grad():
            results.update(graph())

    prepare()
    return replay, results


@pytest.fixture
def graphs(device, monkeypatch):
    """Real graphs on a GPU, and traces without one."""
    if device != "cuda":
        monkeypatch.setattr(cuda_graph, "capture", traced_capture)
        monkeypatch.setitem(exam._EXTRA, "graphed", graphed.replays)


def test_a_graph_is_replayed_on_new_values_with_its_backward(graphs):
    assert outcomes(verify(product, "graphed"), "graphed") == ["pass"]
    assert outcomes(verify(lambda x, w: x.mul_(w), "graphed", differentiable=(), mutates="x"), "graphed") == ["pass"]


def test_a_value_that_the_host_kept_fails_in_a_replay(graphs):
    def kernel(x, w, last={}):  # noqa: B006
        if not is_capturing():
            last["w"] = w.clone()
        return x * last["w"]

    assert outcomes(verify(kernel, "graphed", differentiable=()), "graphed") == ["fail"]


def is_capturing():
    tracing = get_proxy_mode() is not None
    return tracing or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())


def test_a_kernel_that_waits_for_the_gpu_has_not_failed(graphs):
    report = verify(lambda x, w: x * w * (x.sum().item() != 0), "graphed")
    assert (report.ok, outcomes(report, "graphed")) == (True, ["info", "info"])


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_missing_from_the_graph():
    def on_the_default_stream(x, w):
        y = torch.empty_like(x)
        if not is_capturing():
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.default_stream()):
            _multiply[(1,)](x, w, y)
        return y

    assert outcomes(verify(launched, "graphed", differentiable=()), "graphed") == ["pass"]
    assert outcomes(verify(on_the_default_stream, "graphed", differentiable=()), "graphed") == ["fail"]


@pytest.mark.gpu
def test_a_capture_that_breaks_leaves_the_process_as_it_was():
    def waits_in_the_driver(x, w):
        y = x * w
        torch._C._cuda_synchronize()
        return y

    stream = torch.cuda.current_stream()
    report = verify(waits_in_the_driver, "graphed", differentiable=())
    assert (report.ok, outcomes(report, "graphed")) == (True, ["info"])
    torch.cuda.empty_cache()
    assert torch.cuda.current_stream() == stream and torch.randn(8, device="cuda").isfinite().all()
    assert outcomes(verify(product, "graphed"), "graphed") == ["pass"]
