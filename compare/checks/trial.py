"""One case of one op while it is checked: its inputs, the kernel's runs and the budgets, which the checks share."""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..budget.noise import Noise, noise_draws
from ..budget.oracle import Oracle, by_name, call, draws_for
from ..budget.tiles import Tiling
from ..budget.verdict import Budget, Verdict
from ..errors import describe
from ..harness.patches.bounds import checked_accesses
from ..harness.poison import Guarded, poisoned_allocations
from ..op import Case, Draw, Inputs, Op
from ..result import Row, Status


class KernelFailure(Exception):
    """The kernel raised, or returned the wrong kind of result. Any other exception is not the kernel's fault."""

    def __init__(self, reason: str, tensor: str = "", refused: bool = False) -> None:
        super().__init__(reason)
        self.tensor, self.refused = tensor, refused


class Run(NamedTuple):
    results: dict[str, Tensor]  # outputs, and the gradient of x as "dx"
    damage: dict[str, str]  # by input: what the kernel wrote there
    backward_failure: KernelFailure | None = None


class Trial:
    def __init__(self, op: Op, case: Case, device: str, seed: int, share: bool = False) -> None:
        self._share = share  # No kernel will run, so the reference need not copy large inputs.
        self.op, self.case, self.device, self.seed = op, case, device, seed
        self.failed = False  # whether a check has failed so far

    def draw(self, purpose: str) -> Draw:
        return Draw(self.seed, f"{self.case.name} {purpose}", self.case.dtype, self.device, self.case.gpu_gib > 0)

    def noise(self, count: int) -> list[Noise]:
        return noise_draws(zlib.crc32(f"{self.seed} {self.case.name}".encode()), count, self.case.dtype, self.case.tf32)

    def row(self, check: str, tensor: str, status: Status, **fields: Any) -> Row:
        return Row(self.op.name, self.case.name, check, tensor, status, **fields)

    @functools.cached_property
    def inputs(self) -> Inputs:
        inputs = self.case.draw(self.draw("inputs"))
        return {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}

    @property
    def differentiable(self) -> list[str]:
        return [name for name in self.op.differentiable if self.case.gradients and self.inputs.get(name) is not None]

    def axes(self, name: str) -> tuple[str, ...] | None:
        known = {**self.op.axes, **self.case.axes}
        return known.get(name) or known.get(
            name[1:] if name[1:] in self.op.differentiable else name.rstrip("0123456789")
        )

    def tiling(self, name: str, shape: Sequence[int]) -> Tiling:
        return Tiling(shape, self.axes(name), self.op.tile)

    def axis_size(self, axis: str) -> int:
        tensors = ((self.axes(name) or (), x) for name, x in self.inputs.items() if isinstance(x, Tensor))
        return next(x.shape[axes.index(axis)] for axes, x in tensors if axis in axes)

    def windowed(self, name: str, x: Any) -> Any:
        if not (self.case.window and isinstance(x, Tensor)):
            return x
        return x[tuple(self.case.window.get(axis, slice(None)) for axis in self.axes(name) or ())].clone()

    @functools.cached_property
    def oracle(self) -> Oracle:
        inputs = {name: self.windowed(name, x) for name, x in self.inputs.items()}
        largest = max((x.numel() for x in inputs.values() if isinstance(x, Tensor)), default=0)
        return Oracle(self.op, inputs, self.noise(draws_for(largest)), self.tiling, self._share)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the outputs, as the reference has them."""
        shapes = self.oracle.shapes()
        for name, shape in shapes.items() if self.case.window else ():
            pairs = zip(self.axes(name) or (), shape, strict=True)
            shapes[name] = tuple(self.axis_size(axis) if axis in self.case.window else n for axis, n in pairs)
        return shapes

    def output_dtype(self, name: str) -> torch.dtype:
        return {**self.op.output_dtypes, **self.case.output_dtypes}.get(name, self.case.dtype)

    @functools.cached_property
    def cotangents(self) -> dict[str, Tensor]:
        draw, shapes = self.draw("cotangents"), self.shapes if self.differentiable else {}
        if given := self.case.cotangents:
            whole = {name: given.get(name, torch.zeros(shape)) for name, shape in shapes.items()}
            return {name: x.to(self.device, self.output_dtype(name)) for name, x in whole.items()}
        return {name: draw.normal(*shape, dtype=self.output_dtype(name)) for name, shape in shapes.items()}

    @functools.cached_property
    def budgets(self) -> dict[str, Budget]:
        return self.oracle.results({n: self.windowed(n, x) for n, x in self.cotangents.items()}, self.differentiable)

    def judge(self, name: str, x: Tensor) -> Verdict:
        origin = {axis: part.indices(self.axis_size(axis))[0] for axis, part in self.case.window.items()}
        return self.budgets[name].judge(x, origin)

    @contextlib.contextmanager
    def calling_kernel(self, guarded: Sequence[Guarded] = (), poison: bool = False) -> Iterator[None]:
        """The conditions under which the kernel runs. What it raises becomes a `KernelFailure`."""
        matmul = torch.backends.cuda.matmul
        # The older flag sets the newer one too. If they disagreed, a kernel that read the older one would raise.
        before, matmul.allow_tf32 = matmul.fp32_precision, self.case.tf32
        try:
            with contextlib.ExitStack() as stack:
                if poison:
                    stack.enter_context(poisoned_allocations())
                if self.device == "cpu":
                    stack.enter_context(checked_accesses({x.bytes.data_ptr(): x.inside for x in guarded}))
                yield
                if self.device != "cpu":
                    torch.cuda.synchronize()
        except KernelFailure:
            raise
        except (Exception, SystemExit) as error:
            refused = isinstance(error, NotImplementedError) and not self.op.strict
            raise KernelFailure(
                f"the kernel {'refused' if refused else 'raised'}: {describe(error)}", refused=refused
            ) from error
        finally:
            matmul.allow_tf32 = before == "tf32"
            matmul.fp32_precision = before

    def _check_outputs(self, outputs: Mapping[str, Any]) -> None:
        for name, shape in self.shapes.items():
            x, dtype = outputs.get(name), self.output_dtype(name)
            if not isinstance(x, Tensor):
                raise KernelFailure(f"expected a tensor, got {type(x).__name__}", name)
            if x.shape != shape:
                raise KernelFailure(f"expected shape {list(shape)}, got {list(x.shape)}", name)
            if x.dtype != dtype:
                raise KernelFailure(f"expected dtype {dtype}, got {x.dtype}", name)
            if x.device.type != self.device:
                raise KernelFailure(f"expected a tensor on {self.device}, got one on {x.device}", name)

    def run(
        self,
        inputs: Inputs | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
        *,
        poison: bool = False,
        backward: bool = True,
    ) -> Run:
        """Call the kernel, forward and backward: on `inputs` as they are, or on guarded copies of the case's own."""
        guarded: dict[str, Guarded] = {}
        shapes, wanted = self.shapes, self.differentiable if backward else []  # The oracle copies the inputs first.
        cotangents = dict(cotangents or self.cotangents)
        if inputs is None and not self.case.window:  # A windowed case is too large to copy.
            guarded = {name: Guarded(x) for name, x in self.inputs.items() if isinstance(x, Tensor)}
            guarded |= {f"cotangent of {name}": Guarded(x) for name, x in cotangents.items()}
            cotangents = {name: guarded[f"cotangent of {name}"].tensor for name in cotangents}
        inputs = {name: guarded[name].tensor if name in guarded else x for name, x in (inputs or self.inputs).items()}
        inputs |= {name: inputs[name].detach().requires_grad_() for name in wanted}

        with self.calling_kernel(list(guarded.values()), poison):
            result = call(self.op.kernel, self.op.reference, inputs)
        try:
            outputs = by_name(self.op, result)
        except TypeError as error:
            raise KernelFailure(str(error)) from error
        self._check_outputs(outputs)
        results, failure = {name: outputs[name].detach() for name in shapes}, None
        try:
            with self.calling_kernel(list(guarded.values()), poison):
                results |= _gradients(outputs, {name: inputs[name] for name in wanted}, cotangents)
        except KernelFailure as error:
            failure = error
        damage = {name: found for name, x in guarded.items() if (found := x.damage())}
        # Copies, since a kernel may hand out a buffer that its next call writes again.
        return Run(
            {n: self.windowed(n, x) if self.case.window else x.clone() for n, x in results.items()}, damage, failure
        )

    @functools.cached_property
    def first(self) -> Run:
        """The run that is judged for accuracy: the kernel's first call on this case, with all memory poisoned."""
        run = self.run(poison=True)
        if self.device != "cpu":
            torch.cuda.empty_cache()  # JAX needs the room.
        return run

    def forget_kernel(self) -> None:
        """Drop what the kernel did and keep the budgets, so that a changed kernel can be judged on the same case."""
        self.failed = False
        vars(self).pop("first", None)

    def swap_kernel(self, op: Op) -> None:
        """Judge the kernel of `op`, which is this op with another kernel, from now on."""
        self.op = op
        self.forget_kernel()

    def failure_row(self, check: str, failure: KernelFailure, tensor: str = "") -> Row:
        return self.row(
            check, failure.tensor or tensor, "unsupported" if failure.refused else "fail", reason=str(failure)
        )

    def worst_row(self, check: str, run: Run, passed: str = "", failed: str = "", tensor: str = "") -> Row:
        """One row for a whole further run: that of its worst result. `failed` says what a failure means."""
        if run.backward_failure and not self.first.backward_failure:
            return self.failure_row(check, run.backward_failure, tensor)
        verdicts = {name: self.judge(name, x) for name, x in run.results.items()}
        name, worst = max(verdicts.items(), key=lambda item: severity(item[1]))
        reason = f"{failed}: {name}: {worst.figures['reason']}" if worst.status == "fail" else passed
        status: Status = (
            "pass" if worst.status != "fail" and any(v.status == "pass" for v in verdicts.values()) else worst.status
        )
        return self.row(check, tensor or name, status, **worst.figures | {"reason": reason})


def severity(verdict: Verdict) -> tuple[bool, float]:
    used = verdict.figures.get("budget_used", 0.0)
    return verdict.status == "fail", math.inf if used is None else used


def _gradients(
    outputs: Mapping[str, Tensor], leaves: Mapping[str, Tensor], cotangents: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if not leaves:
        return {}
    live = [name for name in cotangents if outputs[name].requires_grad]
    if not live:
        raise NotImplementedError("its outputs carry no gradient")
    found = torch.autograd.grad(
        [outputs[name] for name in live],
        list(leaves.values()),
        [cotangents[name] for name in live],
        materialize_grads=True,
    )
    return {f"d{name}": x for name, x in zip(leaves, found, strict=True)}
