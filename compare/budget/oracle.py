"""The reference's side of one case: the truth, and the verdict on a kernel's results."""

import contextlib
import copy
import dataclasses
import enum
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
from ..declare.fp4 import FP4, as_bytes
from ..declare.names import check_result_names
from ..declare.slots import Slot
from . import disk_cache
from .allowance import Allowance
from .bridge import in_fp64_on, lent, to_jax, to_torch
from .choice import RankedScores
from .exact import Exact
from .models import Problem, RoundingModel, Traced, models_for
from .noise import Noise, noise_draws
from .reference import Arrays, Constants, Reference, current
from .ring import Ring, narrow_results
from .tiles import Tiling
from .torch_reference import traceable, translated_in_any_dtype
from .traced.program import Dtypes
from .traced.rounding import Level
from .traced.rules import is_float
from .verdict import Budget, Verdict

# The spread of a small tensor needs many noisy runs, and it can afford them.
_NOISY_RUNS, _NOISY_RUNS_IF_LARGE, _LARGE = 16, 4, 2**22


class Evidence(enum.Enum):
    """What a kernel can be seen to do, by which it earns a wider level."""

    NARROW_MATHS = enum.auto()  # It does arithmetic in 16-bit ATen ops.
    NARROW_REDUCTION = enum.auto()  # It sums 16-bit tensors over the ranks.


def _seed(drawn: Drawn[BaseOp]) -> int:
    return zlib.crc32(f"{drawn.seed} {drawn.case.name}".encode())


def noise_for(drawn: Drawn[BaseOp], count: int, dtype: torch.dtype | None = None) -> list[Noise]:
    return noise_draws(_seed(drawn), count, dtype or drawn.case.inner_dtype, drawn.case.tf32)


def tiling_for(drawn: Drawn[BaseOp], label: str, shape: Sequence[int]) -> Tiling:
    return Tiling(shape, drawn.axes(label), drawn.op.tile)


def _as_powers_of_two(x: Tensor) -> Tensor:
    """Return the cotangent of a loss: 1/4, 1/2 or 2, with x's signs. A kernel that ignores it could hide behind a 1.

    Many loss kernels store their gradient in the forward, and scale it in the backward. That rounds only once if the
    factor is a power of two. Otherwise the targets, which have nearly one value, would all err twice in the same way.
    """
    size = x.float().abs()
    return torch.where(size > 1, 2, torch.where(size > 0.4, 0.5, 0.25)).copysign(x.float()).to(x.dtype)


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
        self._allowances: dict[tuple[object, ...], Allowance] = {}
        self._followers: list[tuple[dict[str, Tensor], Oracle]] = []  # each with the ids that it follows
        self._op = drawn.op
        with self.tracing():
            self._traceable = traceable(drawn, constants, self._arrays, tensors)
        self._reference, self._op = self._traceable.reference, self._traceable.reference.op
        self.outputs = self._outputs_of(self._traceable.shapes)
        self.slots = self.outputs.slots | call.gradients

    @property
    def random_labels(self) -> list[str]:
        """The results that depend on what a reference in torch draws. If an output does, so may every gradient."""
        recording = self._traceable.recording
        random = [path for path in self.outputs.slots if recording and path in recording.random]
        return [*random, *self._drawn.call.gradients] if random else []

    def _outputs_of(self, shapes: Mapping[str, Any]) -> Results:
        """`shapes` are those of the reference's results, which sees only the case's window."""
        drawn = self._drawn
        slots = {
            path: drawn.call.result(path, x.shape, is_float(x))
            for path, x in tree.leaves(shapes).items()
            if x is not None
        }
        for path in self._reference.fp4_results:
            slots[path] = dataclasses.replace(slots[path], dtype=FP4, any_width=False)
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
        return to_jax(as_bytes(x).to(self._drawn.judged_on), widen, share)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The context in which to use a rounding model."""
        op = self._op
        references = (op.reference, op.kernel_form, op.chunked, op.stages.reference if op.stages else None)
        with in_fp64_on(self._drawn.judged_on), current(*references):
            yield

    def _on(self, problem: Problem) -> "Oracle":
        """An oracle of the same case that has another problem, and has computed nothing for that yet."""
        other = copy.copy(self)
        for cached in ("of_outputs", "models", "truths", "_copies", "_ranked"):
            vars(other).pop(cached, None)
        other.problem, other._allowances, other._followers = problem, {}, []
        return other

    @functools.cached_property
    def of_outputs(self) -> "Oracle":
        """This oracle without the gradients, which are most of the cost of each further model."""
        if not self.problem.wanted:
            return self
        dtypes = Dtypes(self.problem.dtypes.inputs, _dtypes(self.outputs.slots))
        other = self._on(self.problem._replace(cotangents={}, wanted=(), dtypes=dtypes))
        other.truths = {path: self.truths[path] for path in self.outputs.slots}
        return other

    @functools.cached_property
    def _ranked(self) -> dict[str, RankedScores]:
        """The true scores behind each result that is the ids of a ranking."""
        model = self.models[0]
        with self.tracing():
            if not (isinstance(model, Traced) and (rankings := model.program.rankings)):
                return {}
            found = {}
            for label, scores in next(model.scores(1)).items():
                ranking, ids = rankings[label], None if scores.ids is None else to_torch(scores.ids)
                exact, places = to_torch(scores.exact), to_torch(scores.places)
                found[label] = RankedScores(
                    exact, ranking.axis, ranking.largest_first, ids, places, ranking.place_count
                )
        return {label: ranked for label, ranked in found.items() if ranked.has_distinct_ids}

    def _ids_that_differ(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those among these results that are the ids of a ranking, and not the truth's."""
        integers = {label: x for label, x in results.items() if self.slots[label].exact}
        differing = {
            label: x for label, x in integers.items() if (x.to(self.truths[label].device) != self.truths[label]).any()
        }
        return {label: x for label, x in differing.items() if label in self._ranked}

    def following(self, run: Mapping[str, Tensor] | None) -> "Oracle":
        """The oracle for the choices that this run has made. What depends on its ids is judged for those very ids."""
        if self.problem.orders or not (ids := self._ids_that_differ(run or {})):
            return self
        for their_ids, follower in self._followers:
            if their_ids.keys() == ids.keys() and all(torch.equal(x, their_ids[label]) for label, x in ids.items()):
                return follower
        orders = {label: self.array(self._ranked[label].order(x)) for label, x in ids.items()}
        self._followers.append((ids, self._on(self.problem._replace(orders=orders))))
        return self._followers[-1][1]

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
        cotangents = {path: draw.normal(*slot.shape, dtype=slot.dtype) for path, slot in slots.items()}
        of_rows = {slot.shape[:-1] for slot in drawn.call.gradients.values()}
        losses = [path for path, slot in slots.items() if slot.shape in {(), *of_rows}]
        return cotangents | {path: _as_powers_of_two(cotangents[path]) for path in losses}

    @functools.cached_property
    def problem(self) -> Problem:
        drawn, call = self._drawn, self._drawn.call
        cotangents = {path: self.array(drawn.windowed(self.slots[path], x)) for path, x in self.cotangents.items()}
        wanted = tuple(slot.path for slot in call.gradients.values())
        dtypes = Dtypes(_dtypes({path: call.inputs[path] for path in self._arrays}), _dtypes(self.slots))
        return Problem(self._reference, self._arrays, cotangents, wanted, dtypes, _seed(drawn))

    def problem_on(self, tensors: Mapping[str, Tensor], cotangents: Mapping[str, Tensor]) -> Problem | None:
        """The problem with copies of other values for the inputs and the cotangents. None if its shapes then differ."""
        reference, recording = self._reference, self._traceable.recording
        if recording and recording.depends_on_floats:
            given = {path: tensors[path] for path in self._arrays}
            reference, shapes, _ = translated_in_any_dtype(self._drawn, reference.constants, given)
            if shapes != self._traceable.shapes:
                return None
        arrays = {path: self.array(tensors[path], x.dtype == "float64") for path, x in self._arrays.items()}
        pulled_back = {path: self.array(cotangents[path]) for path in self.problem.cotangents}
        return self.problem._replace(reference=reference, arrays=arrays, cotangents=pulled_back)

    @functools.cached_property
    def models(self) -> list[RoundingModel]:
        """The rounding models that a kernel may meet, the strictest first."""
        drawn, case, problem = self._drawn, self._drawn.case, self.problem
        fused = Level(case.inner_dtype, case.tf32, tensor_cores=drawn.on_tensor_cores)
        models = models_for(problem, fused, case.precision)
        if case.ranks > 1 and case.precision != "fused" and not drawn.op.own_kernel and narrow_results(problem):
            widest = {self.to_earn(model): model for model in models}
            models += [Ring(model, problem, case.ranks) for model in widest.values()]
        return models

    def to_earn(self, model: RoundingModel) -> Evidence | None:
        """What a kernel must be seen to do before it may meet this model. None if the model is open to every kernel."""
        if self._drawn.case.precision == "eager":
            return None
        if isinstance(model, Ring):
            return self.to_earn(model.inner) or Evidence.NARROW_REDUCTION
        return Evidence.NARROW_MATHS if model.level.eager else None

    @property
    def widest_open_model(self) -> RoundingModel:
        """The widest model that needs no earning."""
        return [model for model in self.models if self.to_earn(model) is None][-1]

    @functools.cached_property
    def _copies(self) -> dict[str, Tensor]:
        """For the results that may hold copies of the inputs, a mask of those. Marks do not tell them."""
        if not isinstance(model := self.models[0], Traced):
            return {}
        with self.tracing():
            copies = {label: to_torch(mask) for label, mask in model.copies().items()}
        # Under a vjp, JAX spells a scatter's own result as a sum, in which no copy can be seen.
        return copies if self.of_outputs is self else copies | self.of_outputs._copies

    @functools.cached_property
    def truths(self) -> dict[str, Tensor]:
        """Each output and each gradient in fp64, by label."""
        with self.tracing():
            truths = {label: to_torch(x) for label, x in self.models[0].truth().items()}
        if not self.problem.orders:
            self._traceable.confirm(truths)
        for label, x in truths.items():
            if not self.slots[label].exact and x.dtype != torch.float64:
                raise self._drawn.refuse(f"expected the reference to give {label} in float64, got {x.dtype}")
        return {label: x.long() if self.slots[label].exact else x for label, x in truths.items()}

    def tiling(self, label: str) -> Tiling:
        op = self._drawn.op
        return Tiling(self.truths[label].shape, self.slots[label].axes, op.tile, pooled=not op.fully_marked)

    def _allowance(self, model: RoundingModel) -> Allowance:
        if (key := (model.name, model.level, self.to_earn(model))) not in self._allowances:
            recording = self._traceable.recording
            sets = [*self._drawn.op.unordered, *(recording.unordered if recording else [])]
            unordered = [path for path in self.outputs.slots if tree.innermost(path, sets)]
            with self.tracing():
                self._allowances[key] = Allowance(
                    model, self.truths, self.tiling, self._noisy_runs, self._copies, unordered
                )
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

    def judge_at(
        self,
        model: RoundingModel,
        label: str,
        x: Tensor,
        run: Mapping[str, Tensor] | None = None,
        ties_of: RoundingModel | None = None,
    ) -> Verdict:
        """As `judge`, against one rounding model. With `ties_of`, that other model says which choices are near ties."""
        drawn, allowance = self._drawn, self._allowance(model)
        corner = {axis: part.indices(drawn.axis_size(axis))[0] for axis, part in drawn.case.window.items()}
        if self.slots[label].exact:
            ranked = self._ranked[label] if self._ids_that_differ({label: x}) else None
            with self.tracing():
                return allowance.judge_integers(label, x, corner, ranked)

        def slack() -> Tensor | None:
            """A gradient gets no room for other rankings if the outputs show that the kernel ranked as the truth."""
            of_ties = self._allowance(ties_of or model)
            # Where the kernel's ids are followed, they agree with the truth's and so prove nothing of other rankings.
            if label in self.outputs.slots or not run or self.problem.orders:
                return of_ties.slack(rankings=True).get(label)
            return of_ties.slack(not of_ties.kept_rankings({path: run[path] for path in self.outputs.slots})).get(label)

        coarser = max((x.dtype, self.slots[label].dtype), key=lambda dtype: torch.finfo(dtype).eps)
        with self.tracing():
            return allowance.judge_floats(label, x, corner, coarser, slack)

    def judge(
        self,
        label: str,
        x: Tensor,
        run: Mapping[str, Tensor] | None = None,
        has_earned: Callable[[Evidence, str], bool] | None = None,
    ) -> Verdict:
        """The verdict at the strictest level that x meets, or else at the last that it was tried at.

        Args:
            label: Which result x is.
            x: The result.
            run: All the results of the same call.
            has_earned: Whether the kernel is seen to do this in making the result of that label. Without it, every
                level is open: nothing can be seen of the kernel that made a dump's results.
        """
        oracle = self if self.slots[label].exact else self.following(run)
        for model in oracle.models:
            evidence = oracle.to_earn(model)
            if evidence is None or has_earned is None or has_earned(evidence, label):
                verdict, tried = oracle.judge_at(model, label, x, run), model
                if verdict.status != "fail":
                    break
        return dataclasses.replace(verdict, figures=verdict.figures | {"precision": tried.name})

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
    return tuple((label, torch.uint8 if slot.dtype is FP4 else slot.dtype) for label, slot in slots.items())
