"""Decisions that all ranks must take alike, or some would wait for the others for ever."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...meshes import by_mesh
from ..collectives import Members


def _largest(numbers: Sequence[int], mesh: Any) -> list[int]:
    found = torch.tensor(numbers, dtype=torch.int64, device=mesh.device_type)
    Members(mesh).all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()


def _shared_error(error: Exception | None, facts: dict[int, str], mesh: Any) -> Exception | None:
    digest = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest(), "little")
    refused, highest, lowest = _largest([error is not None, digest, -digest], mesh)
    if not refused and highest == -lowest:
        return None
    said = Members(mesh).all_gather_object((dist.get_rank(), error, facts))
    for rank, theirs, _ in said:
        if theirs is not None:
            return error or type(theirs)(f"{theirs} (on rank {rank})")
    first, _, expected = said[0]
    rank, got = next((rank, theirs) for rank, _, theirs in said if theirs != expected)
    position = min(i for i in expected | got if expected.get(i) != got.get(i))
    return ValueError(
        f"parameter {position}: expected the ranks to step it alike, but rank {first} has "
        f"{expected.get(position, 'no gradient')}, and rank {rank} has {got.get(position, 'no gradient')}"
    )


@contextlib.contextmanager
def agreeing(params: Sequence[Tensor]) -> Iterator[dict[int, str]]:
    """If the block refuses on one rank, it raises on all. So it does if the facts that it notes differ."""
    facts: dict[int, str] = {}
    error: Exception | None = None
    try:
        yield facts
    except (TypeError, ValueError, RuntimeError, KeyError) as refusal:
        error = refusal
    for mesh, positions in by_mesh(params).items():
        error = _shared_error(error, {i: facts[i] for i in positions if i in facts}, mesh)
    if error:
        raise error


def anywhere(holds: bool, params: Sequence[Tensor]) -> bool:
    """Whether it holds on any rank that shares one of these parameters."""
    for mesh in by_mesh(params):
        holds = bool(_largest([holds], mesh)[0])
    return holds
