"""What is known of each value before anything runs: the dtype that eager code holds it in, and where it comes from."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from jax.extend import core

from .rules import Jaxpr, Rule, callee, is_float, loop_of, opened, rule_of


class Facts(NamedTuple):
    # None is a constant's: computed in fp32, it takes the dtype of what it meets.
    dtype: torch.dtype | None = None
    uncast: torch.dtype | None = None  # what `dtype` would be if the reference had no casts
    backward: bool = False  # It depends on a cotangent.
    reduced: bool = False  # And it is a reduction of such values, which has not been spread out again.


def _promoted(dtypes: Iterable[torch.dtype | None]) -> torch.dtype | None:
    known = [dtype for dtype in dtypes if dtype is not None]
    return functools.reduce(torch.promote_types, known) if known else None


def joined(facts: Sequence[Facts]) -> Facts:
    dtype, uncast = _promoted(x.dtype for x in facts), _promoted(x.uncast for x in facts)
    return Facts(dtype, uncast, any(x.backward for x in facts), any(x.reduced for x in facts))


def spreads(eqn: Any, operand: Any) -> bool:
    """Whether a primitive uses each element of this operand many times."""
    return any(getattr(v.aval, "size", 0) > getattr(operand.aval, "size", 0) for v in eqn.outvars)


def as_torch(dtype: Any) -> torch.dtype:
    return getattr(torch, str(dtype), torch.float32)


def _cast(facts: Facts, to: torch.dtype) -> Facts:
    """A reference gets fp64 for every dtype, so a cast to fp64 is `.astype(x.dtype)`: it undoes the casts before it."""
    if to is torch.float64:
        return facts._replace(dtype=facts.uncast)
    return facts if facts.dtype is None and to.itemsize > 2 else facts._replace(dtype=to)


def results(eqn: Any, operands: Sequence[Facts], working: torch.dtype) -> list[Facts]:
    rule, name = rule_of(eqn), eqn.primitive.name
    if rule is Rule.CALL:
        return outputs(*callee(eqn, operands), working)
    if rule is Rule.COND:
        branches = [outputs(branch, operands[1:], working) for branch in eqn.params["branches"]]
        return [joined(each) for each in zip(*branches, strict=True)]
    if rule is Rule.LOOP:
        loop, carries = loop_of(eqn), carried(eqn, operands, working)
        constants, _, scanned = loop.split(operands)
        return carries + outputs(loop.body, constants + carries + scanned, working)[loop.carries :]

    facts, out = joined(operands), eqn.outvars[0].aval if eqn.outvars else None
    pending = any(x.reduced and not spreads(eqn, v) for x, v in zip(operands, eqn.invars, strict=True))
    facts = facts._replace(reduced=pending or (facts.backward and name == "reduce_sum"))
    if name == "convert_element_type" and is_float(out) and rule is Rule.CAST:
        facts = _cast(facts, as_torch(out.dtype))  # type: ignore[union-attr]
    elif rule is Rule.MATMUL and facts.dtype is not None:
        facts = facts._replace(dtype=working)  # as under autocast, if its operands are wider
    return [facts if is_float(v.aval) else Facts() for v in eqn.outvars]


def carried(eqn: Any, operands: Sequence[Facts], working: torch.dtype) -> list[Facts]:
    """What holds of a loop's carries at every turn. One that starts as a constant is an accumulator, and so fp32."""
    loop = loop_of(eqn)
    constants, carries, scanned = loop.split(operands)
    accumulators = [x.dtype is None for x in carries]
    while True:
        after = outputs(loop.body, constants + carries + scanned, working)
        merged = [joined(pair) for pair in zip(carries, after, strict=False)]
        merged = [
            x._replace(dtype=torch.float32, uncast=torch.float32) if fresh and x.dtype else x
            for x, fresh in zip(merged, accumulators, strict=True)
        ]
        if merged == carries:
            return carries
        carries = merged


def outputs(jaxpr: Jaxpr, inputs: Sequence[Facts], working: torch.dtype) -> list[Facts]:
    jaxpr, _ = opened(jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(v: Any) -> Facts:
        return Facts() if isinstance(v, core.Literal) else known.get(v, Facts())

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, results(eqn, [read(v) for v in eqn.invars], working), strict=True))
    return [read(v) for v in jaxpr.outvars]
