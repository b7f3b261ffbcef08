"""Other people's KDA kernels, as kernels for `kerntwin search kda_chunk --kernel benchmarks.foreign_kda:NAME`.

docs/measurements.md has the command, and what it finds.
"""

import functools

import torch

from compare.ops.kda import peers

from .foreign import FirstConfigs

FUSED = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")


def fla(q, k, v, g, beta, **options):
    from fla.ops.kda import chunk_kda

    tensors = {name: x for name in ("A_log", "dt_bias", "initial_state") if (x := options.get(name)) is not None}

    def call(*leaves):
        return chunk_kda(*leaves[:5], **options | dict(zip(tensors, leaves[5:], strict=True)))

    return (*FirstConfigs.apply(call, q, k, v, g, beta, *tensors.values()), None)[:2]


def prefill(peer, q, k, v, g, beta, initial_state=None, state_v_first=False, output_final_state=False, **options):
    """The benchmark's call, with dense tensors, a state that has V first, and no tokens after the last sequence."""
    fused = all(options.get(name) for name in FUSED) and {"A_log", "dt_bias"} <= options.keys()
    plain = options.get("lower_bound") == -5 and not options.keys() & {"scale", "allow_neg_eigval"}
    if not (fused and plain and q.dtype == torch.bfloat16 and q.shape == v.shape and q.shape[3] == 128):
        raise NotImplementedError("it takes bf16, heads of 128, every activation fused, and a gate bounded at -5")
    bounds, turned = options.get("cu_seqlens"), (lambda x: x) if state_v_first else (lambda x: x.mT)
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
