"""What is known of each value before anything runs: the dtype that eager code holds it in, and where it comes from."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from jax.typing import DTypeLike

from .graph import Equation, Graph, Loop, Variable, size_of
from .rules import Rule, is_float


class Facts(NamedTuple):
    # A constant has None: it is computed in fp32, and takes the dtype of what it meets.
    dtype: torch.dtype | None = None
    uncast: torch.dtype | None = None  # what `dtype` would be if the reference had no casts
    backward: bool = False  # It depends on a cotangent.
    reduced: bool = False  # And it is a reduction of such values, which has not been spread out again.
    fp8: bool = False  # It holds values of fp8, perhaps times their scales.


def is_fp8(dtype: torch.dtype) -> bool:
    """Whether tensor cores multiply in this dtype of 8 bits. That leaves out e8m0, which is for scales."""
    return str(dtype).startswith(("torch.float8_e4m3", "torch.float8_e5m2"))


def _promoted(dtypes: Iterable[torch.dtype | None]) -> torch.dtype | None:
    known = [dtype for dtype in dtypes if dtype is not None]
    return functools.reduce(torch.promote_types, known) if known else None


def _joined(facts: Sequence[Facts]) -> Facts:
    dtype, uncast = _promoted(x.dtype for x in facts), _promoted(x.uncast for x in facts)
    return Facts(dtype, uncast, any(x.backward for x in facts), any(x.reduced for x in facts))


def spreads(eqn: Equation, operand: Variable) -> bool:
    """Whether a primitive uses each element of this operand many times."""
    return any(size_of(output) > size_of(operand) for output in eqn.outputs)


def as_torch(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, str(dtype), torch.float32)


def _cast(facts: Facts, to: torch.dtype) -> Facts:
    """A reference gets fp64 for every dtype, so a cast to fp64 is `.astype(x.dtype)`: it undoes the casts before it."""
    if to is torch.float64:
        return facts._replace(dtype=facts.uncast)
    return facts if facts.dtype is None and to.itemsize > 2 else facts._replace(dtype=to)


def _gives_fp8(eqn: Equation, operands: Sequence[Facts]) -> bool:
    if eqn.name == "convert_element_type" and is_fp8(as_torch(eqn.outputs[0].aval.dtype)):
        return True
    if eqn.name in ("mul", "div"):
        return operands[0].fp8 != operands[1].fp8 and (eqn.name == "mul" or operands[0].fp8)
    return eqn.rule in (Rule.MOVE, Rule.CAST) and any(x.fp8 for x in operands)


def facts_of_results(eqn: Equation, operands: Sequence[Facts], working: torch.dtype) -> list[Facts]:
    if eqn.branches:
        branches = [facts_of_outputs(branch, operands[1:], working) for branch in eqn.branches]
        return [_joined(each) for each in zip(*branches, strict=True)]
    if loop := eqn.loop:
        carries = _facts_of_carries(loop, operands, working)
        constants, _, scanned = loop.split(operands)
        return carries + facts_of_outputs(loop.body, constants + carries + scanned, working)[loop.carries :]

    facts, first = _joined(operands), eqn.outputs[0].aval
    still_reduced = any(x.reduced and not spreads(eqn, v) for x, v in zip(operands, eqn.inputs, strict=True))
    facts = facts._replace(reduced=still_reduced or (facts.backward and eqn.name == "reduce_sum"))
    facts = facts._replace(fp8=_gives_fp8(eqn, operands))
    if eqn.name == "convert_element_type" and is_float(first) and eqn.rule is Rule.CAST:
        facts = _cast(facts, as_torch(first.dtype))
    elif eqn.name == "held_in":
        facts = _cast(facts, eqn.params["after"])
    elif eqn.rule is Rule.MATMUL and facts.dtype is not None:
        facts = facts._replace(dtype=working)  # as under autocast, if its operands are wider
    return [facts if is_float(output.aval) else Facts() for output in eqn.outputs]


def _facts_of_carries(loop: Loop, operands: Sequence[Facts], working: torch.dtype) -> list[Facts]:
    """What holds of a loop's carries at every turn. One that starts as a constant is an accumulator, and so fp32."""
    constants, carries, scanned = loop.split(operands)
    accumulators = [x.dtype is None for x in carries]
    while True:
        after = facts_of_outputs(loop.body, constants + carries + scanned, working)
        merged = [_joined(pair) for pair in zip(carries, after, strict=False)]
        merged = [
            x._replace(dtype=torch.float32, uncast=torch.float32) if is_accumulator and x.dtype else x
            for x, is_accumulator in zip(merged, accumulators, strict=True)
        ]
        if merged == carries:
            return carries
        carries = merged


def facts_of_outputs(graph: Graph, inputs: Sequence[Facts], working: torch.dtype) -> list[Facts]:
    known = dict(zip(graph.inputs, inputs, strict=True))
    for eqn in graph.equations:
        operands = [known.get(variable, Facts()) for variable in eqn.inputs]
        known.update(zip(eqn.outputs, facts_of_results(eqn, operands, working), strict=True))
    return [known.get(variable, Facts()) for variable in graph.outputs]
