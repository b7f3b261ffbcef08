"""What the rounding model assumes of JAX, tried on small functions before the first reference is traced.

Where an assumption fails, a budget would be wrong without a sign: honest kernels would fail, or wrong ones pass. The
functions are only traced, and never compiled, so this takes a fraction of a second.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from ...errors import CannotJudge, describe
from .facts import Facts, facts_of_outputs
from .graph import Graph, Variable, read_graph, trace
from .interpreter import MAIN, Interpreter, Value
from .logarithms import needed_for, sums_kept_as_logarithms
from .rounding import Level, Rounding
from .rules import Rule

_SQUARE = jax.ShapeDtypeStruct((4, 4), jnp.float32)


def _with_backward(function: Callable[[Array], Array]) -> Graph:
    """The graph's inputs are x and a cotangent. Its outputs are function(x) and the gradient."""

    def both(x: Array, cotangent: Array) -> tuple[Array, Array]:
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(jnp.resize(cotangent, y.shape))[0]

    return read_graph(trace(both, _SQUARE, _SQUARE)[0])


def _every_kind_of_call(x: Array) -> Array:
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))
    x = jax.checkpoint(lambda x: jax.nn.softmax(x @ x))(jax.nn.relu(sine(x)))
    return lax.cond(x[0, 0] > 0, jax.jit(jnp.tanh), lax.rsqrt, x)


def _calls_are_opened() -> bool:
    graphs = list(_with_backward(_every_kind_of_call).with_nested())
    rules = {eqn.rule for graph in graphs for eqn in graph.equations}
    return Rule.UNKNOWN not in rules and {Rule.MATMUL, Rule.SUM, Rule.FUNCTION, Rule.COND} <= rules


def _two_loops(x: Array) -> tuple[int | Array, Array, Array]:
    count, rows = lax.scan(lambda count, row: (count + 1, row * x[0]), 0, x)
    return count, rows, lax.while_loop(lambda y: y.sum() < x[1, 0], lambda y: y + x[2], jnp.zeros_like(x[3]))


def _loops_are_read() -> bool:
    graph = read_graph(trace(_two_loops, _SQUARE)[0])
    loops = [(eqn.loop.constants, eqn.loop.carries) for eqn in graph.equations if eqn.loop]
    outputs = facts_of_outputs(graph, [Facts(torch.bfloat16, torch.bfloat16)], torch.bfloat16)
    return loops == [(1, 1), (1, 1)] and [x.dtype for x in outputs] == [None, torch.bfloat16, torch.float32]


def _saved_logarithm_is_seen(function: Callable[[Array], Array]) -> bool:
    graph = _with_backward(function)
    forward, gradient = graph.outputs
    sums: set[Variable] = {total for pairs in sums_kept_as_logarithms(graph, [forward]).values() for total, _ in pairs}
    return not sums.isdisjoint(needed_for([gradient], graph))


def _primitives_can_be_run() -> bool:
    graph = _with_backward(lambda x: jnp.cumsum(x @ x, 0))

    def run(x: Array) -> list[Array]:
        noise = Rounding(Level(torch.bfloat16), jnp.uint32(1))
        interpreter = Interpreter({MAIN: noise}, torch.bfloat16, None, {})
        return [y(MAIN) for y in interpreter.run(graph, [Value({MAIN: x}, Facts(torch.bfloat16))] * 2)]

    return [(y.shape, y.dtype) for y in jax.eval_shape(run, _SQUARE)] == [(_SQUARE.shape, jnp.float64)] * 2


ASSUMPTIONS: dict[str, Callable[[], bool]] = {
    "jit, checkpoint, cond and custom derivatives can be looked into": _calls_are_opened,
    "the carries of scan and while_loop can be told from their constants": _loops_are_read,
    "the backward of logsumexp shows the sum whose logarithm is saved": functools.partial(
        _saved_logarithm_is_seen, lambda x: jax.nn.logsumexp(x, -1)
    ),
    "the backward of log_softmax shows the sum whose logarithm is saved": functools.partial(
        _saved_logarithm_is_seen, lambda x: jax.nn.log_softmax(x)
    ),
    "a traced primitive can be run again in fp64": _primitives_can_be_run,
}


@functools.cache
def require_assumptions() -> None:
    """Raise CannotJudge unless every assumption holds on this version of JAX."""
    for assumption, holds in ASSUMPTIONS.items():
        try:
            with jax.enable_x64(True):
                problem = None if holds() else "its self-test gave the wrong result"
        except Exception as error:
            problem = describe(error)
        if problem:
            raise CannotJudge(
                f"kerntwin's rounding model assumes that {assumption}, and on jax {jax.__version__} that does not hold "
                f"({problem}). Upgrade kerntwin, or install a jax from 0.10.2 to 0.12."
            )
