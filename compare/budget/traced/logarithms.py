"""Sums that a kernel keeps only as their logarithm.

The backward of logsumexp or of log_softmax rebuilds each probability as exp(x - logsumexp) from the saved result. What
rounding did to that logarithm is then a relative error of the sum, several times larger than the sum's own.

JAX's backward may divide by the forward's sum, or add up the same exponentials again, as logsumexp's does in JAX 0.12.
Both get that error.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from .graph import Constant, Equation, Graph, Variable, size_of
from .rules import Rule, is_float

# A logarithm may be rounded twice: by itself, and when the row's maximum is added to it.
SumAndLogarithm = tuple[Variable, Variable]


class _Exponentials(NamedTuple):
    """What a sum of exponentials adds up."""

    exponents: Variable  # before any shift or mask
    axes: tuple[int, ...]


def _same_size(eqn: Equation) -> list[Variable]:
    """The float operands that have as many elements as the result."""
    floats = (x for x in eqn.inputs if is_float(x.aval) and not isinstance(x, Constant))
    return [x for x in floats if size_of(x) == size_of(eqn.outputs[0])]


def _logarithms_of_sums(graph: Graph) -> Iterator[tuple[Variable, Variable, Variable]]:
    """Yields the logarithm of a sum, or that plus the row's maximum; the logarithm's argument; and the sum itself."""
    sums: dict[Variable, Variable] = {}  # from a copy of a sum to the sum
    logarithms: dict[Variable, Variable] = {}  # from a copy of a logarithm to its argument
    for eqn in (eqn for eqn in graph.equations if len(eqn.outputs) == 1):
        (result,), operands = eqn.outputs, _same_size(eqn)
        total = next((sums[x] for x in operands if x in sums), None)
        argument = next((logarithms[x] for x in operands if x in logarithms), None)
        copies = eqn.rule is Rule.MOVE or eqn.name == "abs"
        if eqn.name == "reduce_sum":
            sums[result] = result
        elif total and copies:
            sums[result] = total
        elif total and eqn.name == "log":
            logarithms[result] = operands[0]
            yield result, operands[0], total
        elif argument and copies:
            logarithms[result] = argument
        elif argument and eqn.name == "add":
            yield result, argument, sums[argument]


def _sums_of_exponentials(graph: Graph) -> dict[Variable, _Exponentials]:
    """They are in the order in which the graph computes them."""
    makers = {output: eqn for eqn in graph.equations for output in eqn.outputs}

    def is_broadcast(x: Variable) -> bool:
        return x in makers and makers[x].name == "broadcast_in_dim" and size_of(makers[x].inputs[0]) < size_of(x)

    def before_shifts_and_masks(x: Variable) -> Variable:
        while x in makers and makers[x].name in ("sub", "select_n", "convert_element_type", "held_in"):
            operands = [operand for operand in _same_size(makers[x]) if not is_broadcast(operand)]
            if len(operands) != 1 or (makers[x].name == "sub" and operands[0] is not makers[x].inputs[0]):
                break
            x = operands[0]
        return x

    found = {}
    for eqn in (eqn for eqn in graph.equations if eqn.name == "reduce_sum"):
        terms = makers.get(before_shifts_and_masks(eqn.inputs[0]))
        if terms and terms.name == "exp":
            found[eqn.outputs[0]] = _Exponentials(before_shifts_and_masks(terms.inputs[0]), tuple(eqn.params["axes"]))
    return found


def needed_for(results: Iterable[Variable], graph: Graph) -> set[Variable]:
    """The variables, also those inside loops and branches, on which these results of the graph may depend."""
    needed = set(results)
    for eqn in reversed(graph.equations):
        if needed.isdisjoint(eqn.outputs):
            continue
        needed.update(eqn.inputs)
        carries = eqn.loop.carries if eqn.loop else 0
        for body in eqn.bodies:
            pairs = zip(body.outputs, eqn.outputs, strict=False)
            needed |= needed_for([*body.outputs[:carries], *(x for x, outer in pairs if outer in needed)], body)
    return needed


def _rebuilds(graph: Graph, forward: Set[Variable]) -> Iterator[tuple[Variable, SumAndLogarithm]]:
    exponentials = _sums_of_exponentials(graph)
    position = {output: i for i, eqn in enumerate(graph.equations) for output in eqn.outputs}
    for logarithm, argument, total in _logarithms_of_sums(graph):
        yield logarithm, (argument, logarithm)
        for repeat, terms in exponentials.items():
            if terms == exponentials.get(total) and position[repeat] > position[logarithm] and repeat not in forward:
                yield repeat, (repeat, logarithm)


def sums_kept_as_logarithms(graph: Graph, forward_outputs: Iterable[Variable]) -> dict[Variable, list[SumAndLogarithm]]:
    """Map each variable to the sums that must take on a logarithm's error as soon as it has been computed.

    A sum that is computed again counts only if none of the `forward_outputs` needs it. A forward has no saved
    logarithm to read.
    """
    forward, found = needed_for(forward_outputs, graph), defaultdict(list)
    for body in graph.with_nested():
        for variable, pair in _rebuilds(body, forward):
            found[variable].append(pair)
    return dict(found)
