"""Launch plans: a launcher runs once, and later calls only allocate, fill in addresses and lengths, and launch.

A planner is a function of `Buffer`s and hashable options. It asks its plan for scratch and launches, and returns the
buffers that hold its results. The plan writes these steps down as one Python function. The planner sees nothing that
is neither in the plan's key nor among its conditions (see lengths.py), so a kept plan cannot be stale.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import interpreter, nvrtc
from .binding import Namespace, buffers_in, for_any_length
from .buffers import Buffer, Size
from .launch import card, dot_precision, on_device_of
from .lengths import Conditions, Length, text_of, value_of

Planner = Callable[[Sequence[Any], Any], Sequence[Buffer]]
Varying = Mapping[int, tuple[int, ...]]  # by the slot of an input: the axes whose sizes change from call to call
# Scratch buffers of up to this many bytes share one allocation, which saves the host's time. A larger one has its own,
# and is freed after its last use.
_SHARED_UP_TO = 8 * 2**20
_MOST_KEYS, _MOST_FOR_A_KEY = 1024, 64
_INTERPRETING = interpreter.is_active()
_ALIGNMENT = 512  # as torch's allocator has it


class _Step(NamedTuple):
    lines: list[str]
    uses: list[Buffer]


class Plan:
    """The steps of one planner, for all tensors that `fits` accepts."""

    def __init__(
        self, planner: Planner, tensors: Sequence[Any], options: Hashable, varying: Varying, compiled: bool
    ) -> None:
        """With `compiled`, Triton kernels are compiled now, and are launched without going through Triton's JIT."""
        self.device, self._compiled, self._first_own = tensors[0].device, compiled, len(tensors)
        self._driver, self._index = triton.runtime.driver.active if compiled else None, self.device.index
        self._on_gpu = self.device.type == "cuda"
        self._names = Namespace(torch=torch, nvrtc=nvrtc, device=self.device)
        self._conditions: Conditions = {}
        self._own: list[Buffer] = []
        self._steps: list[_Step] = []
        self._apart: set[int] = set()  # the slots that must be tensors of their own
        self._reading = [f"{''.join(f't{slot}, ' for slot in range(len(tensors)))}= inputs"]  # Both functions start so.
        inputs = [None if x is None else self._input(x, slot, varying.get(slot)) for slot, x in enumerate(tensors)]
        results = [x.slot for x in planner(inputs, options)]
        self._run = self._names.function("inputs, stream, meanwhile", [*self._reading, *self._body(results)])
        # Given tensors that have the plan's key, this says whether their lengths and strides suit the plan too.
        self.fits: Callable[[Sequence[Any]], bool] = self._names.function(
            "inputs", [*self._reading, f"return {' and '.join(['True', *self._conditions])}"]
        )

    def _input(self, x: Tensor, slot: int, axes: tuple[int, ...] | None) -> Buffer:
        """Return the buffer for an input. A stride varies if it steps over the whole of an axis that does."""
        shape: list[Size] = [*x.shape]
        strides: list[Size] = [*x.stride()]
        if axes is not None:
            sizes, steps = ([f"{kind}{slot}_{axis}" for axis in range(x.ndim)] for kind in ("size", "stride"))
            self._reading += [f"[{', '.join(sizes)}] = t{slot}.shape", f"[{', '.join(steps)}] = t{slot}.stride()"]
            for axis, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
                if axis in axes:
                    shape[axis] = Length(size, sizes[axis], 1, self._conditions)
                else:
                    self._conditions[f"{sizes[axis]} == {size}"] = None
                inner = [s for i, s in enumerate(x.stride()) if i in axes and s and (s, axis) < (stride, i)]
                if inner:
                    divisor = math.gcd(16, stride, *inner)
                    strides[axis] = Length(stride, steps[axis], divisor, self._conditions)
                    self._conditions[f"{steps[axis]} % {divisor} == 0"] = None
                else:
                    self._conditions[f"{steps[axis]} == {stride}"] = None
        return Buffer(self, slot, tuple(shape), tuple(strides), x.dtype, x.device, x.data_ptr() % 16)

    def new(self, shape: tuple[Size, ...], dtype: torch.dtype) -> Buffer:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._own.append(Buffer(self, self._first_own + len(self._own), shape, strides, dtype, self.device))
        return self._own[-1]

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """Add a step in torch. Each buffer among the arguments becomes its tensor."""
        self._steps.append(_Step([f"{self._names.name(function)}({self._names.items(args, False)})"], buffers_in(args)))
        self._apart.update(x.slot for x in buffers_in(args))

    def free_early(self, x: Buffer) -> None:
        """Give a scratch buffer memory of its own however small it is, so that it is freed after its last use."""
        self._apart.add(x.slot)

    def clear(self, x: Buffer) -> None:
        self.call(Tensor.zero_, x)

    def pause(self) -> None:
        """Call `run`'s `meanwhile` at this point. It may read and write the inputs."""
        self._steps.append(_Step(["meanwhile()"], []))

    def launch(self, kernel: Any, programs: Size, *args: Any, **named: Any) -> None:
        """Add a Triton kernel. Its launch options come by name, as may its last arguments."""
        if not programs:
            return
        named["enable_fp_fusion"] = True  # From Triton 3.10 on, that is no longer the default.
        if "STARTS_EARLY" in kernel.arg_names:  # With MMA_SYNC's `arch`, the instructions for that are missing.
            early = card(self.device).hopper and "arch" not in named and not interpreter.is_active()
            named |= {"STARTS_EARLY": early} | ({"launch_pdl": True} if early else {})
        names, grid = self._names, f"[{text_of(programs)}, 1, 1]"
        if self._compiled:
            given = dict(zip(kernel.arg_names, args, strict=False)) | named
            binary = kernel.warmup(grid=(value_of(programs),), **for_any_length(kernel, given))
            line = f"{names.name(binary)}{grid}({names.items([given[x] for x in kernel.arg_names], True)}stream=stream)"
        else:
            options = ", ".join(f"{name}={names.expression(x, False)}" for name, x in named.items())
            line = f"{names.name(kernel)}{grid}({names.items(args, False)}{options})"
        self._steps.append(_Step([line], buffers_in((*args, *named.values()))))

    def launch_cuda(self, kernel: nvrtc.Kernel, programs: Size, fields: Mapping[str, Any]) -> None:
        """Add a CUDA kernel, with the fields of its `Arguments` by name."""
        if not programs:
            return
        call, values = nvrtc.call_of(kernel, fields, self.device)
        line = f"nvrtc.launch({self._names.items((call, programs, values), True)}stream)"
        self._steps.append(_Step([line], buffers_in(values)))

    def overlap_last_two(self) -> None:
        """Let the last two launches run at once, on two streams. Neither may write what the other uses."""
        if not self._compiled:
            return
        (first, second), side = self._steps[-2:], self._names.name(torch.cuda.Stream(self.device))
        lines = ["main = torch.cuda.current_stream()", f"{side}.wait_stream(main)", f"stream = {side}.cuda_stream"]
        lines += [*first.lines, "stream = main.cuda_stream", *second.lines, f"main.wait_stream({side})"]
        self._steps[-2:] = [_Step(lines, first.uses + second.uses)]

    def _workspace(self, scratch: Sequence[Buffer]) -> Iterator[str]:
        """Yield the lines that give each small buffer its place in one allocation."""
        yield "used = 0"
        for x in scratch:
            yield f"bytes{x.slot}, offset{x.slot} = {text_of(x.numel() * x.element_size())}, used"
            yield f"if bytes{x.slot} <= {_SHARED_UP_TO}: used += bytes{x.slot} + -bytes{x.slot} % {_ALIGNMENT}"
        yield "workspace = torch.empty(used, dtype=torch.uint8, device=device)"
        yield "base = workspace.data_ptr()"

    def _allocation(self, x: Buffer, may_share: bool) -> list[str]:
        own = f"t{x.slot} = torch.empty({self._names.expression(x.shape, False)}, dtype={x.dtype}, device=device)"
        own += f"; p{x.slot} = t{x.slot}.data_ptr()"
        if may_share:
            return [f"if bytes{x.slot} <= {_SHARED_UP_TO}: p{x.slot} = base + offset{x.slot}", f"else: {own}"]
        return [own]

    def _body(self, results: Sequence[int]) -> Iterator[str]:
        """Yield the lines of a run. Each buffer lives from its first use to its last, which sets the peak memory."""
        first, last = dict[int, int](), dict[int, int]()
        for i, step in enumerate(self._steps):
            for x in step.uses:
                first.setdefault(x.slot, i)
                last[x.slot] = i
        yield from (f"p{slot} = t{slot}.data_ptr()" for slot in first if slot < self._first_own)
        scratch = [x for x in self._own if x.slot in first and x.slot not in results]
        # The interpreter keeps buffers apart, so that it can check each access against its own.
        sharing = [x for x in scratch if self._compiled and x.slot not in self._apart]
        if sharing:
            yield from self._workspace(sharing)
        for i, step in enumerate(self._steps or [_Step([], [])]):
            for x in self._own:
                if first.get(x.slot, 0 if x.slot in results else None) == i:
                    yield from self._allocation(x, x in sharing)
            yield from step.lines
            yield from (f"t{x.slot} = None" for x in scratch if last[x.slot] == i)
        yield f"return [{', '.join(f't{slot}' for slot in results)}]"

    def run(self, inputs: Sequence[Tensor | None], meanwhile: Callable[[], None] | None = None) -> list[Tensor]:
        """Return the results for tensors that `plan_for` gave this plan for."""
        if self._on_gpu and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(inputs, meanwhile)
        return self._run(inputs, self._driver.get_current_stream(self._index) if self._driver else 0, meanwhile)


_kept: dict[Hashable, list[Plan]] = {}


def _new_plan(planner: Planner, tensors: Sequence[Any], options: Hashable, varying: Varying, compiled: bool) -> Plan:
    """A plan builds its CUDA kernels before it runs any. After a build has failed, the paths that need one refuse."""
    try:
        return Plan(planner, tensors, options, varying, compiled)
    except nvrtc.BuildError:
        return Plan(planner, tensors, options, varying, compiled)


def _layout(x: Tensor, varies: bool) -> Hashable:
    if varies:
        return x.ndim, x.dtype, x.get_device(), x.data_ptr() % 16
    return x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16


def plan_for(
    planner: Planner, tensors: Sequence[Any], options: Hashable, varying: Varying | None = None, once: bool = False
) -> Plan:
    """Return a plan for these tensors, which is made only if no kept one fits them.

    Args:
        planner: The function that says what to allocate and launch.
        tensors: Its inputs. The first sets the device and the working dtype, and any other may be None.
        options: All else that the planner depends on.
        varying: For each slot of `tensors`, the axes that change from call to call. The planner gets their sizes as
            `Length`s, so a new size needs neither a new plan nor a new kernel.
        once: Whether to leave the plan out of those that are kept.

    Example:
        `(y,) = plan_for(double_rows, [x], None, varying={0: (0,)}).run([x])`
    """
    varying = varying or {}
    if once or _INTERPRETING or not tensors[0].is_cuda:
        plan = _new_plan(planner, tensors, options, varying, compiled=False)  # A test can then swap a kernel.
        on_device_of(tensors[0])  # It makes the interpreter ready, or says why that cannot be done.
        return plan
    layouts = [None if x is None else _layout(x, slot in varying) for slot, x in enumerate(tensors)]
    key = (planner, options, dot_precision(tensors[0].dtype), *layouts)
    plans = _kept.get(key, [])
    for plan in plans:
        if plan.fits(tensors):
            return plan
    with torch.cuda.device(tensors[0].device):
        plan = _new_plan(planner, tensors, options, varying, compiled=True)
    if len(_kept) >= _MOST_KEYS:  # Shapes that never repeat must not fill the host's memory.
        _kept.clear()
    _kept[key] = [plan, *plans][:_MOST_FOR_A_KEY]
    return plan
