"""With a GPU, every test runs its kernels there. Without one, they run in Triton's interpreter."""

import contextlib
import os
import shutil
from unittest import mock

import pytest

from compare.budget import cache_files, source_stamp
from compare.harness.device import choose_device
from compare.harness.environment import worker_environment

DEVICE = choose_device("auto")
os.environ.update(worker_environment(DEVICE))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that CI has no time for")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes: run it with --slow")
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("interpreter") and DEVICE != "cpu":
        pytest.skip("tests Triton's interpreter, which is off when there is a GPU")


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture
def draw():
    """draw(dtype, seed): seeded tensors on the device under test."""
    import torch

    from compare import Draw

    return lambda dtype=torch.float32, seed=0: Draw(seed, "test", dtype, DEVICE)


@pytest.fixture
def launched(device):
    """The CUDA kernels launched so far, as the arguments of `nvrtc.launch`."""
    import torch
    from emulator import emulating

    from torch_impl import nvrtc

    if device == "cuda" and nvrtc.device_refusal(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU, or no GPU")
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("needs g++ to build the emulator")
    with emulating() if device == "cpu" else contextlib.nullcontext():
        with mock.patch.object(nvrtc, "launch", wraps=nvrtc.launch) as spy:
            yield spy.call_args_list


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Turn the disk cache on, as in a worker, in an empty folder. Returns that folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(cache_files.SWITCH, raising=False)
    monkeypatch.setenv(cache_files.FOLDER, str(cache_files.references_folder()))
    monkeypatch.setenv(source_stamp.STAMP, source_stamp.read_source().stamp)
    cache_files.references_folder().mkdir(parents=True)
    return cache_files.references_folder()


@pytest.fixture
def unexplained(monkeypatch):
    """Seeking a failure's cause compiles the reference several more times. The verdict does not depend on it."""
    monkeypatch.setattr("compare.budget.explain.Explainer.__call__", lambda *args: "not sought")


@pytest.fixture
def no_sync():
    """A context in which any wait for the GPU raises."""
    import torch

    if DEVICE != "cuda":
        pytest.skip("needs a CUDA GPU")

    @contextlib.contextmanager
    def forbidden():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbidden
