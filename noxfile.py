"""The sessions, and the exact version of everything that they install."""

import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

SHARED = [
    "numpy==2.4.6",
    "scipy==1.17.1",
    "click==8.5.1",
    "rich==15.0.0",
    "safetensors==0.8.0",
    "jinja2==3.1.6",
    "psutil==7.2.2",
    "filelock==4.7.0",
    "optax==0.2.9",
]
GPU_PYTHON, GPU_DRIVER = "3.12", 580
GPU = ["torch==2.11.0", "triton==3.6.0", "jax[cuda13]==0.11.2", *SHARED]
CPU = ["torch==2.13.0", "triton==3.7.1", "jax==0.10.2", *SHARED]
NOX = "nox==2026.10.20"
TESTS = [
    "pytest==9.2.0",
    "pytest-xdist==3.9.0",
    "hypothesis==6.177.3",
    NOX,
    "nvidia-cuda-nvrtc==13.0.88",
    "cuda-bindings==13.0.3",
]
FLA = ["fla-core==0.6.0", "einops==0.8.2"]
FLA_TO_TIME = ["fla-core==0.6.2", "einops==0.8.2"]
# The tests run other people's kernels and models beside ours.
JAX_MODELS = ["flax==0.12.8", "equinox==0.13.8"]
PEERS = [*FLA, *JAX_MODELS, "transformers==5.17.0", "accelerate==1.16.0", "peft==0.22.0", "liger-kernel==0.8.7"]
LINT = ["ruff==0.17.8", "clang-format==23.1.5", "mypy==2.5.0", NOX, TESTS[0]]
BUILD = ["build==1.6.1"]
PYTEST = ["pytest", "-n", "auto", "--maxprocesses", "8"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # PyPI's torch would find a GPU, which the JAX of the CPU pins cannot use.
PACKAGES = ("torch_impl", "jax_ref", "compare")
CPP = (".cu", ".cuh", ".h")

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True  # A skipped gate would look like a passed one.


def _driver() -> str | None:
    """The NVIDIA driver's version, if there is a GPU. Asking torch would take the download that this is to spare."""
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found = re.match(r"\d+\.[\d.]+", subprocess.run(query, capture_output=True, text=True, timeout=60).stdout)
    except (OSError, subprocess.SubprocessError):
        return None
    return found[0] if found else None


DRIVER = _driver()
# A GPU session gets an environment only if it can run. Otherwise it starts without one, to say why it cannot.
ON_GPU: str | bool = GPU_PYTHON if DRIVER and int(DRIVER.split(".")[0]) >= GPU_DRIVER else False


def _python(session: nox.Session, *pins: str) -> str:
    """Install the pins and return the interpreter. Under --no-venv, that is nox's own, with the packages it has."""
    if session.venv_backend == "none":
        return sys.executable
    session.install(*pins)
    return "python"


def _require_gpu(session: nox.Session) -> None:
    cpu = "`nox -s compare -- --device cpu` runs the quick suite in Triton's interpreter"
    if not DRIVER:
        session.error(f"No GPU: nvidia-smi lists none. {cpu}")
    if not ON_GPU and "--no-venv" not in sys.argv:
        session.error(f"The GPU pins are built for CUDA 13, which needs driver {GPU_DRIVER}; this is {DRIVER}. {cpu}")


def _run(session: nox.Session, python: str, *args: str, env: dict[str, str] | None = None) -> None:
    """Run a module, which gets a minute to save its report after a Ctrl-C or a SIGTERM. nox would give it a second."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    session.run(python, "-m", *args, *session.posargs, external=True, env=env, terminate_timeout=60)


@nox.session(python=ON_GPU)
def gpu_compare(session: nox.Session) -> None:
    """The full suite on CUDA. Extra arguments go to `kerntwin run`."""
    _require_gpu(session)
    _run(session, _python(session, *GPU), "compare", "run", "--suite", "full", "--device", "cuda")


@nox.session(python=ON_GPU)
def gpu_bench(session: nox.Session) -> None:
    """Time every kernel beside its peers. Extra arguments go to `kerntwin bench`."""
    _require_gpu(session)
    _run(session, _python(session, *GPU, *FLA_TO_TIME), "compare", "bench")


@nox.session(python=ON_GPU or None)
def compare(session: nox.Session) -> None:
    """The full suite if there is a GPU, and otherwise the quick one in Triton's interpreter."""
    if DRIVER and "cpu" not in session.posargs:
        gpu_compare(session)
    else:
        _run(session, _python(session, *CPU), "compare", "run", "--suite", "quick", "--device", "cpu", env=NO_GPU)


@nox.session
def tests(session: nox.Session) -> None:
    """The tests, on the CPU pins. Those that need a GPU skip, also where there is one: see `gpu_tests`."""
    _run(session, _python(session, *CPU, *TESTS, *PEERS), *PYTEST, env=NO_GPU)


@nox.session
def slow(session: nox.Session) -> None:
    """Only the tests that CI has no time for, on the CPU pins."""
    _run(session, _python(session, *CPU, *TESTS, *PEERS), *PYTEST, "--slow", "-m", "slow", env=NO_GPU)


@nox.session(python=ON_GPU)
def gpu_tests(session: nox.Session) -> None:
    """The tests, on the GPU pins, with every kernel on the GPU."""
    _require_gpu(session)
    _run(session, _python(session, *GPU, *TESTS, *PEERS), "pytest", "-n", "auto", "--maxprocesses", "12")


@nox.session(python=GPU_PYTHON, reuse_venv=False)
def latest(session: nox.Session) -> None:
    """The tests, on whatever `pip install .` resolves to today. CI does not run this: its result changes by the day."""
    python = _python(session, ".", *(pin.partition("==")[0] for pin in (*TESTS, *PEERS)))
    session.run(python, "-m", "pip", "list", external=True)
    _run(session, python, *PYTEST, env=NO_GPU)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, clang-format on all C++, and mypy on the source."""
    python = _python(session, "--no-compile", *CPU, *LINT)
    session.run(python, "-m", "ruff", "check", ".", external=True)
    session.run(python, "-m", "ruff", "format", "--check", ".", external=True)
    cpp = [str(x) for folder in ("torch_impl", "tests") for x in Path(folder).rglob("*") if x.suffix in CPP]
    session.run("clang-format", "--dry-run", "--Werror", *cpp, external=True)
    session.run(python, "-m", "mypy", external=True)


@nox.session
def package(session: nox.Session) -> None:
    """Build the wheel, install it, and check one op outside the checkout. Extra arguments name other ops."""
    python = _python(session, "--no-compile", *CPU, *BUILD)
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(
            ".", Path(folder, "source"), ignore=shutil.ignore_patterns(".*", "build", "*.egg-info")
        )
        session.run(python, "-m", "build", "--wheel", "--outdir", folder, str(source), silent=True, external=True)
        shutil.rmtree(source)
        wheel = next(Path(folder).glob("*.whl"))
        shipped = (x for package in PACKAGES for x in Path(package).rglob("*.*") if "__pycache__" not in x.parts)
        if missing := {x.as_posix() for x in shipped} - set(zipfile.ZipFile(wheel).namelist()):
            session.error(f"The wheel lacks {', '.join(sorted(missing))}")

        # The wheel goes into a folder of its own, since other sessions may share this environment.
        install, installed = (python, "-m", "pip", "install", "--quiet", "--no-index"), Path(folder, "installed")
        session.run(*install, "--dry-run", str(wheel), external=True)  # It fails if a library would have to change.
        session.run(*install, "--no-deps", "--target", str(installed), str(wheel), external=True)
        with session.chdir(folder):
            command = (str(installed / "bin" / "kerntwin"), "run", "--device", "cpu")
            environment = NO_GPU | {"PYTHONPATH": str(installed)}
            session.run(*command, *(session.posargs or ["solve_tril"]), env=environment, external=True)


@nox.session
def cpu_environment(session: nox.Session) -> None:
    """Install what every session on the CPU pins needs, so that `.ci/run` can run them all there under --no-venv."""
    _python(session, *CPU, *TESTS, *PEERS, *LINT, *BUILD)
