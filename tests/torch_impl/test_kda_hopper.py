"""The CUDA kernels of `chunk_kda`: on a Hopper card, or else from the same source in tests/emulator."""

import contextlib
import ctypes
import importlib.metadata
import shutil
from unittest import mock

import pytest
import torch
from emulator import emulating
from helpers import on, one_case, relative_error

import compare
from compare.ops.kda.inputs import KdaInputs
from torch_impl import chunk_kda, nvrtc
from torch_impl.kda.hopper import launch

BF16 = torch.bfloat16
TOKENS = ("q", "k", "v", "g", "beta")


@pytest.fixture
def launched(device):
    """The CUDA kernels launched so far, as (kernel, programs, fields)."""
    if device == "cuda" and not launch.runs_on(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU, or no GPU")
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("needs g++ to build the emulator")
    with emulating() if device == "cpu" else contextlib.nullcontext():
        with mock.patch.object(nvrtc, "launch", wraps=nvrtc.launch) as spy:
            yield spy.call_args_list


def names(launched):
    return [call.args[0].source.stem for call in launched]


def results(inputs):
    leaves = {
        n: x.detach().requires_grad_()
        for n, x in inputs.items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    o, _ = chunk_kda(**inputs | leaves)
    return [o.detach(), *torch.autograd.grad(o.sum(), list(leaves.values()))]  # Its cotangent has no strides.


def unaligned(x):
    return x.new_zeros((*x.shape[:-1], x.shape[-1] + 1))[..., 1:].copy_(x)


def test_they_pass_the_gate(launched):
    """In one test, so that the reference compiles once."""
    for regime in ("model", "steep"):
        compare.assert_matches(one_case("kda_chunk", KdaInputs(regime, 85, 1, 128, 128), BF16))
    assert set(names(launched)) == {"prepare", "grad_keys"}


@pytest.mark.parametrize(
    ("inputs", "change"),
    [
        (KdaInputs("unnormed", 40, 1, 128, 128, B=2, v_first=True), lambda x: {}),
        (
            KdaInputs("spike", 70, 1, 128, 128, group=2, lengths=(66, 0, 2)),
            lambda x: {"beta": x["beta"].half(), "A_log": x["A_log"].half(), "dt_bias": x["dt_bias"].to(BF16)},
        ),
        (KdaInputs("model", 9, 1, 128, 128, state=False, negative=True), lambda x: {"scale": 0.0}),
    ],
    ids=["given-fp32-gate", "packed-with-narrow-parameters", "zero-scale"],
)
def test_they_agree_with_the_triton_kernels_which_take_unaligned_rows(launched, draw, device, inputs, change):
    inputs = on(device, inputs(draw(BF16)))
    inputs |= change(inputs)
    from_triton = results(inputs | {"k": unaligned(inputs["k"])})
    assert not launched
    errors = [relative_error(x, y) for x, y in zip(results(inputs), from_triton, strict=True)]
    assert names(launched) == ["prepare", "prepare", "grad_keys"]
    assert max(errors) < 0.02  # A few roundings; the gate is the judge of accuracy.


def test_a_gate_of_minus_infinity_resets_the_state_and_nan_is_not_swallowed(launched, draw, device):
    inputs = on(device, KdaInputs("plain", 40, 1, 128, 128)(draw(BF16)))
    inputs["g"][:, 20] = -torch.inf
    fresh, _ = chunk_kda(*(inputs[name][:, 20:] for name in TOKENS))
    assert relative_error(chunk_kda(**inputs)[0][:, 20:], fresh) < 0.01
    inputs["g"][0, 20, 0, 3] = torch.nan
    assert chunk_kda(**inputs)[0][:, 20:].isnan().all()
    assert names(launched) == ["prepare"] * 3


@pytest.mark.interpreter
def test_the_emulator_shows_a_missing_barrier(launched, draw):
    inputs = KdaInputs("model", 128, 1, 128, 128)(draw(BF16))
    assert chunk_kda(**inputs)[0].isfinite().all()
    with emulating(edit=("warp.scale_values();\n  sync_block();", "warp.scale_values();\n  sync_warp();")):
        assert not chunk_kda(**inputs)[0].isfinite().all()


@pytest.mark.interpreter
def test_nvrtc_compiles_them_and_names_an_error(launched, draw, tmp_path, monkeypatch):
    files = {path.name: path.locate() for path in importlib.metadata.files("nvidia-cuda-nvrtc")}
    ctypes.CDLL(files["libnvrtc-builtins.so.13.0"])
    library = ctypes.CDLL(files["libnvrtc.so.13"])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    results(KdaInputs("model", 1, 1, 128, 128)(draw(BF16)))
    kernels = {call.args[0] for call in launched}
    assert [nvrtc.build(kernel, library)[:4] for kernel in kernels] == [b"\x7fELF"] * 2
    with pytest.raises(RuntimeError, match=r"(?s)could not compile .*static assertion failed"):
        nvrtc.build(kernels.pop()._replace(shared_bytes=1024), library)


def test_a_missing_nvrtc_is_a_warning(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "0.0")
    with pytest.warns(UserWarning, match=r"slower Triton kernels.*libnvrtc\.so\.0"):
        assert nvrtc.compiler.__wrapped__() is None


@pytest.mark.gpu
def test_they_replay_in_a_cuda_graph_and_never_wait_for_the_gpu(launched, draw, no_sync):
    inputs, other = (on("cuda", KdaInputs("model", 150, 2, 128, 128)(draw(BF16, seed))) for seed in (0, 1))
    with no_sync():
        expected = results(other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(inputs)
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor):
            x.copy_(other[name])
    graph.replay()
    assert all(map(torch.equal, captured, expected))
    assert names(launched).count("grad_keys") == 2
