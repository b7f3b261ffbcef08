"""A jaxpr in our own terms, which stay the same from one version of JAX to the next.

Every call is inlined. So a function gets the same noise wherever JAX, or its author, has put a `jit`, a `checkpoint` or
a custom derivative.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from .rules import Rule, rule_of

T = TypeVar("T")
Jaxpr = Any  # Before JAX 0.11, one with constants is of another class than one without.


@dataclass(frozen=True, eq=False)
class Variable:
    aval: ShapedArray  # its shape and dtype


@dataclass(frozen=True, eq=False)
class Constant(Variable):
    value: Any
    is_literal: bool = False

    def array(self) -> Array:
        return jnp.asarray(self.value, self.aval.dtype) if self.is_literal else self.value


class Loop(NamedTuple):
    """A scan or a while. Its operands are, in order: what only the test reads, constants, carries, what is scanned."""

    body: "Graph"
    test: "Graph | None"  # A scan has none.
    test_constants: int
    constants: int
    carries: int

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The body's constants, the carries, and what is scanned."""
        rest = list(operands[self.test_constants :])
        first_scanned = self.constants + self.carries
        return rest[: self.constants], rest[self.constants : first_scanned], rest[first_scanned:]


@dataclass(frozen=True, eq=False)
class Equation:
    primitive: core.Primitive
    params: Mapping[str, Any]
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    rule: Rule
    loop: Loop | None = None
    branches: Sequence["Graph"] = ()  # of a cond

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def bodies(self) -> Sequence["Graph"]:
        """The graphs inside it."""
        if self.loop is None:
            return self.branches
        return [graph for graph in (self.loop.body, self.loop.test) if graph is not None]


class Graph(NamedTuple):
    """No two graphs share a variable, even if they were read from the same jaxpr."""

    inputs: Sequence[Variable]
    equations: Sequence[Equation]
    outputs: Sequence[Variable]

    def with_nested(self) -> Iterator["Graph"]:
        """This graph, and the bodies of its loops and branches at any depth."""
        yield self
        for equation in self.equations:
            for body in equation.bodies:
                yield from body.with_nested()


def _bare(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def _callee(eqn: core.JaxprEqn, operands: Sequence[Variable]) -> tuple[Jaxpr, Sequence[Variable]]:
    """The body of a call, and those of the operands that it takes."""
    if eqn.primitive.name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        return eqn.params["jaxprs"].solve, [*operands[start : start + counts.solve], *operands[sum(counts) :]]
    return next(x for x in eqn.params.values() if hasattr(x, "eqns")), operands


def _loop(eqn: core.JaxprEqn) -> Loop:
    params = eqn.params
    if eqn.primitive.name == "while":
        body, test = read_graph(params["body_jaxpr"]), read_graph(params["cond_jaxpr"])
        return Loop(body, test, params["cond_nconsts"], params["body_nconsts"], len(eqn.outvars))
    if "num_carry" in params:
        return Loop(read_graph(params["jaxpr"]), None, 0, params["num_consts"], params["num_carry"])
    constants, carries, _ = params["ft_in"].update(eqn.invars).unpack()  # from JAX 0.11 on
    return Loop(read_graph(params["jaxpr"]), None, 0, len(list(constants)), len(list(carries)))


def _inline(jaxpr: Jaxpr, inputs: Sequence[Variable], equations: list[Equation]) -> list[Variable]:
    """Append the jaxpr's equations, as they apply to these inputs. Returns its outputs."""
    bare = _bare(jaxpr)
    variables = dict(zip(bare.invars, inputs, strict=True))
    for var, value in zip(bare.constvars, getattr(jaxpr, "consts", ()), strict=True):
        variables[var] = Constant(var.aval, value)

    def read(atom: Any) -> Variable:
        if isinstance(atom, core.Literal):
            return Constant(atom.aval, atom.val, is_literal=True)  # type: ignore[arg-type]
        return variables[atom]

    for eqn in bare.eqns:
        rule, operands = rule_of(eqn), [read(atom) for atom in eqn.invars]
        if rule is Rule.CALL:
            outputs = _inline(*_callee(eqn, operands), equations)
        elif outputs := [Variable(var.aval) for var in eqn.outvars]:  # A debug print has none, and is dropped.
            loop = _loop(eqn) if rule is Rule.LOOP else None
            branches = [read_graph(branch) for branch in eqn.params["branches"]] if rule is Rule.COND else []
            equations.append(Equation(eqn.primitive, eqn.params, operands, outputs, rule, loop, branches))
        variables.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in bare.outvars]


def trace(function: Callable[..., T], *examples: object) -> tuple[Jaxpr, T]:
    """The function's jaxpr, and its results as shapes and dtypes."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    if jaxpr.is_high:  # It has primitives that stand for whole functions, as `checkpoint` does under `jax_remat3`.
        jaxpr = jax.jit(function).trace(*examples).lojax.jaxpr
    return jaxpr, shapes


def read_graph(jaxpr: Jaxpr) -> Graph:
    inputs = [Variable(var.aval) for var in _bare(jaxpr).invars]
    equations: list[Equation] = []
    return Graph(inputs, equations, _inline(jaxpr, inputs, equations))


def size_of(variable: Variable) -> int:
    """Its number of elements. A token has none."""
    return getattr(variable.aval, "size", 0)
