"""Waves: batches of parameters that step at the same time, in scratch of a bounded size, by one CUDA graph."""

import gc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import ceil_div
from .program import Program
from .table import RECORD_WORDS

WAVE_BYTES = 384 * 2**20  # of scratch, for each plane. A parameter that needs more steps alone.
_MOST_IN_A_BATCH = 1024
_MOST_STREAMS = 16


class Batch(NamedTuple):
    program: Program
    jobs: list[int]

    @property
    def scratch_bytes(self) -> int:
        return len(self.jobs) * sum(self.program.scratch_sizes)


def _batches(program: Program, jobs: list[int]) -> Iterator[Batch]:
    """Cut like parameters into even batches that fill half a wave. The other half then fills the gaps on the GPU."""
    most = WAVE_BYTES * program.planes // 2 // sum(program.scratch_sizes)
    count = ceil_div(len(jobs), min(_MOST_IN_A_BATCH, max(1, most)))
    for i in range(count):
        yield Batch(program, jobs[i * len(jobs) // count : (i + 1) * len(jobs) // count])


def in_waves(alike: Sequence[Batch]) -> list[list[Batch]]:
    """Pack the parameters of one device into waves."""
    waves: list[list[Batch]] = []
    for batch in (part for each in alike for part in _batches(*each)):
        room = WAVE_BYTES * batch.program.planes - batch.scratch_bytes
        if waves and sum(x.scratch_bytes for x in waves[-1]) <= room:
            waves[-1].append(batch)
        else:
            waves.append([batch])
    return waves


def column_length(count: int) -> int:
    """Return the words in a column for `count` parameters. Each column starts at a multiple of 16 bytes."""
    return count + count % 2


class Launcher:
    """Runs every wave that has these programs and counts. From the second run on, it replays a graph of them."""

    def __init__(self, batches: Sequence[tuple[Program, int]], device: torch.device) -> None:
        words = [
            count * RECORD_WORDS.value + column_length(count) * (program.given_columns + len(program.scratch_sizes))
            for program, count in batches
        ]
        with torch.inference_mode(False):
            self._table = torch.empty(sum(words), dtype=torch.int64, device=device)
        self._batches = list(zip(batches, self._table.split(words), strict=True))
        self._compiled = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, table: Tensor) -> None:
        """Step with this table, which is on the host. A copy from pinned memory does not wait for the device."""
        self._table.copy_(table.pin_memory() if self._table.is_cuda else table, non_blocking=True)
        if self._compiled and self._table.is_cuda:
            self._graph = self._graph or self._captured()
            self._graph.replay()
            return
        for (program, count), part in self._batches:
            program.run(part, count)
        self._compiled = True

    def _captured(self) -> torch.cuda.CUDAGraph:
        """Record the batches side by side. `torch.cuda.graph` is not used, since it waits for the GPU."""
        streams = list({torch.cuda.Stream() for _ in range(min(_MOST_STREAMS, len(self._batches)))})
        collecting = gc.isenabled()
        gc.disable()  # Destroying another graph during a capture would spoil it.
        try:
            with torch.inference_mode(False), torch.cuda.stream(streams[0]):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._launch_side_by_side(streams)
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph

    def _launch_side_by_side(self, streams: Sequence[torch.cuda.Stream]) -> None:
        first, *others = streams
        for stream in others:
            stream.wait_stream(first)
        try:
            for i, ((program, count), part) in enumerate(self._batches):
                with torch.cuda.stream(streams[i % len(streams)]):
                    program.run(part, count)
        finally:
            for stream in others:
                first.wait_stream(stream)
