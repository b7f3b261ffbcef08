"""A dump, once it has been recognised as one call of an op."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..declare import Case, Inputs, Op, Replay, tree
from ..declare.slots import gradient_label
from ..errors import BadInput


class OpDump(NamedTuple):
    """An op, its arguments, and what else the dump recorded."""

    op: Op
    inputs: Inputs
    recorded: dict[str, Tensor]  # what the suspect kernel gave: each output by its path, and the gradient of x as "dx"
    cotangents: dict[str, Tensor]  # by the output's path
    notes: list[str]  # how the entries were interpreted
    unused: dict[str, object]  # the entries that were not read, by path
    unnamed: dict[str, Tensor]  # those of them that are tensors, and that may be results for all that is known
    summed: set[str]  # recorded gradients that have no budget, since the op gets their input broadcast
    lay_out: Callable[[str, Tensor], Tensor]  # takes a tensor from the dump's layout of the named one to the op's

    @property
    def replay(self) -> Replay:
        return self.op.replay or Replay()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor in the arguments, by path."""
        return tree.tensors_in(self.inputs)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the call works in, which is that of its first float tensor."""
        return working_dtype(self.op, self.inputs)

    def case(self, name: str) -> Case:
        """Make a case whose inputs and cotangents are the dump's."""
        fields = self.replay.case(self.inputs)
        axes = {**self.op.axes, **fields.get("axes", {})}
        if any(x.ndim != len(axes[path]) for path, x in self.tensors.items() if path in self.op.axes):
            fields |= {"axes": dict.fromkeys(self.op.axes, ())}  # The dump may have a batch axis in front, say.
        return Case(
            name,
            lambda draw: self.inputs,
            self.dtype,
            checks=(),
            gradients=bool(self.cotangents),
            cotangents=self.cotangents,
            **fields,
        )

    def entries(self, op_name: str) -> dict[str, object]:
        """Give the entries of a new dump of this call. `op_name` is the op's name on a command line."""
        recorded = {"output" if label == self.op.outputs[0] else label: x for label, x in self.recorded.items()}
        cotangents = {gradient_label(path): x for path, x in self.cotangents.items()}
        return {"op": op_name, **self.inputs, **recorded, **cotangents}

    def as_regression(self, name: str) -> Op:
        """Give the op with this dump as its only case."""
        case = dataclasses.replace(self.case(name), checks=("determinism",))
        return dataclasses.replace(self.op, cases=[case], sharding=self.op.only_sharded)


def working_dtype(op: Op, inputs: Inputs) -> torch.dtype:
    for x in tree.tensors_in(inputs).values():
        if x.is_floating_point():
            return x.dtype
    raise BadInput(f"expected a tensor of floats among the arguments of {op.name}")
