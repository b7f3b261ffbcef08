"""Runs the CUDA kernels' own source on CPU tensors. g++ builds it against the ptx.cuh here."""

import contextlib
import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from torch_impl import cuda, nvrtc
from torch_impl.cuda import tensor_map

HERE = Path(__file__).parent
FLAGS = "-O1 -w -shared -fPIC -fno-gnu-unique -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE".split()
TRAPS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
ENTRY = """
extern "C" __attribute__((visibility("default"))) int run(unsigned programs, unsigned count, char* bytes) {
  return run_kernel(%s, MOST_THREADS, programs, count, bytes);
}
"""
FAULTS = {1: "the launch has more threads than the kernel allows", 2: "threads wait for ever, or at different barriers"}


class BuildError(Exception):
    pass


class Fault(Exception):
    """What a GPU would refuse to launch, or hang on."""


@functools.cache
def build(flags, files, name, check):
    with tempfile.TemporaryDirectory() as folder:
        for file, text in (*files, ("main.cpp", f'#include "{name}.cu"\n{check}{ENTRY % name}')):
            Path(folder, file).write_text(text)
        command = ["g++", *FLAGS, *TRAPS, *flags, "main.cpp", "-o", "kernel.so"]
        if (result := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            raise BuildError(result.stderr)
        return ctypes.CDLL(str(Path(folder, "kernel.so")))


def sources(path):
    """The file and all that it includes, with the emulator's own files in the place of the GPU's."""
    found = {path}
    for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
        found |= sources(next(folder / name for folder in (HERE, path.parent, cuda.FOLDER) if (folder / name).exists()))
    return found


def run(library, call, programs, values):
    if status := library.run(programs, call.kernel.threads, call.packed(values)):
        raise Fault(FAULTS[status])


def encoded(address, shape, strides, box_rows):
    """A tensor map, as the wgmma.cuh here lays it out. The driver refuses an empty tensor."""
    assert address is None or min(shape) > 0
    return struct.pack("7q72x", address or 0, *shape, *strides, box_rows)


@contextlib.contextmanager
def emulating(edit=("", "")):
    """Make the CPU count as a Hopper card. `edit` is a text in the source, and a fault to put in its place."""

    def emulate(call, programs, values, stream):
        kernel = call.kernel
        files = tuple((path.name, path.read_text().replace(*edit)) for path in sorted(sources(kernel.source)))
        run(build(tuple(kernel.flags), files, kernel.source.stem, kernel.layout_check), call, programs, values)

    with mock.patch.multiple(
        nvrtc, launch=emulate, load=lambda kernel, index: None, device_refusal=lambda device: None
    ):
        with mock.patch.object(tensor_map, "encoded", encoded):
            yield
