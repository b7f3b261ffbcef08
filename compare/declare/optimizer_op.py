"""An op whose kernel is an optimizer's constructor."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from .base_op import BaseOp
from .case import Case
from .optimizer import Stepper, UpdateRule
from .sharding import Sharding

_FOR_FUNCTIONS_ONLY = ("window", "output_dtypes", "cotangents", "frozen", "precision")  # fields of a Case


@dataclass(frozen=True)
class OptimizerOp(BaseOp):
    """An optimizer under test, its reference, and the trainings to try it on. `optimizer_op` makes one."""

    _: KW_ONLY
    rule: Stepper | UpdateRule

    def check_case(self, case: Case) -> None:
        super().check_case(case)
        for name in _FOR_FUNCTIONS_ONLY:
            if getattr(case, name):
                raise self.wrong_declaration(f"`{name}` cannot apply to an optimizer", case)

    def default_shardings(self) -> Sequence[Sharding]:
        return [Sharding({"params": 0})]
