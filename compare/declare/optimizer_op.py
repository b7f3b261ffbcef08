"""An op whose kernel is an optimizer's constructor."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ..errors import BadInput, nearest
from .base_op import BaseOp
from .case import OPT_IN_CHECKS, Case, Kernel, as_names
from .optimizer import EvalParams, GroupKeys, MatmulDtype, Options, ReadState, ReferenceFactory, StateFlaws, UpdateRule
from .optimizer_cases import optimizer_space
from .quantized_state import QuantizedState
from .randomness import DrawnInOrder, ListDraws, Randomness
from .sharding import Sharding
from .space import Dimensions, Space
from .torch_optimizer import accepted_by, is_torch_optimizer, torch_defaults

_FOR_FUNCTIONS_ONLY = ("window", "output_dtypes", "cotangents", "frozen", "precision")  # fields of a Case
# A reference that names one of these gets it from the judge. They are not options of the optimizer.
_FROM_THE_JUDGE = ("machine_eps", "machine_tiny", "marks", "matmul_marks")


@dataclass(frozen=True)
class OptimizerOp(BaseOp):
    """An optimizer under test, its reference, and the trainings to try it on. `optimizer_op` makes one.

    Args:
        name: What reports call the op.
        kernel: The optimizer's constructor, `kernel(params, **options)`.
        reference: A function from the options to `(init, update)`, or a torch optimizer's class.
        cases: A list of `Case`s, whose `draw` returns the fields of a `TrainingPlan`.
        axes: A name for each axis of `update`, or of a tensor of the reference's state.
        rule: The reference's options, and all else that `optimizer_op` was told about the optimizer.
        summary: One line for `kerntwin list`.
        tile: A tile's extent along named axes. Each tile is judged as well as the whole tensor.
        space: The `Space` for `--where` and `kerntwin search`.
        sharding: How the parameters are split over ranks. With `--ranks`, they are by default split by their rows.
        adapt: A function from what `--kernel` names to the constructor.
        own_kernel: Whether the optimizer is the op's author's own. It may then refuse no case, and must give the same
            bits after a save and a resume.
        plain: An honest optimizer in plain torch, which `kerntwin alarms` holds to the same budgets.
        benchmarks: The `Benchmark`s that `kerntwin bench` times.
        replay: How `kerntwin replay` turns a dump of one step into a function to judge.

    Example:
        >>> op = compare.optimizer_op("sgd", lambda params: torch.optim.SGD(params, 0.01), optax.sgd(0.01))
        >>> [case.name for case in op.cases if case.quick]
    """

    _: KW_ONLY
    rule: UpdateRule

    def check_case(self, case: Case) -> None:
        super().check_case(case)
        for name in _FOR_FUNCTIONS_ONLY:
            if getattr(case, name):
                raise self.wrong_declaration(f"`{name}` cannot apply to an optimizer", case)
        for check in case.checks:
            if check in OPT_IN_CHECKS:
                raise self.wrong_declaration(f"the check {check!r} cannot apply to an optimizer", case)

    def default_shardings(self) -> Sequence[Sharding]:
        return [Sharding({"params": 0})]


def _defaults_of(name: str, reference: ReferenceFactory) -> Options:
    """The reference's options: those of its arguments that could be passed by position."""
    defaults = {}
    for argument in inspect.signature(reference).parameters.values():
        if argument.kind is argument.POSITIONAL_OR_KEYWORD and argument.name not in _FROM_THE_JUDGE:
            if argument.default is argument.empty:
                raise BadInput(f"op {name}: expected the reference to have a default for {argument.name}")
            defaults[argument.name] = argument.default
    return defaults


def _check_options(name: str, field: str, options: Sequence[str], defaults: Options) -> None:
    for option in options:
        if option not in defaults:
            hint = f". Did you mean {guess!r}?" if (guess := nearest(option, defaults)) else ""
            raise BadInput(f"op {name}: `{field}` has {option!r}, which is not an argument of the reference{hint}")


def optimizer_op(
    name: str,
    kernel: Kernel,
    reference: ReferenceFactory | tuple[Any, Any],
    *,
    vary: Dimensions | None = None,
    matrices_only: bool = False,
    cases: Sequence[Case | Space] | Space | None = None,
    variants: Mapping[str, ReferenceFactory] | None = None,
    forms: Mapping[str, ReferenceFactory] | None = None,
    matmul_dtype: MatmulDtype = None,
    draws: ListDraws | Randomness | None = None,
    read_state: ReadState | None = None,
    state_flaws: StateFlaws | None = None,
    not_for_update: tuple[str, ...] = (),
    eval_params: EvalParams | None = None,
    group_keys: GroupKeys | None = None,
    quantized_state: QuantizedState | None = None,
    **fields: Any,
) -> OptimizerOp:
    """Declare an optimizer, and the reference that it must follow.

    Args:
        name: The op's name in reports.
        kernel: The optimizer's constructor, `kernel(params, **options)`.
        reference: A `torch.optim.Optimizer` class, whose arguments are the options. Or a function from the options to
            an optax GradientTransformation, or to any `(init, update)`. That function's arguments have the
            constructor's names, and defaults. With no options, the pair itself will do.
        vary: The other values to try, by option. By default a flag is flipped, and a float is halved or made 0.3.
        matrices_only: Give every parameter two axes.
        cases: Trainings to run in place of the generated ones. Each `draw` returns the fields of a `TrainingPlan`.
        variants: References for known mistakes, by what a report should say if one of them explains a failure.
        forms: References that pass too, where the algorithm leaves something open.
        matmul_dtype: The dtype in which the optimizer multiplies matrices by design, whatever the parameter's is.
            It may also be a function from the options to that dtype, or to None for the parameter's.
        draws: The random numbers that the optimizer draws. `draws(param, options)` lists a `Normal` or a `Uniform`
            for each tensor that one parameter draws in a step, in order. The reference's `update` then gets the
            optimizer's own values, as the tuple `draws`. A `Randomness` describes any other way of drawing.
        read_state: `read_state(optimizer, param)` gives the state's tensors under the names of the reference's, or
            None for an optimizer that it cannot read. Each is then judged, and each step restarts from them.
        state_flaws: A function from what `read_state` gave to a sentence for each property that the state lacks.
        not_for_update: The options that the reference's `update` does not read. They then cost no compiling.
        eval_params: `eval_params(state, param)` gives, from the reference's state, the value that the optimizer's
            `eval()` must give the parameter.
        group_keys: `group_keys(param)` gives the keys that a parameter's group must have, such as `use_muon`. Groups
            are split by them, and the reference gets those that it names.
        quantized_state: A `QuantizedState`, if the optimizer stores its state in 8 or 4 bits.
        fields: More fields of the op, such as `summary`, `plain` or `sharding`.

    Returns:
        An op for `verify`, `assert_matches` and `kerntwin run`.

    Raises:
        ValueError: If an option has no default, or an argument cannot apply.

    Example:
        >>> def reference(lr=1e-3, momentum=0.9):
        ...     return optax.sgd(lr, momentum)
        >>> SGD = compare.optimizer_op("sgd", torch.optim.SGD, reference)
        >>> compare.assert_matches(SGD)
    """
    for field in fields:
        if field == "rule" or field not in {known.name for known in dataclasses.fields(OptimizerOp)}:
            raise BadInput(f"op {name}: `{field}` cannot apply to an optimizer")
    if cases is not None and (vary or matrices_only):
        raise BadInput(f"op {name}: `vary` and `matrices_only` shape the generated cases, which `cases` replaces")
    if state_flaws and not read_state:
        raise BadInput(f"op {name}: `state_flaws` needs `read_state`, which gives it the state")
    if not (draws is None or callable(draws) or isinstance(draws, Randomness)):
        raise BadInput(f"op {name}: expected `draws` to be a function of (param, options), or a compare.Randomness")
    for field, function in (("eval_params", eval_params), ("group_keys", group_keys)):
        if not (function is None or callable(function)):
            raise BadInput(f"op {name}: expected `{field}` to be a function, got {function!r}")
    if not (quantized_state is None or isinstance(quantized_state, QuantizedState)):
        raise BadInput(f"op {name}: expected `quantized_state` to be a compare.QuantizedState, got {quantized_state!r}")

    factory = reference if callable(reference) else lambda: reference
    in_torch = is_torch_optimizer(factory)
    if any(is_torch_optimizer(other) != in_torch for other in (*(variants or {}).values(), *(forms or {}).values())):
        raise BadInput(f"op {name}: expected the reference, its `variants` and its `forms` all in torch or all in JAX")
    for field, given in (("draws", draws), ("read_state", read_state), ("eval_params", eval_params)):
        if in_torch and given is not None:
            raise BadInput(f"op {name}: `{field}` cannot apply to a reference that is a torch optimizer")
    defaults = torch_defaults(name, factory) if in_torch else _defaults_of(name, factory)
    not_for_update = as_names(not_for_update)
    _check_options(name, "vary", list(vary or {}), defaults)
    _check_options(name, "not_for_update", not_for_update, defaults)
    rule = UpdateRule(
        defaults=defaults,
        variants=variants or {},
        forms=forms or {},
        matmul_dtype=matmul_dtype,
        randomness=draws if draws is None or isinstance(draws, Randomness) else DrawnInOrder(draws),
        read_state=read_state,
        state_flaws=state_flaws,
        not_for_update=not_for_update,
        eval_params=eval_params,
        group_keys=group_keys,
        quantized_state=quantized_state,
    )
    if cases is None:
        by_parameter = group_keys(torch.zeros(2, 2)) if group_keys else {}
        if not isinstance(by_parameter, Mapping):
            raise BadInput(f"op {name}: expected `group_keys` to return a dict, got {by_parameter!r}")
        varied = {option: x for option, x in defaults.items() if option not in by_parameter}
        accepts = accepted_by(factory, defaults, dict(by_parameter)) if in_torch else lambda options: True
        cases = optimizer_space(varied, vary or {}, matrices_only, accepts)
        if not accepts({option: cases.usual[option] for option in varied}):
            usual = ", ".join(f"{option}={cases.usual[option]!r}" for option in varied)
            raise BadInput(
                f"op {name}: the reference raises when it is built with {usual}. "
                "`vary` sets the values of lr, and `group_keys` the keys that a group must have"
            )
    return OptimizerOp(name, kernel, factory, cases, rule=rule, **fields)  # type: ignore[arg-type]
