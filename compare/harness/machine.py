"""Describing where a run took place: the card, the libraries and the source."""

import hashlib
import importlib.metadata
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from ..run_info import RunInfo

_LIBRARIES = ("kerntwin", "torch", "triton", "jax", "numpy")
_SOURCE = ("*.py", "*.cu", "*.cuh", "*.c", "*.cc", "*.cpp", "*.h", "*.hpp")


def _git(*args: str) -> bytes | None:
    """Run git in the working directory, where the kernel under test lives. Returns its output, unless it fails."""
    try:
        return subprocess.run(["git", *args], capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def describe_machine(device: str) -> RunInfo:
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES}
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU, in Triton's interpreter"
    commit = _git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return {
        "device": device,
        "device_name": name,
        "versions": versions,
        "commit": commit.decode().strip() if commit else None,
    }


def source_digest(packages: Iterable[str], files: Iterable[str]) -> str:
    """A hash of what a commit's name leaves out, so that two runs can be told to have judged the same code.

    It covers git's uncommitted changes and untracked source, the given files, and the loaded modules that are in one
    of these top-level packages, or that lie beside one and were not installed.
    """
    untracked = (_git("ls-files", "-z", "--others", "--exclude-standard", "--", *_SOURCE) or b"").split(b"\0")
    loaded = {name: Path(file) for name, x in list(sys.modules.items()) if (file := vars(x).get("__file__"))}
    beside = {loaded[name].parent for name in packages if name in loaded} - {Path(sysconfig.get_path("purelib"))}
    paths = {x for name, x in loaded.items() if name.partition(".")[0] in packages or x.parent in beside}
    paths |= {Path(name.decode(errors="surrogateescape")) for name in untracked} | set(map(Path, files))
    digests = []
    for path in filter(Path.is_file, {path.resolve() for path in paths}):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join([_git("diff", "HEAD", "--full-index") or b"", *sorted(digests)])).hexdigest()[:16]
