"""A part as an op, so that it gets the truth and the budget that any op gets."""

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from ..budget.oracle import Oracle
from ..budget.reference import mark_as_pure
from ..budget.verdict import Verdict
from ..declare import Case, Op
from ..declare.drawn import DrawnCall
from .findings import Setting
from .masks import spread_over
from .parts import Function, Part
from .rounded_once import pass_if_rounded_once
from .weights import Role

_KEPT = 128  # functions
_16_BITS = (torch.bfloat16, torch.float16)


def input_path(number: int) -> str:
    return f"x.{number}"


def result_path(number: int) -> str:
    return f"y.{number}"


@functools.lru_cache(_KEPT)
def _as_reference(function: Function, masked: tuple[int, ...]) -> Function:
    def reference(x: Mapping[str, Array]) -> dict[str, Array]:
        results = function(x)
        return results | {str(n): jnp.where(x[f"read_in_{n}"], results[str(n)], 0) for n in masked}

    return mark_as_pure(reference)


def working_dtype(part: Part) -> torch.dtype:
    """Return the narrowest dtype at the part's boundary. Code that only turns tables into tables works in fp32."""
    read = [port.value for port in part.inputs if not port.weight or port.weight.role is Role.PARAMETER]
    if not any(x.is_floating_point() for x in read):
        return torch.float32
    dtypes = {x.dtype for x in (*read, *(port.value for port in part.results))}
    dtypes |= {member.autocast for member in part.members if member.autocast}
    return next((dtype for dtype in _16_BITS if dtype in dtypes), torch.float32)


class PartAsOp:
    """A part on the model's own inputs and cotangents.

    Args:
        part: It has a function.
        setting: The run's.
        in_fp32: Whether to give the budget of the forward in fp32, whatever the model's dtypes are.

    Attributes:
        results: The model's, by the oracle's labels, and the choices after them. Padding is zero, as in the truth.
    """

    def __init__(self, part: Part, setting: Setting, in_fp32: bool = False) -> None:
        assert part.function is not None and part.without_casts is not None
        self.part, self.setting, self._in_fp32 = part, setting, in_fp32
        self._masks = {}
        for number, port in enumerate(part.results):
            read = spread_over(setting.tokens, port.value.shape) if port.value.is_floating_point() else None
            if read is not None and (port.cotangent is None or not port.cotangent.where(~read, 0).any()):
                self._masks[number] = read
        self.results = self.as_results([*(port.value for port in part.results), *part.choices])

        cotangents = {result_path(n): x for n, port in enumerate(part.results) if (x := port.cotangent) is not None}
        trained = [input_path(number) for number, port in enumerate(part.inputs) if port.is_trained]
        if in_fp32 or part.lost_gradients or not (cotangents and trained):
            cotangents, trained = {}, []
        inputs = {str(number): self.held(port.value) for number, port in enumerate(part.inputs)}
        inputs |= {f"read_in_{number}": read for number, read in self._masks.items()}
        self.dtype = torch.float32 if in_fp32 else working_dtype(part)
        is_narrow = self.dtype in _16_BITS or any(x.dtype in _16_BITS for x in inputs.values())
        case = Case(
            "part",
            lambda draw: {"x": inputs},
            self.dtype,
            checks=(),
            cotangents=cotangents,
            tf32=setting.allows_tf32(part) and self.dtype is torch.float32 and not in_fp32,
            precision="eager" if is_narrow else None,
        )
        sets = [number for number, port in enumerate(part.results) if port.is_a_set]
        reference = _as_reference(part.without_casts() if in_fp32 else part.function, tuple(self._masks))
        op = Op(
            part.call.kind,
            reference,
            reference,
            [case],
            differentiable=tuple(trained),
            output_dtypes={label: x.dtype for label, x in self.results.items() if x.is_floating_point()},
            unordered=tuple(map(result_path, sets)),
        )
        drawn = DrawnCall(op, case, setting.device, setting.seed)
        if setting.on_the_host:
            drawn.judged_on = "cpu"
        self.oracle = Oracle(drawn, share=True)

    def held(self, x: Tensor) -> Tensor:
        """Return x in the dtype that it is judged in."""
        return x.float() if self._in_fp32 and x.dtype in _16_BITS else x

    @property
    def has_16_bits(self) -> bool:
        return self.dtype in _16_BITS or any(x.dtype in _16_BITS for x in self.results.values())

    def is_confirmed(self) -> bool:
        """Return whether the truth is what torch computes in fp64, as far as that is known."""
        disagrees, oracle = self.part.disagrees, self.oracle
        if disagrees is None or oracle.following(self.results) is not oracle:
            return True
        unmasked = (number for number in range(len(self.part.results)) if number not in self._masks)
        return not any(disagrees(number, oracle.truths[result_path(number)]) for number in unmasked)

    def judge(self, label: str, x: Tensor) -> Verdict:
        """Judge one of the model's results or gradients. Most are only rounded once, and need no noisy run."""
        part, run = self.part, self.results | {label: x}
        if x.is_floating_point() and (verdict := pass_if_rounded_once(x, self.oracle.following(run).truths[label])):
            return verdict
        verdict = self.oracle.judge(label, x, run)
        if verdict.status == "fail" and part.choices and not part.is_tied_to_choices:
            # The model need not have chosen as the reference did in the same dtypes.
            shown = {path: run[path] for path in map(result_path, range(len(part.results)))}
            return min(verdict, self.oracle.judge(label, x, shown), key=lambda each: each.severity)
        return verdict

    def near_ties(self) -> int:
        """Count the rows that the last ranking has otherwise than the truth. An earlier one is a step towards it."""
        numbers = [number for number, port in enumerate(self.part.results) if port.is_a_set]
        numbers = numbers or list(range(len(self.part.results), len(self.results)))
        if not (numbers and (ids := self.results[result_path(numbers[-1])]).ndim):
            return 0
        truth = self.oracle.truths[result_path(numbers[-1])]
        return int((ids.to(truth.device).sort().values != truth.sort().values).any(-1).sum())

    def masked(self, number: int, x: Tensor) -> Tensor:
        return x.where(self._masks[number].to(x.device), 0) if number in self._masks else x

    def as_results(self, values: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return values for the part's results as the oracle takes them."""
        return {result_path(n): self.masked(n, self.held(x).to(self.setting.device)) for n, x in enumerate(values)}


def exact_results(part: Part, setting: Setting) -> list[Tensor]:
    """Return the part's results in fp64, on every token."""
    truths = PartAsOp(part, setting._replace(tokens=None), in_fp32=True).oracle.truths
    return [truths[result_path(number)] for number in range(len(part.results))]
