"""Triton's cache, for processes that need the same kernels at the same time: one compiles, and the others wait."""

import contextlib

import filelock
from triton.runtime.cache import FileCacheManager, triton_key

_PATIENCE_SECONDS = 120  # After that a process compiles the kernel itself, which is wasteful but safe.

triton_key()  # It hashes Triton's whole library, and keeps the result. Here that happens once for all workers.


class OneAtATime(FileCacheManager):
    """Triton makes one for each compilation. If that fails, the lock goes with the manager."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._lock = filelock.FileLock(self.lock_path)
        if found := super().get_group(filename):
            return found
        with contextlib.suppress(filelock.Timeout):
            self._lock.acquire(_PATIENCE_SECONDS)
        if found := super().get_group(filename):
            self._lock.release()
        return found

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        try:
            return super().put_group(filename, group)
        finally:
            self._lock.release()
