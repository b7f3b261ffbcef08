"""An op whose kernel is a function."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import BadInput
from .base_op import BaseOp
from .case import PRECISIONS, Case, Inputs, Kernel, as_names
from .hooks import Carry, Groups, Stages


@dataclass(frozen=True)
class Op(BaseOp):
    """A function under test, its reference, and the inputs to try it on.

    Inputs and results may be nested in tuples, lists, dicts and dataclasses. A tensor is named by its path, such as
    `params.w` or `y.0`. Wherever a field names a tensor, it may also name a whole branch, such as `params`. A field
    that cannot apply raises a ValueError.

    Args:
        name: What reports call the op.
        kernel: The function under test. It gets a case's inputs as torch tensors. Those that the reference requires
            go by position, and the others by name.
        reference: The same maths in torch or JAX. It is run on the same values, in fp64. If one in JAX has a `marks`
            keyword, it says itself where a kernel must round. Otherwise that is read off its jaxpr.
        cases: A list of `Case`s. A `Space` may stand among them, or in place of the list.
        axes: A name for each axis of an input, a result or a stage, so that a failure says "token 32-47, head 1".
        outputs: A name for each result. Both functions return several results as a tuple in this order, or as a
            dict or dataclass with these keys. None stands for a result that was not asked for.
        differentiable: The inputs whose gradients are judged. The gradient of `x` is reported as `dx`.

    Args, about the tensors:
        output_dtypes: The dtypes of the results that are not in the case's working dtype.
        mutates: The inputs and cotangents that the kernel may overwrite. `dy` is the cotangent of the result `y`.
        static: Integer tensors that the reference needs as Python tuples, such as `cu_seqlens`.
        fixed_strides: Inputs whose strides the kernel may rely on, as a module does on those of its own weights. The
            `layout` check leaves them as they are.
        not_widened: Inputs that are too large to copy in fp64. The reference gets them in their own dtype, unless
            their gradient is judged.
        unordered: Integer results whose rows are sets, which may come in any order, such as the ids of a top-k. The
            results that depend on a top-k's ids must come in the same order as those.
        carry: A `Carry`: a state from which a second call can continue.
        sharding: Where each tensor lies if the kernel runs on several ranks: a dict of placements, a `Sharding`, or a
            list of those.

    Args, about the budget:
        kernel_form: The reference's maths in the form that has a kernel's rounding points. The truth still comes
            from the reference.
        chunked: A recurrence's chunked form. Its rounding is accepted beside the reference's own.
        fully_marked: Whether the marks are all the rounding there is. If not, the backward may also read rounded
            outputs.
        tile: A tile's extent along named axes. Each tile is judged as well as the whole tensor.

    Args, about what the kernel must do:
        own_kernel: Whether the kernel is the op's author's own, and is held to more. It may then refuse no case, and
            its repeats must give equal bits. This is off for a kernel that `--kernel` names.
        backward_optional: Whether a kernel with no backward at all gets a partial pass, and not a failure.
        configs: By name, context managers that each force one path or launch config of the op's own kernel.
        adapt: A function from what `--kernel` names to what is called.

    Args, about reports:
        summary: One line for `kerntwin list`.
        path: A function from the inputs to the name of the path that the op's own kernel takes on them.
        stages: A `Stages`: the steps inside the kernel, so that a failure is laid to the first bad one.
        groups: A `Groups`: an input that assigns rows to groups, so that a failure is laid to an expert.
        measures: By name, functions from the inputs and the results to a figure that is shown and not judged.

    Args, for other commands:
        space: The `Space` for `--where` and `kerntwin search`. One that stands among the cases is put here.
        plain: An honest kernel in plain torch, which `kerntwin alarms` holds to the same budgets.
        benchmarks: The `Benchmark`s that `kerntwin bench` times.
        replay: What `kerntwin replay` needs to know of the op, if the defaults for a plain function do not do.

    Example:
        >>> case = compare.Case("bf16", lambda draw: {"x": draw.normal(8, 64)}, torch.bfloat16)
        >>> op = compare.Op("tanh", torch.tanh, lambda x: jnp.tanh(x), [case], differentiable=("x",))
        >>> compare.verify(op).ok
        True
    """

    outputs: tuple[str, ...] = ("y",)
    differentiable: tuple[str, ...] = ()
    _: KW_ONLY
    # The tensors
    output_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    mutates: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    fixed_strides: tuple[str, ...] = ()
    not_widened: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()
    carry: Carry | None = None
    # The budget
    kernel_form: Callable[..., Any] | None = None
    chunked: Callable[..., Any] | None = None
    fully_marked: bool = False
    # What the kernel must do
    backward_optional: bool = False
    configs: Mapping[str, Callable[[], AbstractContextManager[object]]] = field(default_factory=dict)
    # Reports
    path: Callable[[Inputs], str] | None = None
    stages: Stages | None = None
    groups: Groups | None = None
    measures: Mapping[str, Callable[[Inputs, Mapping[str, Tensor]], float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("outputs", "differentiable", "static", "fixed_strides", "not_widened", "mutates", "unordered"):
            object.__setattr__(self, name, as_names(getattr(self, name)))
        super().__post_init__()
        if self.chunked and self.has_marks:
            raise self.wrong_declaration(_beside_marks("chunked"))
        if self.fully_marked and not self.has_marks:
            raise self.wrong_declaration("`fully_marked` cannot apply, since the reference has no `marks` keyword")
        if self.backward_optional and not self.differentiable:
            raise self.wrong_declaration("`backward_optional` cannot apply, since no input is `differentiable`")

    @property
    def has_marks(self) -> bool:
        """Whether the reference says itself where a kernel rounds."""
        return "marks" in inspect.signature(self.kernel_form or self.reference).parameters

    def check_case(self, case: Case) -> None:
        super().check_case(case)
        rules_out_the_ring_level = case.precision == "fused" and self.sharding
        if case.precision and self.has_marks and not rules_out_the_ring_level:
            raise self.wrong_declaration(_beside_marks("precision"), case)
        if case.cotangents and not self.differentiable:
            raise self.wrong_declaration("`cotangents` cannot apply, since no input is `differentiable`", case)
        if "continued" in case.checks and not self.carry:
            raise self.wrong_declaration("the check `continued` cannot apply, since the op has no `carry`", case)

    def with_kernel(self, kernel: Kernel) -> Self:
        """The same op for someone else's kernel. If that has a `stages` attribute, it is used as the trace."""
        if kernel is self.kernel:
            return self
        stages = self.stages and dataclasses.replace(self.stages, trace=getattr(kernel, "stages", None))
        if self.replay:
            kernel = self.replay.adapt(kernel)
        return dataclasses.replace(super().with_kernel(kernel), stages=stages, configs={}, path=None)

    def at_precision(self, precision: str) -> Self:
        if precision not in PRECISIONS:
            raise BadInput(f"precision: expected one of {', '.join(PRECISIONS)}, got {precision!r}")
        return self._with_case_fields(precision=precision)

    def forward_only(self) -> Self:
        return self._with_case_fields(gradients=False)

    def _with_case_fields(self, **fields: Any) -> Self:
        """The same op with these fields in every case, also in those that its space may still generate."""
        cases = [dataclasses.replace(case, **fields) for case in self.cases]
        if self.space is None:
            return dataclasses.replace(self, cases=cases)
        case_fields = self.space.fields
        space = dataclasses.replace(self.space, fields=lambda choice: {**case_fields(choice), **fields})
        return dataclasses.replace(self, cases=cases, space=space)


def _beside_marks(name: str) -> str:
    return f"`{name}` cannot apply, since the reference's marks already say where a kernel rounds. Leave out either."
