"""What would explain a result that is over its budget: coarser rounding of some kind, or else other maths."""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ..declare import Inputs
from ..declare.aliases import copied, overwrite
from ..declare.drawn import DrawnCall
from .bridge import to_torch
from .models import Traced
from .noise import half_ulp_of
from .oracle import Oracle
from .traced.rounding import Level

_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_NUDGE = 2.0**-5  # several ulps of bf16, so that every rounding falls anew
_FEWEST_FOR_A_FACTOR = 32  # Any few numbers are nearly a multiple of any others.


def _coarser(level: Level, has_products: bool) -> Iterator[tuple[Level, str]]:
    """Ways to round more than the level allows, the mildest first."""
    narrow = [level.working] if level.working in _NAMES else list(_NAMES)
    if level.working is torch.float32 and not level.tf32 and has_products:
        yield level._replace(tf32=True), "tf32 were allowed"
    if level.working in _NAMES and not level.eager:
        yield level._replace(eager=True), f"every step rounded to {_NAMES[level.working]}, as eager code does"
    for dtype in narrow:
        every = f"every step rounded to {_NAMES[dtype]}, wider inputs and constants too"
        yield level._replace(working=dtype, everything=True), every
    for dtype in narrow:
        yield level._replace(working=dtype, narrow_sums=True), f"the sums were kept in {_NAMES[dtype]}"


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() * b.double()).nan_to_num(0, 0, 0).sum()


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(_dot(a, b) / (_dot(a, a) * _dot(b, b)).sqrt())


class Explainer:
    def __init__(self, drawn: DrawnCall, oracle: Oracle, run: Callable[[Inputs], Mapping[str, Tensor]]) -> None:
        """`run` gives the kernel's results on other inputs."""
        self._drawn, self._oracle, self._run = drawn, oracle, run

    def __call__(self, name: str, got: Tensor) -> str:
        oracle, truth = self._oracle, self._oracle.truths[name]
        got = got.to(truth.device)
        failed, factor = oracle.models[-1], float(_dot(got, truth) / _dot(truth, truth))
        if got.numel() >= _FEWEST_FOR_A_FACTOR and abs(factor) > 0.01:
            if oracle.judge_at(failed, name, got.double() / factor).status == "pass":
                return f"the maths differs: the result is about {1 + float(f'{factor - 1:.2g}'):.9g} times the truth"
        with oracle.tracing():
            has_products = Traced(oracle.problem, failed.level).program.has_products
        for level, what in _coarser(failed.level, has_products):
            model = Traced(oracle.problem, level)
            verdict = oracle.judge_at(model, name, got)
            # A wide budget also holds errors that its rounding does not explain, such as far smaller ones.
            one_rounding = half_ulp_of(level.working, level.tf32) / 8
            if verdict.status == "pass" and (
                verdict.figures["budget_used"] >= 0.1 or verdict.figures["relative_error"] >= one_rounding
            ):
                if level.tf32 or not self._is_smooth(name, got, model):  # tf32 is truncated, so its error is smooth.
                    return f"it would be within the budget if {what}"
        return "no rounding explains it, so the maths differs"

    @functools.cached_property
    def _nudged(self) -> tuple[dict[str, Tensor], Mapping[str, Tensor]]:
        """Slightly smaller inputs, and the kernel's results on them."""
        draw, call = self._drawn.draw("nudges"), self._drawn.call
        tensors = copied(call.tensors)
        floats = [path for path, x in tensors.items() if x.is_floating_point()]
        for path in floats:
            x = call.tensors[path]
            overwrite(tensors[path], x.float() * draw.uniform(*x.shape, low=1 - _NUDGE, dtype=torch.float32))
        nudged = {path: tensors[path].clone() for path in floats}
        return nudged, self._run(call.with_tensors(tensors))

    def _is_smooth(self, name: str, got: Tensor, model: Traced) -> bool:
        """Whether the error stays when the inputs change a little, as one in the maths does and the noise does not."""
        if self._drawn.case.window or name not in self._nudged[1]:
            return False
        inputs, results = self._nudged
        arrays = model.problem.arrays | {key: self._oracle.array(x) for key, x in inputs.items()}
        kernel, noise = [], []
        with self._oracle.tracing():
            for each, result in (
                (model, got),
                (model._replace(problem=model.problem._replace(arrays=arrays)), results[name]),
            ):
                truth = to_torch(each.truth()[name])
                kernel.append(result.to(truth) - truth)
                noise.append(to_torch(next(each.noisy(1))[name]) - truth)
        return _correlation(*kernel) > 0.8 and _correlation(*noise) < 0.5
