"""Where a DTensor parameter's state lies: the momentum as the parameter does, and each factor cut by rows.

The bounds L are plain numbers that every rank has. So the state has one form at every world size.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...meshes import as_dtensor, is_dtensor, own_region, region


def check_parameter(p: Any, position: int) -> None:
    if any(placement.is_partial() for placement in p.placements):
        raise TypeError(f"parameter {position}: expected Shard or Replicate placements, got {p.placements}")
    if not is_dtensor(p.grad) or p.grad.device_mesh != p.device_mesh:
        raise TypeError(f"parameter {position}: expected its gradient to be a DTensor on the same mesh")
    try:
        own_region(p), own_region(p.grad)
    except (TypeError, ValueError) as error:
        raise type(error)(f"parameter {position}: {error}") from None


def check_placed(p: Any, saved: Mapping[str, Any], position: int) -> None:
    for name, x in saved.items():
        if is_dtensor(x) and not (is_dtensor(p) and x.device_mesh == p.device_mesh):
            raise ValueError(
                f"state_dict: {name} of parameter {position} is a DTensor on a mesh that the parameter is not on. "
                "Load it through torch.distributed.checkpoint, or save it with full_state_dict=True."
            )


def placed(p: Any, name: str, x: Any) -> Any:
    """An entry of p's state as it is kept. `x` is the whole of it, or a DTensor."""
    if not (is_dtensor(p) and isinstance(x, Tensor)) or name.startswith("L"):
        return x
    from torch.distributed.tensor import Replicate, Shard

    mesh = p.device_mesh
    wanted = p.placements if name == "momentum" else (Shard(0) if x.ndim else Replicate(),) * mesh.ndim
    if is_dtensor(x):
        return x if x.placements == wanted else x.redistribute(placements=wanted)  # type: ignore[attr-defined]
    part = x[region(x.shape, wanted, mesh.shape, mesh.get_coordinate())]
    return as_dtensor(part.new_empty(part.shape).copy_(part), mesh, wanted, x.shape)
