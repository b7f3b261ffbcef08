"""The ops `adamw`, `lion`, `muon` and `adafactor`, each with the mistakes that a report can name."""

from functools import partial

import torch

from jax_ref.optimizers import adafactor, adamw, lion, muon

from ...declare import optimizer_op
from ...declare.optimizer import ReferenceFactory
from . import plain

_DECAYS = {
    "coupled": "its weight decay is coupled: it is added to the gradient",
    "unscaled": "its weight decay is not multiplied by lr",
    "after": "it decays the parameter after the update, not before",
}


def _variants(reference: ReferenceFactory, sentences: dict[str, str]) -> dict[str, ReferenceFactory]:
    """Pair each sentence with the reference's `variant` that it describes, and add the wrong ways to decay."""
    variants = {sentence: partial(reference, variant=variant) for variant, sentence in sentences.items()}
    return {**variants, **{sentence: partial(reference, decay=decay) for decay, sentence in _DECAYS.items()}}


ADAMW = optimizer_op(
    "adamw",
    torch.optim.AdamW,
    adamw,
    summary="AdamW(params, lr, betas, eps, weight_decay, amsgrad, maximize), as torch's",
    vary={"betas": [(0.5, 0.7)], "eps": [0.1], "weight_decay": [0.5, 0.0]},
    variants=_variants(
        adamw,
        {
            "eps inside": "it has epsilon inside the root",
            "eps floor": "it takes the larger of the root and epsilon, not their sum",
            "eps before": "it adds epsilon before the bias correction, as TensorFlow does",
            "uncorrected": "it has no bias correction",
            "mu uncorrected": "it has no bias correction of the first moment",
            "nu uncorrected": "it has no bias correction of the second moment",
            "late": "its bias correction counts one step too many",
            "folded": "it folds the bias correction into the betas, which differs once they change",
            "maximum after": "its amsgrad takes the maximum after the bias correction, as optax does",
        },
    ),
    plain=plain.AdamW,
)
LION = optimizer_op(
    "lion",
    plain.EagerLion,
    lion,
    summary="Lion(params, lr, betas, weight_decay)",
    vary={"betas": [(0.5, 0.7)], "weight_decay": [0.5]},
    variants=_variants(
        lion,
        {
            "swapped": "its two betas are swapped",
            "momentum first": "it updates the momentum before it takes the sign",
            "first beta": "it uses the first beta for the momentum too",
        },
    ),
    plain=plain.Lion,
)
MUON = optimizer_op(
    "muon",
    torch.optim.Muon,
    muon,
    summary="Muon(params, lr, weight_decay, momentum, nesterov, ns_steps, adjust_lr_fn, ...), as torch's",
    vary={
        "weight_decay": [2.0],
        "momentum": [0.5],
        "ns_coefficients": [(2.0, -1.5, 0.5)],
        "eps": [300.0],
        "ns_steps": [2],
        "adjust_lr_fn": ["match_rms_adamw"],
    },
    variants=_variants(
        muon,
        {
            "unadjusted": "it does not adjust lr to the matrix's shape",
            "transposed": "it adjusts lr by the transposed shape",
            "adjusted decay": "its weight decay uses the adjusted lr",
        },
    ),
    forms={
        "the momentum is a sum": partial(muon, summed=True),
        "eps is added to the norm": partial(muon, eps_added=True),
        "the momentum is a sum, and eps is added to the norm": partial(muon, summed=True, eps_added=True),
    },
    matmul_dtype=torch.bfloat16,
    matrices_only=True,
    plain=plain.Muon,
)
ADAFACTOR = optimizer_op(
    "adafactor",
    torch.optim.Adafactor,
    adafactor,
    summary="Adafactor(params, lr, beta2_decay, eps, d, weight_decay, maximize), as torch's",
    vary={"beta2_decay": [-0.3], "eps": [(0.3, 0.2)], "d": [1.3], "weight_decay": [0.5]},
    variants=_variants(
        adafactor,
        {
            "unclipped": "it does not clip the update",
            "absolute": "it does not scale the update by the parameter's RMS",
            "uncapped": "it does not cap lr at 1 / sqrt(t)",
        },
    ),
    forms={"the factors are sums, not means": partial(adafactor, summed=True)},
    plain=plain.Adafactor,
)
