"""Compile and launch CUDA C++ through cuda-bindings, which torch's CUDA wheels bring. No toolkit is needed.

A kernel takes one struct, `Arguments`, whose fields are tensor maps, pointers, int64 and doubles. A launch names each
field, and the build asserts that the struct has those very fields, in that order and of those kinds.
"""

import functools
import hashlib
import itertools
import struct
import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.cache import get_cache_manager

from . import cuda, interpreter
from .cuda import tensor_map
from .launch import card
from .lengths import Length

_TENSOR_MAP = f"{tensor_map.BYTES}s"  # its kind
_LAYOUT_CHECK = """
#ifdef __CUDACC_RTC__
#define OFFSET(field) __INTADDR__(&((Arguments*)0)->field)
#else
#define OFFSET(field) __builtin_offsetof(Arguments, field)
#endif
template <class T> constexpr char KIND = '?';
template <class T> constexpr char KIND<T*> = 'P';
template <> constexpr char KIND<long long> = 'q';
template <> constexpr char KIND<double> = 'd';
template <> constexpr char KIND<struct TensorMap> = 's';
#define FIELD(offset, field, kind) static_assert( \\
    OFFSET(field) == offset && KIND<decltype(((Arguments*)0)->field)> == kind, \\
    "the launch and the struct disagree on the place or the kind of " #field);
"""


_failures: list[str] = []


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded."""


class Kernel(NamedTuple):
    """The function that is named after its file, and may include the .cuh files beside it or in cuda/."""

    source: Path
    threads: int
    shared_bytes: int
    defines: tuple[tuple[str, int], ...] = ()
    layout: tuple[tuple[str, str], ...] = ()  # each field of its argument, and its kind as `struct` spells it
    cluster: int = 1  # how many neighbouring programs run together
    starts_early: bool = False  # whether it may begin while the kernel before it still runs: see cuda/ptx.cuh

    @property
    def flags(self) -> list[str]:
        defines = (*self.defines, ("SHARED_BYTES", self.shared_bytes), ("CLUSTER", self.cluster))
        return ["-std=c++17", *(f"-D{name}={value}" for name, value in defines)]

    @property
    def _offsets(self) -> list[int]:
        """Where each field starts, and where the last one ends."""
        return list(itertools.accumulate((struct.calcsize(kind) for _, kind in self.layout), initial=0))

    @property
    def padding(self) -> int:
        """The bytes after the last field. A struct that holds a tensor map is aligned as that is."""
        return -self._offsets[-1] % 64 if _TENSOR_MAP in dict(self.layout).values() else 0

    @property
    def layout_check(self) -> str:
        """C++ to follow the source."""
        *starts, end = self._offsets
        placed = zip(starts, self.layout, strict=True)
        fields = "".join(f"FIELD({start}, {name}, '{kind[-1]}')\n" for start, (name, kind) in placed)
        size = f'static_assert(sizeof(Arguments) == {end + self.padding}, "the launch leaves out a field");\n'
        return _LAYOUT_CHECK + fields + size


@functools.cache
def compiler() -> Any:
    """The bindings of NVRTC, or None and a warning."""
    try:
        from cuda.bindings import nvrtc  # type: ignore[import-untyped, import-not-found, unused-ignore]

        nvrtc.nvrtcVersion()  # The library itself loads on first use.
    except (ImportError, RuntimeError, OSError) as error:
        warnings.warn(f"kerntwin takes its slower Triton kernels, since NVRTC did not load: {error}", stacklevel=2)
        return None
    return nvrtc


def device_refusal(device: torch.device) -> str | None:
    """Say why no CUDA kernel can run on this device, or return None if they can."""
    if device.type != "cuda" or not card(device).hopper or interpreter.is_active():
        return "it needs an H100 or H200"
    return None if compiler() else "NVRTC did not load"


def refusal(device: torch.device) -> str | None:
    """Say what `device_refusal` says, or else why a kernel has failed to build in this process."""
    return device_refusal(device) or (_failures[0] if _failures else None)


def _checked(answer: tuple[Any, ...]) -> Any:
    """Each binding returns a status, and then its result if it has one."""
    if answer[0]:
        raise RuntimeError(f"CUDA error {int(answer[0])}: {answer[0].name}")
    return answer[-1]


def build(kernel: Kernel, nvrtc: Any) -> bytes:
    """The machine code for Hopper. It is kept in Triton's cache."""
    headers = sorted([*kernel.source.parent.glob("*.cuh"), *cuda.FOLDER.glob("*.cuh")])
    source, texts = (kernel.source.read_text() + kernel.layout_check).encode(), [x.read_bytes() for x in headers]
    flags = [flag.encode() for flag in ("-arch=sm_90a", *kernel.flags)]
    cache = get_cache_manager(hashlib.sha256(repr((source, texts, flags, nvrtc.nvrtcVersion())).encode()).hexdigest())
    if path := cache.get_file("kernel.cubin"):
        return Path(path).read_bytes()

    names = [path.name.encode() for path in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(source, kernel.source.name.encode(), len(texts), texts, names))

    def output(size: Any, read: Any) -> bytes:
        _checked(read(program, buffer := bytearray(_checked(size(program)))))
        return bytes(buffer)

    try:
        if status := nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {kernel.source.name} ({status.name}):\n{log}")
        cubin = output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(cubin, "kernel.cubin")
    return cubin


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _make_context_current(index: int) -> None:
    """torch leaves a thread without a context until it needs one there."""
    driver = _driver()
    if not int(_checked(driver.cuCtxGetCurrent())):
        device = _checked(driver.cuDeviceGet(index))
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))


def _function(cubin: bytes, kernel: Kernel, index: int) -> Any:
    driver = _driver()
    _make_context_current(index)
    module = _checked(driver.cuModuleLoadData(cubin))
    function = _checked(driver.cuModuleGetFunction(module, kernel.source.stem.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return function


@functools.cache
def load(kernel: Kernel, index: int) -> Any:
    """Return the kernel's function on the current device. If that fails, warn and raise BuildError."""
    try:
        return _function(build(kernel, compiler()), kernel, index)
    except (RuntimeError, OSError) as error:
        _failures.append(f"{kernel.source.name} failed to build: {error}")
        warnings.warn(f"kerntwin takes its slower Triton kernels from now on, since {_failures[-1]}", stacklevel=2)
        raise BuildError(_failures[-1]) from error


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, x in fields.items():
        yield from _flattened(x, f"{prefix}{name}.") if isinstance(x, dict) else [(prefix + name, x)]


def _kind(value: Any) -> str:
    if isinstance(value, tensor_map.TensorMap):
        return _TENSOR_MAP
    if isinstance(value, float):
        return "d"
    return "q" if isinstance(value, int | Length) else "P"


class Call:
    """What one launch of a plan keeps from run to run. Its kernel has the layout of its argument."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel, self.device, self.function = kernel, device, load(kernel, device.index)
        kinds = [kind for _, kind in kernel.layout]
        self._maps = kinds.count(_TENSOR_MAP)
        self._struct = struct.Struct(f"{''.join(kinds)}{kernel.padding}x")

    def packed(self, values: Sequence[Any]) -> bytes:
        """Return the kernel's argument, from the fields' values with an address for each buffer."""
        maps = [tensor_map.encoded(*x) for x in values[: self._maps]]
        return self._struct.pack(*maps, *values[self._maps :])


def call_of(kernel: Kernel, fields: Mapping[str, Any], device: torch.device) -> tuple[Call, tuple[Any, ...]]:
    """Return a launch, and the values of its fields in order.

    A field is a Buffer, None for a null pointer, a number, a `TensorMap`, or a dict for an inner struct. Tensor maps
    come before all others.
    """
    named = list(_flattened(fields))
    layout = tuple((name, _kind(x)) for name, x in named)
    return Call(kernel._replace(layout=layout), device), tuple(0 if x is None else x for _, x in named)


@functools.lru_cache(maxsize=1024)
def _config(programs: int, threads: int, shared_bytes: int, starts_early: bool, stream: int) -> Any:
    driver = _driver()
    early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = int(starts_early)
    config.gridDimX, config.gridDimY, config.gridDimZ = programs, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    config.attrs, config.numAttrs = [early], 1
    return config


def launch(call: Call, programs: int, values: Sequence[Any], stream: int) -> None:
    """Launch on the current device."""
    kernel = call.kernel
    _make_context_current(call.device.index)
    argument = array("Q", call.packed(values))
    arguments = array("Q", argument.buffer_info()[:1])
    config = _config(programs, kernel.threads, kernel.shared_bytes, kernel.starts_early, stream)
    _checked(_driver().cuLaunchKernelEx(config, call.function, arguments.buffer_info()[0], 0))
