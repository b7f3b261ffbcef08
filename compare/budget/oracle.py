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

from ..declare.drawn import Drawn
from ..declare.names import check_ranks
from . import kept
from .allowance import Allowance
from .bridge import in_fp64_on, lent, to_jax, to_torch
from .exact import Exact
from .models import Problem, RoundingModel, models_for
from .noise import Noise, noise_draws
from .reference import Arrays, Reference, current
from .ring import Ring, narrow_results
from .tiles import Tiling
from .torch_reference import traceable
from .traced.program import Dtypes
from .traced.rounding import Level
from .traced.rules import is_float
from .verdict import Budget, Verdict


def _seed(drawn: Drawn) -> int:
    return zlib.crc32(f"{drawn.seed} {drawn.case.name}".encode())


def noise_for(drawn: Drawn, count: int, dtype: torch.dtype | None = None) -> list[Noise]:
    return noise_draws(_seed(drawn), count, dtype or drawn.case.dtype, drawn.case.tf32)


def tiling_for(drawn: Drawn, name: str, shape: Sequence[int], pooled: bool = False) -> Tiling:
    return Tiling(shape, drawn.axes(name), drawn.op.tile, pooled)


@functools.lru_cache(32)
def _stages(reference: Reference, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def evaluate(arrays: Arrays, extra: Arrays, noise: Noise | None) -> Arrays:
        stages = function(**reference.constants, **arrays, **extra, **({} if noise is None else {"marks": noise}))
        return {name: stages[name] for name in extra["given"]}

    return kept.jit(evaluate, "stages", reference.named(function))


class Oracle:
    def __init__(self, drawn: Drawn, share: bool = False) -> None:
        """It copies the inputs. With `share`, no kernel will run, so large ones need not be copied."""
        op, inputs = drawn.op, {name: drawn.windowed(name, x) for name, x in drawn.inputs.items()}
        constants = {name: x for name, x in inputs.items() if not isinstance(x, Tensor)}
        constants |= {name: tuple(inputs[name].tolist()) for name in op.static if isinstance(inputs.get(name), Tensor)}
        largest = max((x.numel() for x in inputs.values() if isinstance(x, Tensor)), default=0)
        narrow = set(op.not_widened) - set(drawn.differentiable)  # JAX gives a gradient the dtype of its input.
        self._drawn, self._draws = (
            drawn,
            16 if largest < 2**22 else 4,
        )  # A small tensor needs many, and can afford them.
        self._arrays = {n: self.array(x, n not in narrow, share) for n, x in inputs.items() if n not in constants}
        self._allowances: dict[tuple[str | None, Level], Allowance] = {}
        with self.tracing():
            self._reference, outputs = traceable(drawn, constants, self._arrays)
        declared = {**op.output_dtypes, **drawn.case.output_dtypes}
        # The outputs that are integers or booleans, on either side
        self.exact = {
            name
            for name, x in outputs.items()
            if not (is_float(x) and declared.get(name, torch.float32).is_floating_point)
        }
        # Those of the outputs that the kernel must return
        self.shapes = {name: outputs[name].shape for name in op.outputs if name in outputs}
        check_ranks(drawn, self.shapes)
        for name, shape in self.shapes.items() if drawn.case.window else ():
            pairs = zip(drawn.axes(name) or (), shape, strict=True)
            self.shapes[name] = tuple(drawn.axis_size(axis) if axis in drawn.case.window else n for axis, n in pairs)

    def array(self, x: Tensor, widen: bool = True, share: bool = False) -> jax.Array:
        """As `to_jax`, on the device where the reference runs."""
        return to_jax(x.to(self._drawn.judged_on), widen, share)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The context in which to use a model."""
        op = self._drawn.op
        references = (op.reference, op.kernel_form, op.chunked, op.stages.reference if op.stages else None)
        with in_fp64_on(self._drawn.judged_on), current(*references):
            yield

    @functools.cached_property
    def of_outputs(self) -> "Oracle":
        """This oracle without the gradients, which are most of the cost of each further model."""
        if not self.problem.wanted:
            return self
        other, dtypes = copy.copy(self), self.problem.dtypes
        dtypes = Dtypes(dtypes.inputs, tuple(pair for pair in dtypes.results if pair[0] in self.shapes))
        other.problem = self.problem._replace(cotangents={}, wanted=(), dtypes=dtypes)
        other.truths = {name: self.truths[name] for name in self.shapes}
        other.models = self._models_for(other.problem)
        other._allowances = {}
        return other

    @functools.cached_property
    def cotangents(self) -> dict[str, Tensor]:
        """By output. Both sides pull these back."""
        drawn = self._drawn
        shapes = {name: x for name, x in self.shapes.items() if drawn.differentiable and name not in self.exact}
        if given := drawn.case.cotangents:
            whole = {name: given.get(name, torch.zeros(shape)) for name, shape in shapes.items()}
            return {name: x.to(drawn.device, drawn.output_dtype(name)) for name, x in whole.items()}
        draw = drawn.draw("cotangents")
        return {name: draw.normal(*shape, dtype=drawn.output_dtype(name)) for name, shape in shapes.items()}

    def dtype_of(self, name: str) -> torch.dtype:
        """The dtype in which the kernel gives an output or a gradient."""
        return self._drawn.output_dtype(name) if name in self.shapes else self._drawn.inputs[name[1:]].dtype

    @functools.cached_property
    def problem(self) -> Problem:
        drawn, wanted = self._drawn, tuple(self._drawn.differentiable)
        cotangents = {name: self.array(drawn.windowed(name, x)) for name, x in self.cotangents.items()}
        dtypes = Dtypes(
            tuple((name, drawn.inputs[name].dtype) for name in self._arrays),
            tuple((name, self.dtype_of(name)) for name in (*self.shapes, *(f"d{name}" for name in wanted))),
        )
        return Problem(self._reference, self._arrays, cotangents, wanted, dtypes, _seed(drawn))

    @property
    def _fused(self) -> Level:
        return Level(self._drawn.case.dtype, self._drawn.case.tf32, tensor_cores=self._drawn.on_tensor_cores)

    @functools.cached_property
    def models(self) -> list[RoundingModel]:
        """Those that a kernel may meet, the strictest first."""
        return self._models_for(self.problem)

    def _models_for(self, problem: Problem) -> list[RoundingModel]:
        case = self._drawn.case
        models = models_for(problem, self._fused, case.precision)
        may_ring = case.ranks > 1 and case.precision != "fused" and not self._drawn.op.own_kernel
        return [*models, Ring(models[-1], problem, case.ranks)] if may_ring and narrow_results(problem) else models

    @functools.cached_property
    def truths(self) -> dict[str, Tensor]:
        """Each output, and the gradient of each differentiable input x under the name "dx"."""
        with self.tracing():
            truths = {name: to_torch(x) for name, x in self.models[0].truth().items()}
        for name, x in truths.items():
            if name not in self.exact and x.dtype != torch.float64:
                raise self._drawn.refuse(f"expected the reference to give {name} in float64, got {x.dtype}")
        return {name: x.long() if name in self.exact else x for name, x in truths.items()}

    def tiling(self, name: str) -> Tiling:
        return tiling_for(self._drawn, name, self.truths[name].shape, pooled=not self._drawn.op.fully_marked)

    def _allowance(self, model: RoundingModel) -> Allowance:
        if (key := (model.name, model.level)) not in self._allowances:
            with self.tracing():
                self._allowances[key] = Allowance(model, self.truths, self.tiling, self._draws)
        return self._allowances[key]

    @property
    def budgets(self) -> dict[str, Budget | Exact]:
        """At the strictest level."""
        with self.tracing():
            return self._allowance(self.models[0]).budgets

    def unmodelled(self) -> list[str]:
        with self.tracing():
            return self.models[0].unmodelled()

    def judge_at(self, model: RoundingModel, name: str, x: Tensor, run: Mapping[str, Tensor] | None = None) -> Verdict:
        drawn, allowance = self._drawn, self._allowance(model)
        corner = {axis: part.indices(drawn.axis_size(axis))[0] for axis, part in drawn.case.window.items()}
        outputs = {} if name in self.shapes else {output: run[output] for output in self.shapes if run}
        floats = [dtype for dtype in (x.dtype, self.dtype_of(name)) if dtype.is_floating_point]
        coarser = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        with self.tracing():
            return allowance.judge(name, x, corner, coarser, lambda: not (outputs and allowance.kept_rankings(outputs)))

    def judge(self, name: str, x: Tensor, run: Mapping[str, Tensor] | None = None) -> Verdict:
        """At the strictest level that x meets, or else the last. `run` has the other results of the same call."""
        for model in self.models:
            verdict = self.judge_at(model, name, x, run)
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
            for noise in noise_for(self._drawn, self._draws):
                with lent(run(self._arrays, extra, noise)) as tensors:
                    for name, budget in budgets.items():
                        budget.add(tensors[name][None])
        return budgets
