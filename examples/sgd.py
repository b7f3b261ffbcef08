"""An optimizer that kerntwin has never heard of. From this folder: `kerntwin run sgd:SGD`."""

import optax
import torch

import compare


def reference(
    lr: float = 1e-3, momentum: float = 0.9, weight_decay: float = 0.0, nesterov: bool = False
) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(lr, momentum, nesterov))


SGD = compare.optimizer_op("sgd", torch.optim.SGD, reference)
