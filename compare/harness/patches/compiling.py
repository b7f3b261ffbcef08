"""Triton's cache, for processes that need the same kernels at the same time: one compiles, and the others wait."""

import contextlib
import weakref
from collections.abc import Callable
from typing import TypeVar

import filelock
from triton.runtime.cache import FileCacheManager, triton_key

from .. import conditions

T = TypeVar("T")
_PATIENCE_SECONDS = 120  # After that a process compiles the kernel itself, which is wasteful but safe.
_BINARIES = (".so", ".cubin")  # The launchers that Triton builds with a C compiler, and our CUDA kernels
_locks = weakref.WeakSet[filelock.BaseFileLock]()

triton_key()  # It hashes Triton's whole library, and keeps the result. Here that happens once for all workers.


def _release_after_kernel(inside: bool | None) -> None:
    """Release every lock. The traceback of a compilation that failed keeps its manager alive, and with it the lock."""
    if not inside:
        for lock in list(_locks):
            lock.release()


conditions.observers.append(_release_after_kernel)


class OneAtATime(FileCacheManager):
    """A cache manager that holds a lock from a miss until the entry is put. Triton makes one for each compilation."""

    _making: str | None = None  # the file or the group that this process is to put

    def _find_or_claim(self, find: Callable[[str], T | None], filename: str) -> T | None:
        if (found := find(filename)) or not self.lock_path:  # Triton's folder of overrides has no lock.
            return found
        # A backward compiles on a thread of its own.
        self._lock, self._making = filelock.FileLock(self.lock_path, thread_local=False), filename
        _locks.add(self._lock)
        with contextlib.suppress(filelock.Timeout):
            self._lock.acquire(_PATIENCE_SECONDS)
        if found := find(filename):
            self._release(filename)
        return found

    def _release(self, filename: str) -> None:
        if filename == self._making:
            self._lock.release()

    def get_file(self, filename: str) -> str | None:
        find = super().get_file
        return self._find_or_claim(find, filename) if filename.endswith(_BINARIES) else find(filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        return self._find_or_claim(super().get_group, filename)

    def put(self, data: bytes | str, filename: str, binary: bool = True) -> str:
        path = super().put(data, filename, binary)
        if filename.endswith(_BINARIES):
            self._release(filename)
        return path

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        path = super().put_group(filename, group)
        self._release(filename)
        return path
