"""Compile and launch CUDA C++ with the NVRTC library that torch brings. No toolkit and no host compiler is needed."""

import ctypes
import functools
import hashlib
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.cache import get_cache_manager

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute


class Kernel(NamedTuple):
    """The function that is named after its file, and may include the .cuh files beside it."""

    source: Path
    threads: int
    shared_bytes: int
    defines: tuple[tuple[str, int], ...] = ()

    @property
    def flags(self) -> list[str]:
        defines = (*self.defines, ("SHARED_BYTES", self.shared_bytes))
        return ["-std=c++17", *(f"-D{name}={value}" for name, value in defines)]


@functools.cache
def compiler() -> ctypes.CDLL | None:
    """NVRTC, or None and a warning."""
    try:
        return ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).split('.')[0]}")
    except OSError as error:
        warnings.warn(f"kerntwin takes its slower Triton kernels, since NVRTC did not load: {error}", stacklevel=2)
        return None


def _output(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def build(kernel: Kernel, library: ctypes.CDLL) -> bytes:
    """The machine code for sm_90. It is kept in Triton's cache."""
    headers = sorted(kernel.source.parent.glob("*.cuh"))
    source, *texts = (path.read_bytes() for path in (kernel.source, *headers))
    flags, major, minor = [flag.encode() for flag in ("-arch=sm_90", *kernel.flags)], ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    cache = get_cache_manager(hashlib.sha256(repr((source, texts, flags, major, minor)).encode()).hexdigest())
    if path := cache.get_file("kernel.cubin"):
        return Path(path).read_bytes()

    def array(items: Sequence[bytes]) -> Any:
        return (ctypes.c_char_p * len(items))(*items)

    program, names = ctypes.c_void_p(), array([path.name.encode() for path in headers])
    library.nvrtcCreateProgram(
        ctypes.byref(program), source, kernel.source.name.encode(), len(texts), array(texts), names
    )
    try:
        if status := library.nvrtcCompileProgram(program, len(flags), array(flags)):
            log = _output(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {kernel.source.name} (status {status}):\n{log}")
        cubin = _output(library, program, "CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
    cache.put(cubin, "kernel.cubin")
    return cubin


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status} in {name}: {(text.value or b'unknown').decode()}")


def _enter_context(index: int) -> None:
    """torch leaves a thread without a context until it needs one there."""
    context, device = ctypes.c_void_p(), ctypes.c_int()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        _call("cuCtxSetCurrent", context)


@functools.cache
def _loaded(kernel: Kernel, index: int) -> ctypes.c_void_p:
    library, module, function = compiler(), ctypes.c_void_p(), ctypes.c_void_p()
    assert library is not None
    _call("cuModuleLoadData", ctypes.byref(module), build(kernel, library))
    _call("cuModuleGetFunction", ctypes.byref(function), module, kernel.source.stem.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
    return function


def packed(fields: Sequence[torch.Tensor | int | float | None]) -> bytes:
    """A kernel's one argument: a struct of pointers, int64 and doubles."""
    # An isinstance of Tensor is slow, and this runs for every field of every launch.
    values = [x if isinstance(x, (int, float)) else 0 if x is None else x.data_ptr() for x in fields]
    return struct.pack("".join(["d" if type(x) is float else "q" for x in values]), *values)


def launch(kernel: Kernel, programs: int, fields: Sequence[torch.Tensor | int | float | None]) -> None:
    """On torch's current device and stream."""
    if programs:
        stream = torch.cuda.current_stream()
        _enter_context(stream.device_index)
        _call(
            "cuLaunchKernel", _loaded(kernel, stream.device_index), programs, 1, 1, kernel.threads, 1, 1,
            kernel.shared_bytes, ctypes.c_void_p(stream.cuda_stream), (ctypes.c_char_p * 1)(packed(fields)), None,
        )  # fmt: skip
