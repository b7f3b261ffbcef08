"""Which source a process has imported. The files alone cannot tell, since they may be edited during a run.

The judge stamps the files before it starts the process that imports them. If they still bear that stamp after an
import, they have not been touched in between, and so the process runs the source that they hold.
"""

import functools
import hashlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

STAMP = "KERNTWIN_SOURCE_STAMP"  # the variable in which the judge hands its stamp down
_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("compare", "jax_ref")


class Source(NamedTuple):
    content: str  # a hash, which is the same for every checkout of this source
    stamp: str  # It changes with every write too, also with one that restores the content.


def read_source() -> Source | None:
    """The source of the references and of the judge, as it is now. None if a file cannot be read."""
    content, writes = hashlib.sha256(), []
    try:
        for file in sorted(file for package in _PACKAGES for file in (_ROOT / package).rglob("*.py")):
            content.update(repr((str(file.relative_to(_ROOT)), hashlib.sha256(file.read_bytes()).digest())).encode())
            status = file.stat()
            writes.append((status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return None
    return Source(content.hexdigest(), hashlib.sha256(repr((content.digest(), writes)).encode()).hexdigest())


@functools.lru_cache(1)
def _content_if_untouched(stamp: str, imports: frozenset[tuple[str, int]]) -> str | None:
    """The files are read again only after a further import. An edit that no import follows changes no code."""
    if not all(Path(file).resolve().is_relative_to(_ROOT / name) for name, file in _packages_in_use()):
        return None
    source = read_source()
    return source.content if source and source.stamp == stamp else None


def _packages_in_use() -> list[tuple[str, str]]:
    """A `jax_ref` in the working directory may hide the one that lies beside this package."""
    return [(name, sys.modules[name].__file__ or "") for name in _PACKAGES if name in sys.modules]


def imported_source() -> str | None:
    """A hash of the source that this process has imported so far. None if that is not certain."""
    if not (stamp := os.environ.get(STAMP)):
        return None
    # A module that is reloaded gets a new spec.
    ours = ((name, module) for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES))
    return _content_if_untouched(stamp, frozenset((name, id(getattr(x, "__spec__", None))) for name, x in ours))
