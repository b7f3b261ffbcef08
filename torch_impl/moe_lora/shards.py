"""Tensor parallelism: each rank holds a slice of the intermediate axis I, and the ranks' outputs are summed."""

from collections.abc import Mapping

from torch import Tensor

from .validate import WEIGHT_AXES, check_weights


def shard_moe_lora(tensors: Mapping[str, Tensor], rank: int, world_size: int) -> dict[str, Tensor]:
    """Cut out one rank's share of the weights of `moe_lora`, for tensor parallelism.

    Args:
        tensors: The nine weights, by their names in `moe_lora`. Other entries pass through.
        rank: Whose share to cut out.
        world_size: The number of ranks, which must divide the intermediate size I.

    Returns:
        The same entries, with a view in place of each weight that has the axis I. `moe_lora` reads views in place.
        Clone them to let the full weights go.

    Example:
        >>> y = torch_impl.moe_lora(**torch_impl.shard_moe_lora(arguments, rank, world_size))
        >>> torch.distributed.all_reduce(y)
    """
    if world_size < 1 or not 0 <= rank < world_size:
        raise ValueError(f"rank: expected 0 <= rank < world_size, got rank {rank} and world_size {world_size}")
    n: dict[str, int] = {}
    check_weights(tensors, n, None)
    width, rest = divmod(n["I"], world_size)
    if rest:
        raise ValueError(f"world_size: expected a divisor of the intermediate size I={n['I']}, got {world_size}")
    split = {name: axes.index("I") for name, axes in WEIGHT_AXES.items() if "I" in axes and tensors[name] is not None}
    return {name: x.narrow(split[name], rank * width, width) if name in split else x for name, x in tensors.items()}
