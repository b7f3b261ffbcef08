"""Launch plans: a launcher runs once for each shape, and later calls only allocate, fill in addresses and launch.

A planner is a function of `Buffer`s and hashable options. It asks its plan for scratch and launches, and returns the
buffers that hold its results. It sees nothing that is not in the plan's key, so a kept plan cannot be stale.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import interpreter, nvrtc
from .binding import Place, binder, buffers_in
from .buffers import Buffer
from .launch import on_device_of, settings

Planner = Callable[[Sequence[Any], Any], Sequence[Buffer]]
Action = Callable[[list[Any], int], Any]  # of the tensors by slot, and the stream
# Scratch buffers of up to this many bytes share one allocation, which saves the host's time. A larger one has its own,
# and is freed after its last use.
_SHARED_UP_TO = 8 * 2**20
_MOST_KEPT = 1024
_INTERPRETING = interpreter.is_active()
_ALIGNMENT = 512  # as torch's allocator has it


class _Step(NamedTuple):
    allocates: list[Buffer]
    act: Action
    frees: list[int]


class Plan:
    def __init__(self, planner: Planner, tensors: Sequence[Any], options: Hashable, compiled: bool) -> None:
        """With `compiled`, Triton kernels are compiled now, and are launched without going through Triton's JIT."""
        self.device, self._compiled, self._first_own = tensors[0].device, compiled, len(tensors)
        self._driver, self._index = triton.runtime.driver.active if compiled else None, self.device.index
        self._on_gpu = self.device.type == "cuda"
        self._own: list[Buffer] = []
        self._for_torch: set[int] = set()  # the slots that must be tensors of their own
        self._asked: list[tuple[Callable[[Place], Action], list[Buffer]]] = []  # each step, and what it uses
        inputs = [None if x is None else Buffer.like(x, self, slot) for slot, x in enumerate(tensors)]
        self._results = [x.slot for x in planner(inputs, options)]
        self._steps = self._schedule(self._share_workspace())

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Buffer:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._own.append(Buffer(self, self._first_own + len(self._own), shape, strides, dtype, self.device))
        return self._own[-1]

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """A step in torch. Each buffer among the arguments becomes its tensor."""
        bind: Any = binder(args, None)
        self._asked.append((lambda place: lambda tensors, stream: function(*bind(tensors)), used := buffers_in(args)))
        self._for_torch.update(x.slot for x in used)

    def clear(self, x: Buffer) -> None:
        self.call(Tensor.zero_, x)

    def pause(self) -> None:
        """Call `run`'s `meanwhile` at this point. It may read and write the inputs."""
        self._asked.append((lambda place: lambda tensors, stream: tensors[-1](), []))

    def launch(self, kernel: Any, programs: int, *args: Any, **named: Any) -> None:
        """A Triton kernel. Its launch options come by name, as may its last constants."""

        def compiled(place: Place) -> Action:
            start = kernel.warmup(*args, grid=(programs,), **named)[programs, 1, 1]
            bind: Any = binder((*args, *(named[name] for name in kernel.arg_names[len(args) :])), place)
            return lambda tensors, stream: start(*bind(tensors), stream=stream)

        def interpreted(place: Place) -> Action:
            bind: Any = binder(args, None)
            return lambda tensors, stream: kernel[(programs,)](*bind(tensors), **named)

        if programs:
            self._asked.append((compiled if self._compiled else interpreted, buffers_in(args)))

    def launch_cuda(self, kernel: nvrtc.Kernel, programs: int, fields: Mapping[str, Any]) -> None:
        """A CUDA kernel, with the fields of its `Arguments` by name."""

        def action(place: Place) -> Action:
            call = nvrtc.Call(kernel, programs, fields, place, self.device)
            return lambda tensors, stream: nvrtc.launch(call, tensors, stream)

        if programs:
            self._asked.append((action, buffers_in(fields)))

    def overlap_last_two(self) -> None:
        """Let the last two launches run at once, on two streams. Neither may write what the other uses."""
        (first, used_first), (second, used_second) = self._asked[-2:]

        def both(place: Place) -> Action:
            one, other, side = first(place), second(place), torch.cuda.Stream(self.device)

            def act(tensors: list[Any], stream: int) -> None:
                side.wait_stream(main := torch.cuda.current_stream())
                one(tensors, side.cuda_stream)
                other(tensors, stream)
                main.wait_stream(side)

            return act

        if self._compiled:
            self._asked[-2:] = [(both, used_first + used_second)]

    def _share_workspace(self) -> Place:
        """The interpreter keeps buffers apart, so that it can check each access against its own."""
        offsets, size, apart = {}, 0, {*self._results, *self._for_torch}
        for x in self._own if self._compiled else ():
            if x.slot not in apart and (own := x.numel() * x.element_size()) <= _SHARED_UP_TO:
                offsets[x.slot] = size
                size += -(-own // _ALIGNMENT) * _ALIGNMENT
        workspace = self.new((size,), torch.uint8)
        return lambda x: (workspace.slot, offsets[x.slot] + x.offset) if x.slot in offsets else (x.slot, x.offset)

    def _schedule(self, place: Place) -> list[_Step]:
        """Each buffer lives from its first use to its last, which sets the peak memory."""
        steps = [_Step([], make(place), []) for make, _ in self._asked] or [_Step([], lambda *_: None, [])]
        uses = [{place(x)[0] for x in used} for _, used in self._asked]
        for x in self._own:
            users = [step for step, slots in zip(steps, uses, strict=False) if x.slot in slots]
            if x.slot in self._results:
                (users or steps)[0].allocates.append(x)
            elif users:
                users[0].allocates.append(x)
                users[-1].frees.append(x.slot)
        return steps

    def run(self, inputs: Sequence[Tensor | None], meanwhile: Callable[[], None] | None = None) -> list[Tensor]:
        """The results for tensors that are laid out as those that the plan was made for."""
        if self._on_gpu and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(inputs, meanwhile)
        stream = self._driver.get_current_stream(self._index) if self._driver else 0
        tensors: list[Any] = [*inputs, *self._own, meanwhile]
        for allocates, act, frees in self._steps:
            for x in allocates:
                tensors[x.slot] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
            act(tensors, stream)
            for slot in frees:
                tensors[slot] = None
        return [tensors[slot] for slot in self._results]


_kept: dict[Hashable, Plan] = {}


def plan_for(planner: Planner, tensors: Sequence[Any], options: Hashable, once: bool = False) -> Plan:
    """The plan for tensors like these. The first sets the device and the working dtype, and any other may be None.

    With `once`, the plan is not kept.
    """
    if once or _INTERPRETING or not tensors[0].is_cuda:
        plan = Plan(planner, tensors, options, compiled=False)  # A test can then swap a kernel.
        on_device_of(tensors[0])  # It makes the interpreter ready, or says why that cannot be done.
        return plan
    layouts = [
        None if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16) for x in tensors
    ]
    if kept := _kept.get(key := (planner, options, settings(tensors[0].dtype), *layouts)):
        return kept
    with torch.cuda.device(tensors[0].device):
        plan = Plan(planner, tensors, options, compiled=True)
    if len(_kept) >= _MOST_KEPT:  # Lengths that never repeat must not fill the host's memory.
        _kept.clear()
    _kept[key] = plan
    return plan
