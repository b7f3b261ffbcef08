"""The reference's side of one case: the truth, and the verdict on a kernel's results."""

import contextlib
import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from ..declare import BaseOp, tree
from ..declare.calling import Results, as_nested_dicts
from ..declare.drawn import Drawn, DrawnCall
from ..declare.names import check_result_names
from ..declare.slots import Slot
from . import disk_cache
from .allowance import Allowance
from .bridge import in_fp64_on, lent, to_jax, to_torch
from .exact import Exact
from .models import Problem, RoundingModel, models_for
from .noise import Noise, noise_draws
from .reference import Arrays, Constants, Reference, current
from .ring import Ring, narrow_results
from .tiles import Tiling
from .torch_reference import traceable
from .traced.program import Dtypes
from .traced.rounding import Level
from .traced.rules import is_float
from .verdict import Budget, Verdict

# The spread of a small tensor needs many noisy runs, and it can afford them.
_NOISY_RUNS, _NOISY_RUNS_IF_LARGE, _LARGE = 16, 4, 2**22


def _seed(drawn: Drawn[BaseOp]) -> int:
    return zlib.crc32(f"{drawn.seed} {drawn.case.name}".encode())


def noise_for(drawn: Drawn[BaseOp], count: int, dtype: torch.dtype | None = None) -> list[Noise]:
    return noise_draws(_seed(drawn), count, dtype or drawn.case.dtype, drawn.case.tf32)


def tiling_for(drawn: Drawn[BaseOp], label: str, shape: Sequence[int]) -> Tiling:
    return Tiling(shape, drawn.axes(label), drawn.op.tile)


@functools.lru_cache(32)
def _stages(reference: Reference, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def evaluate(arrays: Arrays, extra: Arrays, noise: Noise | None) -> Arrays:
        marks = {} if noise is None else {"marks": noise}
        stages = function(**reference.constants.with_arrays(arrays), **extra, **marks)
        return {name: stages[name] for name in extra["given"]}

    return disk_cache.jit(evaluate, "stages", reference.named(function))


class Oracle:
    """It computes a case's truth and budgets when they are first needed, and judges results against them.

    Attributes:
        outputs: What the kernel must return.
        slots: Those of the outputs and of the gradients, by label.
    """

    def __init__(self, drawn: DrawnCall, share: bool = False) -> None:
        """It copies the inputs. With `share`, no kernel will run, so large ones need not be copied."""
        self._drawn, call = drawn, drawn.call
        constants = Constants.of(call, drawn.op.static)
        tensors = {path: drawn.windowed(call.inputs[path], call.tensors[path]) for path in constants.array_paths}
        is_large = any(x.numel() >= _LARGE for x in tensors.values())
        self._noisy_runs = _NOISY_RUNS_IF_LARGE if is_large else _NOISY_RUNS
        # JAX gives a gradient the dtype of its input, so such an input is always widened.
        not_widened = set(call.paths_under(drawn.op.not_widened)) - {slot.path for slot in call.gradients.values()}
        self._arrays = {path: self.array(x, path not in not_widened, share) for path, x in tensors.items()}
        self._allowances: dict[tuple[str | None, Level], Allowance] = {}
        with self.tracing():
            self._reference, shapes = traceable(drawn, constants, self._arrays)
        self.outputs = self._outputs_of(shapes)
        self.slots = self.outputs.slots | call.gradients

    def _outputs_of(self, shapes: Mapping[str, Any]) -> Results:
        """`shapes` are those of the reference's results, which sees only the case's window."""
        drawn = self._drawn
        slots = {
            path: drawn.call.result(path, x.shape, is_float(x))
            for path, x in tree.leaves(shapes).items()
            if x is not None
        }
        nesting = as_nested_dicts(shapes, lambda x: None if x is None else True)
        check_result_names(drawn, Results(nesting, slots))
        if drawn.case.window:
            slots = {path: self._without_window(slot) for path, slot in slots.items()}
        return Results(nesting, slots)

    def _without_window(self, slot: Slot) -> Slot:
        drawn = self._drawn
        sizes = zip(slot.axes or (), slot.shape, strict=True)
        shape = tuple(drawn.axis_size(axis) if axis in drawn.case.window else size for axis, size in sizes)
        return dataclasses.replace(slot, shape=shape)

    def array(self, x: Tensor, widen: bool = True, share: bool = False) -> jax.Array:
        """As `to_jax`, on the device where the reference runs."""
        return to_jax(x.to(self._drawn.judged_on), widen, share)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The context in which to use a rounding model."""
        op = self._drawn.op
        references = (op.reference, op.kernel_form, op.chunked, op.stages.reference if op.stages else None)
        with in_fp64_on(self._drawn.judged_on), current(*references):
            yield

    @functools.cached_property
    def of_outputs(self) -> "Oracle":
        """This oracle without the gradients, which are most of the cost of each further model."""
        if not self.problem.wanted:
            return self
        other, outputs = copy.copy(self), self.outputs.slots
        dtypes = Dtypes(self.problem.dtypes.inputs, _dtypes(outputs))
        other.problem = self.problem._replace(cotangents={}, wanted=(), dtypes=dtypes)
        other.truths = {path: self.truths[path] for path in outputs}
        other.models = self._models_for(other.problem)
        other._allowances = {}
        return other

    @functools.cached_property
    def cotangents(self) -> dict[str, Tensor]:
        """The cotangent of each output that is a float, by its path. Both sides pull these back."""
        drawn = self._drawn
        if not drawn.call.gradients:
            return {}
        slots = {path: slot for path, slot in self.outputs.slots.items() if not slot.exact}
        if given := tree.leaves(drawn.case.cotangents):
            return {
                path: given.get(path, torch.zeros(slot.shape)).to(drawn.device, slot.dtype)
                for path, slot in slots.items()
            }
        draw = drawn.draw("cotangents")
        return {path: draw.normal(*slot.shape, dtype=slot.dtype) for path, slot in slots.items()}

    @functools.cached_property
    def problem(self) -> Problem:
        drawn, call = self._drawn, self._drawn.call
        cotangents = {path: self.array(drawn.windowed(self.slots[path], x)) for path, x in self.cotangents.items()}
        wanted = tuple(slot.path for slot in call.gradients.values())
        dtypes = Dtypes(_dtypes({path: call.inputs[path] for path in self._arrays}), _dtypes(self.slots))
        return Problem(self._reference, self._arrays, cotangents, wanted, dtypes, _seed(drawn))

    @functools.cached_property
    def models(self) -> list[RoundingModel]:
        """The rounding models that a kernel may meet, the strictest first."""
        return self._models_for(self.problem)

    def _models_for(self, problem: Problem) -> list[RoundingModel]:
        drawn, case = self._drawn, self._drawn.case
        fused = Level(case.dtype, case.tf32, tensor_cores=drawn.on_tensor_cores)
        models = models_for(problem, fused, case.precision)
        if case.ranks > 1 and case.precision != "fused" and not drawn.op.own_kernel and narrow_results(problem):
            models.append(Ring(models[-1], problem, case.ranks))
        return models

    @functools.cached_property
    def truths(self) -> dict[str, Tensor]:
        """Each output and each gradient in fp64, by label."""
        with self.tracing():
            truths = {label: to_torch(x) for label, x in self.models[0].truth().items()}
        for label, x in truths.items():
            if not self.slots[label].exact and x.dtype != torch.float64:
                raise self._drawn.refuse(f"expected the reference to give {label} in float64, got {x.dtype}")
        return {label: x.long() if self.slots[label].exact else x for label, x in truths.items()}

    def tiling(self, label: str) -> Tiling:
        op = self._drawn.op
        return Tiling(self.truths[label].shape, self.slots[label].axes, op.tile, pooled=not op.fully_marked)

    def _allowance(self, model: RoundingModel) -> Allowance:
        if (key := (model.name, model.level)) not in self._allowances:
            with self.tracing():
                self._allowances[key] = Allowance(model, self.truths, self.tiling, self._noisy_runs)
        return self._allowances[key]

    @property
    def budgets(self) -> dict[str, Budget | Exact]:
        """Each result's budget at the strictest level."""
        with self.tracing():
            return self._allowance(self.models[0]).budgets

    def unmodelled(self) -> list[str]:
        """The reference's primitives whose rounding the model can only guess at."""
        with self.tracing():
            return self.models[0].unmodelled()

    def judge_at(self, model: RoundingModel, label: str, x: Tensor, run: Mapping[str, Tensor] | None = None) -> Verdict:
        """As `judge`, against one rounding model."""
        drawn, allowance = self._drawn, self._allowance(model)
        corner = {axis: part.indices(drawn.axis_size(axis))[0] for axis, part in drawn.case.window.items()}
        float_dtypes = [dtype for dtype in (x.dtype, self.slots[label].dtype) if dtype.is_floating_point]
        coarser = max(float_dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)

        def may_rank_otherwise() -> bool:
            """A gradient gets no room for other rankings if the outputs show that the kernel ranked as the truth."""
            if label in self.outputs.slots or not run:
                return True
            return not allowance.kept_rankings({path: run[path] for path in self.outputs.slots})

        with self.tracing():
            return allowance.judge(label, x, corner, coarser, may_rank_otherwise)

    def judge(self, label: str, x: Tensor, run: Mapping[str, Tensor] | None = None) -> Verdict:
        """The verdict at the strictest level that x meets, or else at the last. `run` has the same call's results."""
        for model in self.models:
            verdict = self.judge_at(model, label, x, run)
            if verdict.status != "fail":
                break
        return dataclasses.replace(verdict, figures=verdict.figures | {"precision": model.name})

    def stages(
        self, reference: Callable[..., Any], trace: Mapping[str, Tensor], cotangents: Mapping[str, Tensor]
    ) -> dict[str, Budget]:
        """A budget for each traced tensor, computed from the kernel's own inputs to that stage."""
        run, extra = _stages(self._reference, reference), jax.tree.map(self.array, {"given": dict(trace), **cotangents})
        with self.tracing():
            truths = run(self._arrays, extra, None).items()
            budgets = {name: Budget(to_torch(x), tiling_for(self._drawn, name, x.shape)) for name, x in truths}
            for noise in noise_for(self._drawn, self._noisy_runs):
                with lent(run(self._arrays, extra, noise)) as tensors:
                    for name, budget in budgets.items():
                        budget.add(tensors[name][None])
        return budgets


def _dtypes(slots: Mapping[str, Slot]) -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((label, slot.dtype) for label, slot in slots.items())
