"""The paths of our own `chunk_kda`, for the `configs` check to force and for the report to name."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch_impl.kda import routes
from torch_impl.kda.paths import Path, forcing
from torch_impl.kda.scan_paths import CUDA_SCANS, FP32_SCANS, PAIRED_SCANS, SEGMENTED_SCANS
from torch_impl.kda.validate import validate

from ...declare import Inputs


def configs(scans: Sequence[Path]) -> dict[str, Callable[[], AbstractContextManager[None]]]:
    """Return a config for each forward in one pass, and for the chunkwise form with each of its kernels and scans."""
    one_pass = [(path,) for path in routes.FORWARDS if path is not routes.CHUNKWISE]
    chunkwise = [(routes.CHUNKWISE, kernels, scan) for kernels in routes.CHUNK_KERNELS for scan in scans]
    # These scans never follow those kernels, unless they are forced.
    unused = [(routes.TRITON_CHUNKS, scan) for scan in (SEGMENTED_SCANS, *CUDA_SCANS)]
    unused += [(routes.LONG_TRITON_CHUNKS, scan) for scan in (SEGMENTED_SCANS, CUDA_SCANS[0], PAIRED_SCANS)]
    unused += [(kernels, FP32_SCANS) for kernels in (routes.CUDA_CHUNKS, routes.LONG_TRITON_CHUNKS)]
    chunkwise = [paths for paths in chunkwise if paths[1:] not in unused]
    return {
        ", ".join(path.name for path in paths): functools.partial(forcing, *paths) for paths in one_pass + chunkwise
    }


def path(inputs: Inputs) -> str:
    """Name the paths that `chunk_kda` takes on these inputs. A call that serves has no backward."""
    p = validate(**inputs)
    forward = ", ".join(routes.forward_route(p))
    return forward if p.serving else f"{forward}; backward: {', '.join(routes.backward_route(p))}"
