"""Runs the CUDA kernels' own source on CPU tensors. g++ builds it against the ptx.cuh here."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from torch_impl import nvrtc
from torch_impl.kda.hopper import launch

HERE = Path(__file__).parent
FLAGS = "-O1 -w -shared -fPIC -fno-gnu-unique -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE".split()
TRAPS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
ENTRY = """
extern "C" __attribute__((visibility("default"))) int run(unsigned programs, unsigned count, char* bytes, int size) {
  return run_kernel(%s, programs, count, bytes, size);
}
"""
FAULTS = {1: "the argument's size differs from its struct's", 2: "threads wait at different barriers"}


class BuildError(Exception):
    pass


@functools.cache
def build(flags, files, name):
    with tempfile.TemporaryDirectory() as folder:
        for file, text in (*files, ("main.cpp", f'#include "{name}.cu"\n{ENTRY % name}')):
            Path(folder, file).write_text(text)
        command = ["g++", *FLAGS, *TRAPS, *flags, "main.cpp", "-o", "kernel.so"]
        if (result := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            raise BuildError(result.stderr)
        return ctypes.CDLL(str(Path(folder, "kernel.so")))


@contextlib.contextmanager
def emulating(edit=("", "")):
    """Make the CPU count as a Hopper card. `edit` is a text in the source, and a fault to put in its place."""

    def emulate(kernel, programs, fields):
        argument = nvrtc.packed(fields)
        paths = (kernel.source, *launch.FOLDER.glob("*.cuh"), HERE / "ptx.cuh", HERE / "threads.h")
        files = tuple((path.name, path.read_text().replace(*edit)) for path in paths)
        library = build(tuple(kernel.flags), files, kernel.source.stem)
        status = library.run(programs, kernel.threads, argument, len(argument))
        assert status == 0, FAULTS[status]

    with mock.patch.object(nvrtc, "launch", emulate), mock.patch.object(launch, "runs_on", lambda device: True):
        yield
