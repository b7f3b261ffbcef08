"""The ways to walk over the chunks, and when each is the fastest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..launch import ceil_div
from . import hopper
from .paths import Path
from .problem import Problem
from .tilings import tiling


@dataclass(frozen=True, kw_only=True)
class ScanPath(Path):
    row: int = 0  # of `Tiling.scans`
    cuda_width: int = 0  # If a CUDA kernel runs both scans: the channels of V that a program takes.


def _fit_the_card(p: Problem, row: int, scans: int = 1) -> bool:
    return p.fits_the_card(slices=scans * ceil_div(p.sizes[5], tiling(p).scans[row].values))


# Each slice of V reads the whole chunk, so slices are narrow only while wide ones would leave the card idle.
NARROW_SCAN = ScanPath(name="narrow-scan", row=0, is_fast=lambda p: _fit_the_card(p, 0))
WIDE_SCAN = ScanPath(name="wide-scan", row=1)
PAIRED_SCANS = ScanPath(  # Two scans run at once, on two streams.
    name="paired-scans",
    row=2,
    refusal=lambda p: None if len(tiling(p).scans) > 2 else "no launch config was timed for these sizes in this dtype",
    is_fast=lambda p: p.long_sequences and _fit_the_card(p, 2, scans=2),
)


def _segments_are_fast(p: Problem) -> bool:
    """The slowdowns were timed against the path that the call would take otherwise: scans.cu, or Triton's in fp16."""
    return p.cuda_chunks and hopper.segments_save_time(p, slowdown=10 if p.scaled else 26)


SEGMENTED_SCANS = ScanPath(name="segmented-scans", row=1, refusal=hopper.segments_refusal, is_fast=_segments_are_fast)


def _cuda_scans(width: int, is_fast: Callable[[Problem], bool]) -> ScanPath:
    refusal = functools.partial(hopper.scans_refusal, values=width)
    return ScanPath(
        name=f"cuda-scans-{width}", cuda_width=width, refusal=refusal, is_fast=is_fast, needs_aligned_rows=True
    )


CUDA_SCANS = (
    _cuda_scans(128, lambda p: not p.fits_the_card(slices=2 * ceil_div(p.sizes[5], 64))),
    _cuda_scans(64, lambda p: True),
)
FP32_SCANS = ScanPath(name="fp32-scans", cuda_width=32, refusal=hopper.fp32_scans_refusal, needs_aligned_rows=True)
ONE_SCAN, TWO_SCANS = (NARROW_SCAN, WIDE_SCAN), (PAIRED_SCANS, NARROW_SCAN, WIDE_SCAN)
BOTH_WAYS = (SEGMENTED_SCANS, *CUDA_SCANS, FP32_SCANS, *TWO_SCANS)
