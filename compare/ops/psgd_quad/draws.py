"""Learning the random numbers of a PSGD-QUAD optimizer: ours from its seed, and anyone else's from what it drew."""

import torch
from torch import Tensor

from jax_ref import PSGDDraws
from jax_ref.psgd_quad import factor_shapes
from torch_impl import PSGDQuad
from torch_impl.psgd_quad import draws as ours

from ...declare import Draw
from ...declare.randomness import Randomness, TakenStep
from ..naming import FP32


def _update_probability(step: TakenStep) -> float:
    return float(step.options[0]["preconditioner_update_probability"])


def _probe_shapes(step: TakenStep, index: int) -> list[tuple[int, int] | None]:
    """The shape of the probe for each factor of one parameter. A diagonal factor has none."""
    options = step.options[index]
    limits = options["preconditioner_max_size"], options["preconditioner_max_skew"]
    shapes = factor_shapes(step.params[index].shape, *limits)
    return [(ours.PROBE_ROWS, shape[0]) if len(shape) == 2 else None for shape in shapes]


def _from_our_seed(step: TakenStep) -> list[PSGDDraws]:
    """Draw again, with the device function that the optimizer's kernels call."""
    seed = step.optimizer.param_groups[0]["seed"]
    update = ours.update_coin(seed, step.number, _update_probability(step))
    draws = []
    for position, param in enumerate(step.params):
        key = ours.Key(seed, step.number, torch.tensor([position], dtype=torch.int32, device=param.device))
        shapes = enumerate(_probe_shapes(step, position))
        probes = tuple(ours.probe(key, axis, shape[1])[0] if shape else None for axis, shape in shapes)
        noise = ours.noise(key, (param.numel(),))[0]
        draws.append(_as_draws(update, ours.balance_coin(seed, step.number, position), noise, probes))
    return draws


def _as_draws(update: bool, balance: bool, noise: Tensor, probes: tuple[Tensor | None, ...]) -> PSGDDraws:
    """The judge converts the tensors to arrays before the reference gets them."""
    return PSGDDraws(update, balance, noise, probes)  # type: ignore[arg-type]


def _in_upstreams_order(step: TakenStep, coins: list[float], normals: list[Tensor]) -> list[PSGDDraws | None] | None:
    """Read one coin, and then for each parameter its noise, its probes and its coin. None if they do not fit that."""
    stepped = [index for index, has_gradient in enumerate(step.stepped) if has_gradient]
    # An update that its coin forbade is a fault to be caught, not a draw to be followed.
    update_coin = 0.0 if len(coins) in (0, len(stepped)) else coins[0]
    update = update_coin < _update_probability(step)
    balance_coins = coins[len(coins) - len(stepped) :] if len(coins) >= len(stepped) else [1.0] * len(stepped)
    queue = iter(normals)
    draws: list[PSGDDraws | None] = [None] * len(step.params)
    for index, coin in zip(stepped, balance_coins, strict=True):
        noise, probes = next(queue, None), []
        if noise is None or noise.numel() != step.params[index].numel():
            return None
        for shape in _probe_shapes(step, index):
            probe = next(queue, None) if shape else None
            if shape and (probe is None or probe.shape != shape):
                return None
            probes.append(probe)
        draws[index] = _as_draws(update, coin < ours.BALANCE_PROBABILITY, noise.flatten(), tuple(probes))
    return draws if next(queue, None) is None else None


class PSGDRandomness(Randomness):
    """The noise only damps the fit and the probes only estimate a norm, so any draws give much the same updates."""

    incidental = True

    def matched(self, step: TakenStep) -> list[PSGDDraws] | list[PSGDDraws | None] | None:
        if isinstance(step.optimizer, PSGDQuad):
            return _from_our_seed(step)
        coins = [float(x) for distribution, x in step.recorded if distribution == "uniform" and x.numel() == 1]
        normals = [x for distribution, x in step.recorded if distribution == "normal"]
        if normals:
            return _in_upstreams_order(step, coins, normals)
        if (coins[0] if coins else 0.0) < _update_probability(step):
            return None  # It should have fitted its factors, so it must have drawn in a way that was not recorded.
        unused = self.independent(step, Draw(0, "unused", FP32, str(step.params[0].device)))
        return [draws._replace(update=False) for draws in unused]

    def independent(self, step: TakenStep, draw: Draw) -> list[PSGDDraws]:
        """These never balance. Balancing leaves the updates as they are, and only updates are judged on such draws."""
        update = float(draw.uniform(dtype=FP32)) < _update_probability(step)
        draws = []
        for index, param in enumerate(step.params):
            probes = tuple(draw.normal(*shape, dtype=FP32) if shape else None for shape in _probe_shapes(step, index))
            draws.append(_as_draws(update, False, draw.normal(param.numel(), dtype=FP32), probes))
        return draws
