"""Mutants of the Triton code for scaled fp16. It runs only between the CUDA kernels, so `kerntwin mutate` misses it."""

import contextlib
import dataclasses
import linecache
from collections.abc import Iterator

from compare.commands.mutate.triton_mutant import TritonMutant, find_triton_mutants
from compare.ops.kda import KDA_CHUNK
from compare.row import Row
from tests.emulator import emulating
from torch_impl.kda.paths import forcing
from torch_impl.kda.routes import CHUNKWISE

_CASES = ("tuned-K96-V72-fp16", "tuned-K104-V64-fp16", "tuned-large-state-fp16")
OP = dataclasses.replace(
    KDA_CHUNK, cases=[dataclasses.replace(KDA_CHUNK.case(name), checks=()) for name in _CASES], sharding=None
)


@contextlib.contextmanager
def _in_scaled_fp16() -> Iterator[None]:
    with emulating(), forcing(CHUNKWISE):
        yield


class ScaledMutant(TritonMutant):
    def first_bad_row(self) -> Row | None:
        with _in_scaled_fp16():
            return super().first_bad_row()


def _concerns_units(mutant: TritonMutant) -> bool:
    file, _, line = mutant.case.partition(":")
    return file.endswith("/scaled.py") or "unit" in linecache.getline(file, int(line))


def find_scaled_mutants(seed: int) -> list[ScaledMutant]:
    with _in_scaled_fp16():
        found = find_triton_mutants([f"{__name__}:OP"], None, "full", seed)
    return [ScaledMutant(**vars(mutant)) for mutant in found if _concerns_units(mutant)]
