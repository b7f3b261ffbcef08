"""Other people's KDA kernels, as kernels for `kerntwin search kda_chunk --kernel benchmarks.foreign_kda:NAME`.

docs/measurements.md has the command, and what it finds.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from compare import Peer
from compare.ops.kda import peers

from .foreign import with_first_configs

FUSED = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")


def fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: object) -> tuple[Tensor, Tensor | None]:
    from fla.ops.kda import chunk_kda

    return with_first_configs(chunk_kda, q=q, k=k, v=v, g=g, beta=beta, **options)


def prefill(
    peer: Peer,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    state_v_first: bool = False,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Call a peer as the benchmark does: with dense tensors, V first in the state, and no tokens after the last."""
    fused = all(options.get(name) for name in FUSED) and {"A_log", "dt_bias"} <= options.keys()
    plain = options.get("lower_bound") == -5 and not options.keys() & {"scale", "allow_neg_eigval"}
    if not (fused and plain and q.dtype == torch.bfloat16 and q.shape == v.shape and q.shape[3] == 128):
        raise NotImplementedError("it takes bf16, heads of 128, every activation fused, and a gate bounded at -5")

    def turned(state: Tensor) -> Tensor:
        return state if state_v_first else state.mT

    bounds = options.get("cu_seqlens")
    sequences, T = (len(q), q.shape[1]) if bounds is None else (len(bounds) - 1, int(bounds[-1]))
    if initial_state is None:
        initial_state = q.new_zeros((sequences, q.shape[2], 128, 128), dtype=torch.float32)
    tokens = [x[:, :T].clone(memory_format=torch.contiguous_format) for x in (q, k, v, g, beta)]
    options |= {name: options[name].contiguous().clone() for name in ("A_log", "dt_bias")}
    (kernel,) = peer.settings(options | {"q": tokens[0]}).values()
    start = turned(initial_state).clone(memory_format=torch.contiguous_format)
    o, final = kernel(*tokens, initial_state=start, **options)
    return torch.nn.functional.pad(o, (0, 0, 0, 0, 0, q.shape[1] - T)), turned(final) if output_final_state else None


flashkda = functools.partial(prefill, peers.FLASHKDA)
cudnn = functools.partial(prefill, peers.CUDNN)
