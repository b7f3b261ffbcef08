"""One case of an optimizer while it is checked."""

import functools

from ...op import Course, Stepper
from ..trial import Trial


class OptimizerTrial(Trial):
    @property
    def stepper(self) -> Stepper:
        assert self.op.stepper is not None
        return self.op.stepper

    @functools.cached_property
    def course(self) -> Course:
        inputs = self.inputs
        try:
            return Course(**inputs)
        except TypeError as error:
            raise self.refuse(f"expected `draw` to return the fields of a compare.op.Course: {error}") from error
