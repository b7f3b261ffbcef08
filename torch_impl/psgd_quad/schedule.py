"""A schedule: which parameters step in which wave, and how each wave's table is filled.

It holds no tensor, so it serves every step whose tensors are laid out alike, wherever they are.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import interpreter
from ..launch import on_device_of
from .program import Form, Program
from .step import step_program
from .table import INTEGER_FIELDS, RECORD_WORDS, Settings
from .waves import Batch, Launcher, column_length, in_waves

Words = npt.NDArray[np.int64]
_MOST_KEPT = 256  # programs, and launchers with their graphs
_GRADIENT = 1  # its place among a parameter's tensors


class Launchers:
    """One optimizer's programs and launchers, of which it keeps those that it used last."""

    def __init__(self) -> None:
        self.program = functools.lru_cache(_MOST_KEPT)(step_program)
        self.launcher = functools.lru_cache(_MOST_KEPT)(Launcher)


class _Wave(NamedTuple):
    launcher: Launcher
    sources: Words  # Each word of the table is a word of the step, plus its offset.
    offsets: Words
    tensors: Words  # the indices of the caller's tensors that it uses


def records(settings: Sequence[Settings]) -> Words:
    """Return the settings as the table holds them, one in each row."""
    integers = np.array([each[:INTEGER_FIELDS] for each in settings], np.uint64)
    floats = np.array([each[INTEGER_FIELDS:] for each in settings], np.float64)
    return np.concatenate([integers.view(np.int64), floats.view(np.int64)], axis=1)


def addresses_of(tensors: Sequence[Tensor]) -> Words:
    return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))


class Schedule:
    """The waves for parameters of these forms. `tensors` has each one's tensors in turn, in a `Program`'s order.

    The words of a step are the address of each tensor, the address of the scratch, and then each parameter's record.
    """

    def __init__(self, forms: Sequence[Form], tensors: Sequence[Tensor], launchers: Launchers) -> None:
        alike: dict[Form, list[int]] = defaultdict(list)
        for job, form in enumerate(forms):
            alike[form].append(job)
        programs = {form: launchers.program(form) for form in alike}
        self._starts = np.array([0, *itertools.accumulate(programs[form].given_columns for form in forms)])
        self.gradients = set((self._starts[:-1] + _GRADIENT).tolist())  # the only tensors that it does not write
        self._unreadable = np.array([not self._is_readable(x) for x in tensors])
        self._devices: dict[torch.device, tuple[int, list[_Wave]]] = {}  # the bytes of scratch, and the waves
        for device in dict.fromkeys(form.device for form in alike):
            waves = in_waves([Batch(programs[form], jobs) for form, jobs in alike.items() if form.device == device])
            scratch_bytes = max(sum(batch.scratch_bytes for batch in wave) for wave in waves)
            self._devices[device] = scratch_bytes, [self._wave(wave, launchers) for wave in waves]

    @staticmethod
    def _is_readable(x: Tensor) -> bool:
        """Whether a kernel can use x through its address. Triton's interpreter reads only the host's memory."""
        return x.is_contiguous() and not x.is_neg() and not (x.is_cuda and interpreter.is_active())

    def _wave(self, batches: Sequence[Batch], launchers: Launchers) -> _Wave:
        scratch_word, used = self._starts[-1], 0
        sources: list[Words] = []
        offsets: list[Words] = []
        tensors: list[Words] = []
        for program, jobs in batches:
            count, length = len(jobs), column_length(len(jobs))
            settings = scratch_word + 1 + np.array(jobs)[:, None] * RECORD_WORDS.value + np.arange(RECORD_WORDS.value)
            given = np.arange(program.given_columns)[:, None] + self._starts[np.resize(jobs, length)]
            sources += [settings.ravel(), given.ravel(), np.full(len(program.scratch_sizes) * length, scratch_word)]
            offsets.append(np.zeros(settings.size + given.size, np.int64))
            tensors.append(given[:, :count].ravel())
            for size in program.scratch_sizes:
                offsets.append(used + size * np.arange(length))
                used += size * count
        counted: tuple[tuple[Program, int], ...] = tuple((program, len(jobs)) for program, jobs in batches)
        launcher = launchers.launcher(counted, batches[0].program.form.device)
        return _Wave(launcher, *map(np.concatenate, (sources, offsets, tensors)))

    def run(self, tensors: Sequence[Tensor], addresses: Words, settings: Words) -> None:
        """Step in place. Nothing here waits for the device."""
        words = np.concatenate([addresses, [0], settings.ravel()])
        copied = self._unreadable | (addresses % 16 != 0) | (addresses == 0)
        for device, (scratch_bytes, waves) in self._devices.items():
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            words[len(tensors)] = scratch.data_ptr()
            with on_device_of(scratch):
                for wave in waves:
                    self._run_wave(wave, tensors, wave.tensors[copied[wave.tensors]].tolist(), words, device)

    def _run_wave(
        self, wave: _Wave, tensors: Sequence[Tensor], copied: list[int], words: Words, device: torch.device
    ) -> None:
        copies = [torch.empty(tensors[i].shape, dtype=tensors[i].dtype, device=device) for i in copied]
        for i, copy in zip(copied, copies, strict=True):
            words[i] = copy.copy_(tensors[i]).data_ptr()
        wave.launcher.run(torch.from_numpy(words[wave.sources] + wave.offsets))
        for i, copy in zip(copied, copies, strict=True):
            if i not in self.gradients:
                tensors[i].copy_(copy)
