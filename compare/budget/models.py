"""Where the noise goes: at the points that a reference marks, or on its inputs and outputs if it marks none."""

import inspect
from typing import Protocol

from .noise import Noise
from .reference import Arrays, Reference


class RoundingModel(Protocol):
    def __call__(self, reference: Reference, arrays: Arrays, noise: Noise) -> Arrays:
        """The outputs, with one draw of noise wherever an honest kernel must round."""


def _marked(reference: Reference, arrays: Arrays, noise: Noise) -> Arrays:
    return reference.outputs(reference.kernel_form, arrays, marks=noise)


def _perturbed(reference: Reference, arrays: Arrays, noise: Noise) -> Arrays:
    """A kernel may round its inputs once more, and sum along any axis in fp32."""
    terms = max((n for x in arrays.values() for n in x.shape), default=1)
    rounded = {name: noise.stored(x, terms) if x.dtype == "float64" else x for name, x in arrays.items()}
    return {name: noise.stored(x) for name, x in reference.outputs(reference.kernel_form, rounded).items()}


def model_for(reference: Reference) -> RoundingModel:
    return _marked if "marks" in inspect.signature(reference.kernel_form).parameters else _perturbed
