"""The sessions, and the exact version of everything that they install."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

SHARED = ["numpy==2.4.6", "scipy==1.17.1", "click==8.5.1", "rich==15.0.0", "safetensors==0.8.0", "jinja2==3.1.6"]
GPU_PYTHON = "3.12"
GPU = ["torch==2.11.0", "triton==3.6.0", "jax[cuda13]==0.11.2", *SHARED]
CPU = ["torch==2.13.0", "triton==3.7.1", "jax==0.10.2", *SHARED]
TESTS = ["pytest==9.2.0", "pytest-xdist==3.9.0", "hypothesis==6.177.3", "nvidia-cuda-nvrtc==13.0.88"]
FLA = ["fla-core==0.6.0", "einops==0.8.2"]
PEERS = [*FLA, "transformers==5.17.0", "peft==0.22.0"]  # code that we did not write
LINT = ["ruff==0.17.8", "clang-format==23.1.5", "mypy==2.5.0", "nox==2026.10.20", TESTS[0]]
BUILD = ["build==1.6.1"]
CPP = (".cu", ".cuh", ".h")

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True  # A skipped gate would look like a passed one.


def _has_gpu() -> bool:
    """Asks the driver, since torch is the large download that a machine with no GPU should be spared."""
    try:
        return "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return False


HAS_GPU = _has_gpu()


def _python(session: nox.Session, *pins: str) -> str:
    """Install the pins and return the interpreter. Under --no-venv, that is nox's own, with the packages it has."""
    if session.venv_backend == "none":
        return sys.executable
    session.install(*pins)
    return "python"


def _require_gpu(session: nox.Session) -> None:
    if not HAS_GPU:
        session.error("No GPU: nvidia-smi lists none. `nox -s compare` runs the quick suite in Triton's interpreter")


def _kerntwin(session: nox.Session, python: str, *args: str) -> None:
    session.run(python, "-m", "compare", *args, *session.posargs, external=True)


@nox.session(python=GPU_PYTHON if HAS_GPU else False)
def gpu_compare(session: nox.Session) -> None:
    """The full suite on CUDA. Extra arguments go to `kerntwin run`."""
    _require_gpu(session)
    _kerntwin(session, _python(session, *GPU), "run", "--suite", "full", "--device", "cuda")


@nox.session(python=GPU_PYTHON if HAS_GPU else False)
def gpu_bench(session: nox.Session) -> None:
    """Time every kernel beside its peers. Extra arguments go to `kerntwin bench`."""
    _require_gpu(session)
    _kerntwin(session, _python(session, *GPU, *FLA), "bench")


@nox.session(python=GPU_PYTHON if HAS_GPU else None)
def compare(session: nox.Session) -> None:
    """The full suite if there is a GPU, and otherwise the quick one in Triton's interpreter."""
    if HAS_GPU:
        gpu_compare(session)
    else:
        _kerntwin(session, _python(session, *CPU), "run", "--suite", "quick", "--device", "cpu")


@nox.session
def tests(session: nox.Session) -> None:
    """The tests, on the CPU pins. Those that need a GPU skip if there is none."""
    python = _python(session, *CPU, *TESTS, *PEERS)
    session.run(python, "-m", "pytest", "-n", "auto", "--maxprocesses", "8", *session.posargs, external=True)


@nox.session(python=GPU_PYTHON if HAS_GPU else False)
def gpu_tests(session: nox.Session) -> None:
    """The tests, on the GPU pins, with every kernel on the GPU."""
    _require_gpu(session)
    python = _python(session, *GPU, *TESTS, *PEERS)
    session.run(python, "-m", "pytest", "-n", "auto", "--maxprocesses", "12", *session.posargs, external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, clang-format on all C++, and mypy on the source."""
    python = _python(session, *CPU, *LINT)
    session.run(python, "-m", "ruff", "check", ".", external=True)
    session.run(python, "-m", "ruff", "format", "--check", ".", external=True)
    cpp = [str(x) for folder in ("torch_impl", "tests") for x in Path(folder).rglob("*") if x.suffix in CPP]
    session.run("clang-format", "--dry-run", "--Werror", *cpp, external=True)
    session.run(python, "-m", "mypy", external=True)


@nox.session
def package(session: nox.Session) -> None:
    """Build the wheel, install it, and run `kerntwin run` outside the checkout."""
    if session.venv_backend == "none":
        session.error("This session installs the wheel, so it needs an environment of its own: leave out --no-venv.")
    session.install(*CPU, *BUILD)
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(
            ".", Path(folder, "source"), ignore=shutil.ignore_patterns(".*", "build", "*.egg-info")
        )
        session.run("python", "-m", "build", "--wheel", "--outdir", folder, str(source), silent=True)
        shutil.rmtree(source)
        session.install("--force-reinstall", "--no-deps", str(next(Path(folder).glob("*.whl"))))
        session.run("python", "-m", "pip", "check")
        with session.chdir(folder):
            session.run("kerntwin", "run", "--device", "cpu", *session.posargs)
