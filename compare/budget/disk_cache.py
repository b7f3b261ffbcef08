"""A cache on disk of compiled references, and of the spreads of their noisy runs. `KERNTWIN_CACHE=0` turns it off.

JAX's own cache spares the compiler only: to find an entry, it must first trace and lower the reference again. Here an
entry is found by all that the trace depends on, which is known only for our own references.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
from collections.abc import Callable, Hashable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import filelock
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from . import cache_files
from .source_stamp import imported_source

T = TypeVar("T")
_PATIENCE_SECONDS = 60  # for another worker that is compiling the same, after which this one does so too
# A reference takes far longer to compile than to run, and the workers have filled the cores already.
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},  # It gets small tensors only.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_force_compilation_parallelism": 1},  # cuBLAS comes compiled.
}


@functools.cache
def _installation() -> tuple[str, ...]:
    """The libraries that trace and compile, and the instructions that this CPU has."""
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    return jax.__version__, jaxlib.__version__, np.__version__, metadata.version("optax"), *features


def _digest(x: object) -> str:
    return hashlib.sha256(repr(x).encode()).hexdigest()


def _find_or_make(key: object, make: Callable[[], T], dump: Callable[[T], Any], load: Callable[[Any], T]) -> T:
    """Load the entry, or else make it and store it. If `dump` gives None, nothing is stored."""
    settings = (sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"))
    path = Path(os.environ[cache_files.FOLDER], _digest((key, settings, _installation())))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(f"{path}.lock", _PATIENCE_SECONDS))
        if (payload := cache_files.read_entry(path)) is not None:
            with contextlib.suppress(Exception):  # A whole entry may still not load, say under another driver.
                return load(pickle.loads(payload))
        made = make()
        with contextlib.suppress(Exception):  # JAX cannot serialise everything that it can run.
            if (stored := dump(made)) is not None:
                cache_files.write_entry(path, pickle.dumps(stored))
    return made


def is_on() -> bool:
    return cache_files.FOLDER in os.environ and cache_files.is_switched_on() and imported_source() is not None


def value(make: Callable[[], T], *key: object) -> T:
    """`make()`, or what that gave for this source and a key with the same `repr`. A key with a None caches nothing."""
    if None in key or not is_on():
        return make()
    source = imported_source()

    def unless_edited(made: T) -> T | None:
        """Making it may have imported a module that was edited meanwhile."""
        return made if imported_source() == source else None

    return _find_or_make((key, source), make, unless_edited, lambda stored: stored)


def _compile(lowered: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    """Compile past JAX's own cache: what comes from there lacks its machine code when it is serialised again."""

    def use_cache(used: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", used)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    try:
        use_cache(False)
        return lowered.compile(_COMPILER_OPTIONS.get(platform))
    except jax.errors.JaxRuntimeError as error:
        if "compile option" not in str(error):
            raise
        return lowered.compile()  # This XLA lacks one of the options, which only save time.
    finally:
        use_cache(before)


@functools.cache
def _no_tuning() -> dict[str, Any] | None:
    options = {"xla_gpu_autotune_level": 0}
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # This XLA lacks the option, which only saves time.
        return None
    return options


def untuned_jit(function: Callable[..., T], static_argnums: int | tuple[int, ...] = ()) -> Callable[..., T]:
    """`jax.jit`, without XLA's trials of each large product on a GPU. A reference runs too seldom to repay them."""
    return jax.jit(function, static_argnums=static_argnums, compiler_options=_no_tuning())


def signature(args: object) -> tuple[Hashable, ...]:
    """All that tracing sees of a tree of arrays."""
    leaves, tree = jax.tree.flatten(args)
    return tree, *((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))


def jit(function: Callable[..., T], *key: object) -> Callable[..., T]:
    """`jax.jit`, for a function that `key` identifies as in `value`. It runs on the device of its first array."""
    jitted = jax.jit(function)
    if None in key or not is_on():
        return jitted
    compiled: dict[Hashable, jax.stages.Compiled] = {}

    def compiled_for(device: Any, args: tuple[object, ...]) -> jax.stages.Compiled:
        """The code is stored under its program's text, so an edit that leaves that as it is costs no compiling."""
        lowered = functools.cache(lambda: jitted.lower(*args))
        load = functools.partial(
            serialize_executable.deserialize_and_load, backend=device.client, execution_devices=[device]
        )
        call = (signature(args), device.id, device.device_kind, device.client.platform_version)
        program = value(lambda: _digest((lowered().as_text(), lowered().out_tree)), *key, call)
        return _find_or_make(
            (program, call, _COMPILER_OPTIONS),
            lambda: _compile(lowered(), device.platform),
            serialize_executable.serialize,
            lambda parts: load(*parts),
        )

    def run(*args: object) -> T:
        (device,) = next(x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)).devices()
        if (kind := (device, signature(args))) not in compiled:
            compiled[kind] = compiled_for(device, args)
        return compiled[kind](*args)

    return run


class _CheckedEntries:
    """Storage for JAX's own cache. JAX's has no checksum under zstd, and never replaces a damaged entry."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder)  # JAX reads this attribute.
        with contextlib.suppress(OSError):
            self._path.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        return cache_files.read_entry(self._path / key)

    def put(self, key: str, value: bytes) -> None:
        cache_files.write_entry(self._path / key, value)


def check_entries_of_jax() -> None:
    """Give the entries of JAX's own cache a checksum too, unless the user has put that cache in a folder of theirs."""
    if jax.config.values["jax_compilation_cache_dir"] != str(cache_files.jax_folder()):
        return
    from jax._src import compilation_cache as private

    if hasattr(private, "get_file_cache"):
        vars(private)["get_file_cache"] = lambda folder: (_CheckedEntries(folder), folder)
    else:  # That cache only saves time.
        jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
