"""Running a reference: once for the truth, and several times with noise for the spread."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from ..errors import describe, is_out_of_room, origin
from ..op.drawn import Drawn
from ..op.names import check_ranks
from .bridge import to_jax, to_torch
from .models import model_for
from .noise import Noise, noise_draws
from .reference import Arrays, Reference, current, with_gradients
from .tiles import Tiling
from .verdict import Budget, Verdict

_COMPILED_KEPT = 32


def noise_for(drawn: Drawn, count: int) -> list[Noise]:
    case = drawn.case
    return noise_draws(zlib.crc32(f"{drawn.seed} {case.name}".encode()), count, case.dtype, case.tf32)


def tiling_for(drawn: Drawn, name: str, shape: Sequence[int]) -> Tiling:
    return Tiling(shape, drawn.axes(name), drawn.op.tile)


@functools.lru_cache(_COMPILED_KEPT)
def _results(reference: Reference, differentiable: tuple[str, ...]) -> Callable[..., Arrays]:
    def evaluate(arrays: Arrays, cotangents: Arrays, noise: Noise | None) -> Arrays:
        def forward(x: Arrays) -> Arrays:
            if noise is None:
                return reference.outputs(reference.op.reference, x)
            return model_for(reference)(reference, x, noise)

        return with_gradients(forward, arrays, cotangents, differentiable)

    return jax.jit(evaluate)


@functools.lru_cache(_COMPILED_KEPT)
def _stages(reference: Reference, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def evaluate(arrays: Arrays, extra: Arrays, noise: Noise | None) -> Arrays:
        stages = function(**reference.constants, **arrays, **extra, **({} if noise is None else {"marks": noise}))
        return {name: stages[name] for name in extra["given"]}

    return jax.jit(evaluate)


class Oracle:
    """The reference's side of one case: its own copy of the inputs, and a budget for each result."""

    def __init__(self, drawn: Drawn, share: bool = False) -> None:
        """With `share`, the caller promises that no kernel will run, so large inputs need not be copied."""
        op, inputs = drawn.op, {name: drawn.windowed(name, x) for name, x in drawn.inputs.items()}
        constants = {name: x for name, x in inputs.items() if not isinstance(x, Tensor)}
        constants |= {name: tuple(inputs[name].tolist()) for name in op.static if isinstance(inputs.get(name), Tensor)}
        largest = max((x.numel() for x in inputs.values() if isinstance(x, Tensor)), default=0)
        self._drawn, self._reference = drawn, Reference.of(op, constants)
        self._noise = noise_for(drawn, 16 if largest < 2**22 else 4)  # A small tensor needs many, and can afford them.
        narrow = set(op.narrow) - set(drawn.differentiable)  # JAX gives a gradient the dtype of its input.
        self._arrays = {n: to_jax(x, n not in narrow, share) for n, x in inputs.items() if n not in constants}

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        op = self._drawn.op
        with jax.enable_x64(True), current(op.reference, op.rounding_model, op.stages.reference if op.stages else None):
            yield

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the outputs that the kernel must return."""
        drawn, window = self._drawn, self._drawn.case.window
        try:
            with self._tracing():
                found = jax.eval_shape(_results(self._reference, ()), self._arrays, {}, None)
        except Exception as error:
            if is_out_of_room(error):
                raise
            where = origin(error)["location"]
            raise drawn.refuse(
                f"JAX cannot trace the reference{f' ({where})' if where else ''}. It gets JAX arrays, so write it with "
                f"jax.numpy, not numpy or torch, and use jnp.where in place of an `if` on values. "
                f"{describe(error).splitlines()[0]}"
            ) from error
        shapes = {name: found[name].shape for name in drawn.op.outputs if name in found}
        check_ranks(drawn, shapes)
        for name, shape in shapes.items() if window else ():
            pairs = zip(drawn.axes(name) or (), shape, strict=True)
            shapes[name] = tuple(drawn.axis_size(axis) if axis in window else n for axis, n in pairs)
        return shapes

    @functools.cached_property
    def cotangents(self) -> dict[str, Tensor]:
        """By output. Both sides pull these back."""
        drawn = self._drawn
        draw, shapes = drawn.draw("cotangents"), self.shapes if drawn.differentiable else {}
        if given := drawn.case.cotangents:
            whole = {name: given.get(name, torch.zeros(shape)) for name, shape in shapes.items()}
            return {name: x.to(drawn.device, drawn.output_dtype(name)) for name, x in whole.items()}
        return {name: draw.normal(*shape, dtype=drawn.output_dtype(name)) for name, shape in shapes.items()}

    def _budgets(self, jitted: Callable[..., Arrays], extra: Mapping[str, Any]) -> dict[str, Budget]:
        budgets, given = {}, jax.tree.map(to_jax, dict(extra))
        with self._tracing():
            for name, x in jitted(self._arrays, given, None).items():
                if x.dtype != "float64":
                    raise self._drawn.refuse(f"expected the reference to give {name} in float64, got {x.dtype}")
                budgets[name] = Budget(to_torch(x), tiling_for(self._drawn, name, x.shape))
            for noise in self._noise:
                for name, x in jitted(self._arrays, given, noise).items():
                    budgets[name].add(to_torch(x)[None])
        return budgets

    @functools.cached_property
    def budgets(self) -> dict[str, Budget]:
        """For each output, and for the gradient of each differentiable input x under the name "dx"."""
        cotangents = {name: self._drawn.windowed(name, x) for name, x in self.cotangents.items()}
        return self._budgets(_results(self._reference, tuple(self._drawn.differentiable)), cotangents)

    def judge(self, name: str, x: Tensor) -> Verdict:
        drawn = self._drawn
        corner = {axis: part.indices(drawn.axis_size(axis))[0] for axis, part in drawn.case.window.items()}
        return self.budgets[name].judge(x, corner)

    def stages(
        self, reference: Callable[..., Any], trace: Mapping[str, Tensor], cotangents: Mapping[str, Tensor]
    ) -> dict[str, Budget]:
        """A budget for each traced tensor, computed from the kernel's own inputs to that stage."""
        return self._budgets(_stages(self._reference, reference), {"given": dict(trace), **cotangents})
