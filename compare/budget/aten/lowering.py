"""Running a recording's steps in JAX."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import table, views
from .loops import Loop, find_loops
from .nodes import Node, Varying
from .recording import Steps

_KEPT = 64  # recordings, whose compiled code a later call with the same steps uses again


class _Turn(NamedTuple):
    """The value of one turn, among those that a scan has stacked."""

    stacked: Any
    number: int

    def value(self) -> Any:
        return jax.tree.map(lambda x: x[self.number], self.stacked)

    def follows(self, other: object) -> bool:
        return isinstance(other, _Turn) and other.stacked is self.stacked and other.number + 1 == self.number


def _joined(node: Node, values: Sequence[Any]) -> Array:
    """Run a `stack` or a `cat`. The values of successive turns stay in one piece, which compiles far faster."""
    axis = (node.args[1] if len(node.args) > 1 else 0) % len(node.shape or ())
    runs: list[list[Any]] = []
    for x in values:
        if runs and isinstance(x, _Turn) and x.follows(runs[-1][-1]):
            runs[-1].append(x)
        else:
            runs.append([x])
    pieces = []
    for first, *others in runs:
        rows = first.stacked[first.number : first.number + 1 + len(others)] if isinstance(first, _Turn) else first[None]
        if rows.size:
            shape = list(node.shape or ())
            shape[axis] = -1
            pieces.append(jnp.moveaxis(rows, 0, axis).reshape(shape))
    return jnp.concatenate(pieces, axis)


class _Run:
    """The values of one run of the steps."""

    def __init__(self, steps: Steps, loops: Sequence[Loop], inputs: Mapping[str, Array]) -> None:
        self._nodes, self._values = steps.nodes, dict[Node, Any]()
        self._index = {node: i for i, node in enumerate(steps.nodes)}
        self._last_use = {x: i for i, node in enumerate(steps.nodes) for x in node.arguments(Node)}
        self._last_use |= dict.fromkeys(steps.results.values(), len(steps.nodes))
        starting_at, i = {loop.start: loop for loop in loops}, 0
        while i < len(steps.nodes):
            node = steps.nodes[i]
            if loop := starting_at.get(i):
                self._scan(loop)
            elif node.op == "input":
                self._values[node] = table.as_held(inputs[node.args[0]], node)
            elif node.op in ("cat", "stack") and any(isinstance(self._values[x], _Turn) for x in node.args[0]):
                self._values[node] = table.as_held(_joined(node, [self._values[x] for x in node.args[0]]), node)
            else:
                self._values[node] = table.run(node, *node.with_values(self.value))
            i = loop.stop if loop else i + 1

    def value(self, x: Node | Varying) -> Any:
        if isinstance(x, Varying):
            return x.value
        value = self._values[x]
        return value.value() if isinstance(value, _Turn) else value

    def _scan(self, loop: Loop) -> None:
        body = _Body(self._nodes, self._index, loop)
        used_later = {
            place: [i for i, node in enumerate(column) if self._last_use.get(node, 0) >= loop.stop]
            for place, column in enumerate(body.columns)
        }
        buffers = [place for place in body.filled_buffers() if used_later[place] in ([], [loop.turns - 1])]
        slices = {
            place: views.read(self.value(node.args[0]), node.args[1], body.numbers(place)[0])
            for place, node in enumerate(body.nodes)
            if node.op == "read" and body.sources[place] == [None] and np.ptp(body.numbers(place)[0])
        }
        numbers = {place: body.numbers(place) for place in range(loop.period) if place not in (*slices, *buffers)}
        varying = {place: own for place, own in numbers.items() if any(len(np.unique(x)) > 1 for x in own)}
        first = {place: self.value(node) for place, node in body.carried.items() if place not in buffers}
        stacked = [place for place, turns in used_later.items() if turns and place not in buffers]
        stacked = [place for place in stacked if place not in first or used_later[place] != [loop.turns - 1]]

        def turn(before: dict[int, Any], scanned: tuple[dict[int, Any], dict[int, Any]]) -> tuple[Any, Any]:
            values, of_this_turn = dict(scanned[0]), scanned[1]
            for place, node in enumerate(body.nodes):
                if place in values:
                    continue
                operands = []
                for x, source in zip(node.arguments(Node), body.sources[place], strict=True):
                    if source is None:
                        operands.append(self.value(x))
                    else:
                        operands.append(values[source] if source >= 0 else before.get(source + loop.period))
                if place in buffers:
                    values[place] = operands[1]
                else:
                    own = of_this_turn.get(place) or [x.value for x in node.arguments(Varying)]
                    values[place] = _run_on(node, operands, own)
            return {place: values[place] for place in first}, {place: values[place] for place in (*stacked, *buffers)}

        last, outputs = lax.scan(turn, first, (slices, varying), loop.turns)
        for place in stacked:
            self._values |= {node: _Turn(outputs[place], i) for i, node in enumerate(body.columns[place])}
        for place in buffers:
            view, offsets = body.nodes[place].args[2], body.numbers(place)[0]
            last[place] = views.write(self.value(body.carried[place]), outputs[place], view, offsets)
        self._values |= {body.columns[place][-1]: x for place, x in last.items() if place not in stacked}


def _run_on(node: Node, operands: Sequence[Any], numbers: Sequence[Any]) -> Any:
    remaining = {Node: iter(operands), Varying: iter(numbers)}
    return table.run(node, *node.with_values(lambda x: next(remaining[type(x)])))


class _Body:
    """One turn of a loop. A step's **place** is its index in the turn.

    Attributes:
        nodes: The steps of the first turn.
        columns: By place, the step of each turn.
        sources: By place, where each operand comes from. That is a place, less the period if it is in the turn
            before. It is None for a value from before the loop.
        carried: By each place whose value the next turn reads, what the first turn reads instead.
    """

    def __init__(self, nodes: Sequence[Node], index: Mapping[Node, int], loop: Loop) -> None:
        self.columns = [nodes[loop.start + place : loop.stop : loop.period] for place in range(loop.period)]
        self.nodes, self._period = [column[0] for column in self.columns], loop.period
        self.sources: list[list[int | None]] = []
        self.carried: dict[int, Node] = {}
        for first, second, *_ in self.columns:
            pairs = list(zip(first.arguments(Node), second.arguments(Node), strict=True))
            self.sources.append([None if x is later else index[x] - loop.start for x, later in pairs])
            self.carried |= {
                index[later] - loop.start: x for x, later in pairs if x is not later and index[x] < loop.start
            }

    def numbers(self, place: int) -> list[np.ndarray]:
        """Return each varying number of a step, over the turns."""
        by_turn = [[x.value for x in node.arguments(Varying)] for node in self.columns[place]]
        return [np.array(each) for each in zip(*by_turn, strict=True)]

    def filled_buffers(self) -> list[int]:
        """Return the places that write each turn's result to a part of its own in a tensor that no turn reads."""
        readers = defaultdict(list)
        for place, sources in enumerate(self.sources):
            for source in sources:
                if source is not None:
                    readers[source % self._period].append(place)
        found = []
        for place, node in enumerate(self.nodes):
            if node.op == "write" and self.sources[place][0] == place - self._period and readers[place] == [place]:
                positions = node.args[2].positions(self.numbers(place)[0])
                if len(np.unique(positions)) == positions.size:
                    found.append(place)
        return found


@functools.lru_cache(_KEPT)
def as_jax(steps: Steps) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """Return the steps as a function of JAX arrays. Equal steps give the very same function."""
    loops = find_loops(steps.nodes)

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        values = _Run(steps, loops, inputs)
        return {name: values.value(node) for name, node in steps.results.items()}

    return run
