"""Compiled references and the spreads of their noisy runs, kept on disk from one worker and one run to the next.

JAX's own cache spares the compiler only: to find an entry, it must first trace and lower the reference again. Here an
entry is found by all that the trace depends on, which is known only for our own references.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import filelock
import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from ..files import replacing

T = TypeVar("T")
FOLDER = "KERNTWIN_COMPILED_DIR"  # Workers set it. Any other process could have patched a reference.
_PATIENCE_SECONDS = 60  # for another worker that is compiling the same, after which this one does so too
_ROOT = Path(__file__).resolve().parents[2]
# A reference takes far longer to compile than to run, and the workers have filled the cores already.
_COMPILER_OPTIONS: dict[str, Any] = {
    "cpu": {"xla_backend_optimization_level": 0},  # It gets small tensors only.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_force_compilation_parallelism": 1},  # cuBLAS comes compiled.
}


@functools.cache
def _source() -> str:
    files = sorted(file for package in ("compare", "jax_ref") for file in (_ROOT / package).rglob("*.py"))
    return _digest([(str(file.relative_to(_ROOT)), file.read_bytes()) for file in files])


@functools.cache
def _installation() -> tuple[Any, ...]:
    """The libraries that trace and compile, and the instructions that this CPU has."""
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    return [metadata.version(name) for name in ("jax", "jaxlib", "numpy")], features


def _digest(x: Any) -> str:
    return hashlib.sha256(repr(x).encode()).hexdigest()


def _stored(key: Any, make: Callable[[], T], dump: Callable[[T], Any], load: Callable[[Any], T]) -> T:
    """A folder that cannot be written, or an entry that cannot be read, only costs time."""
    settings = (sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"))
    path = Path(os.environ[FOLDER], _digest((key, settings, _installation())))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(f"{path}.lock", _PATIENCE_SECONDS))
        with contextlib.suppress(Exception):
            return load(pickle.loads(path.read_bytes()))
        made = make()
        with contextlib.suppress(OSError), replacing(path) as temporary:
            temporary.write_bytes(pickle.dumps(dump(made)))
    return made


def is_on() -> bool:
    return FOLDER in os.environ


def value(make: Callable[[], T], *key: Any) -> T:
    """`make()`, or what it gave for this source and a key with the same `repr`. A key with a None keeps nothing."""
    if None in key or not is_on():
        return make()
    return _stored((key, _source()), make, lambda x: x, lambda x: x)


def _compile(lowered: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    """Past JAX's own cache: what comes from there lacks its machine code when it is serialised again."""

    def use_cache(used: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", used)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    try:
        use_cache(False)
        return lowered.compile(_COMPILER_OPTIONS.get(platform))
    finally:
        use_cache(before)


def signature(args: Any) -> tuple[Any, ...]:
    """All that tracing sees of a tree of arrays."""
    leaves, tree = jax.tree.flatten(args)
    return tree, *((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))


def jit(function: Callable[..., T], *key: Any) -> Callable[..., T]:
    """`jax.jit`, for a function that `key` identifies as in `value`. It runs on the device of its first array."""
    jitted = jax.jit(function)

    def compiled_for(device: Any, args: Any) -> jax.stages.Compiled:
        """The code is stored under its program's text, so an edit that leaves that as it is costs no compiling."""
        lowered = functools.cache(lambda: jitted.lower(*args))
        load = functools.partial(
            serialize_executable.deserialize_and_load, backend=device.client, execution_devices=[device]
        )
        call = (signature(args), device.id, device.device_kind, device.client.platform_version)
        program = value(lambda: _digest((lowered().as_text(), lowered().out_tree)), *key, call)
        return _stored(
            (program, call, _COMPILER_OPTIONS),
            lambda: _compile(lowered(), device.platform),
            serialize_executable.serialize,
            lambda parts: load(*parts),
        )

    def call(*args: Any) -> T:
        (device,) = next(x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)).devices()
        if (kind := (device, signature(args))) not in compiled:
            compiled[kind] = compiled_for(device, args)
        return compiled[kind](*args)

    compiled: dict[Any, Any] = {}
    return jitted if None in key or not is_on() else call
