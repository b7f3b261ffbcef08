import contextlib
import dataclasses
import itertools
import random
import shutil
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from emulator import emulating
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks, refusal
from torch.utils.checkpoint import checkpoint

import compare
from compare.ops.kda.inputs import KdaInputs
from torch_impl import build_cp_context, chunk_kda, nvrtc
from torch_impl.kda.compose import compose
from torch_impl.kda.context import part_of

TOKENS = ("q", "k", "v", "g", "beta")


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 6), st.integers(1, 5), st.data())
def test_a_ranks_view_of_the_pack_is_what_its_tokens_say(ranks, part, data):
    bounds = [0, *sorted(data.draw(st.lists(st.integers(0, ranks * part), max_size=6))), ranks * part]
    sequence = [i for i, (start, end) in enumerate(itertools.pairwise(bounds)) for _ in range(start, end)]
    held = [sequence[rank * part : (rank + 1) * part] for rank in range(ranks)]
    for rank, own in enumerate(held):
        assert part_of(bounds, rank, ranks) == (
            [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(own))],
            sum(own[0] in other for other in held[:rank]),
            sum(own[-1] in other for other in held[rank + 1 :]),
            sequence[: rank * part].count(own[0]),
        )


@pytest.mark.parametrize(
    ("K", "V", "path"), [(1, 1, range(3)), (70, 130, range(4, 0, -1)), (128, 24, range(1, 3)), (16, 16, range(2, 3))]
)
def test_maps_compose_with_the_accuracy_of_fp32_and_no_other_is_read(device, K, V, path):
    maps = torch.randn(5, 2, K, V + K, generator=torch.Generator().manual_seed(0)).to(device)
    maps[[rank for rank in range(5) if rank not in path]] = torch.nan
    maps[path[0], ..., V:] = torch.nan  # The first M meets a zero state.
    expected = maps[path[0], ..., :V].double()
    for both in maps[list(path[1:])].double():
        expected = both[..., :V] + both[..., V:] @ expected
    assert relative_error(compose(maps, path), expected) < 2e-6


def _inputs(bounds, device):
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    draw = compare.Draw(0, str(bounds), torch.float32, device)
    return KdaInputs("bend", bounds[-1], 1, 16, 8, lengths=lengths, state=False)(draw), draw.normal(1, bounds[-1], 1, 8)


def _both_ways(inputs, do, kda=chunk_kda):
    leaves = {name: inputs[name].detach().requires_grad_() for name in (*TOKENS, "dt_bias")}
    o, _ = kda(**inputs | leaves)
    return [o.detach(), *torch.autograd.grad(o, list(leaves.values()), do)]


def _own_part(bounds, device, group=None, kda=chunk_kda):
    (inputs, do), rank, ranks = _inputs(bounds, device), dist.get_rank(group), dist.get_world_size(group)
    inputs |= {name: inputs[name].chunk(ranks, 1)[rank] for name in TOKENS}
    context = build_cp_context(inputs.pop("cu_seqlens").to(device), group)
    return _both_ways(inputs | {"cp_context": context}, do.chunk(ranks, 1)[rank], kda)


def _check(parts, bounds, device):
    inputs, do = _inputs(bounds, device)
    *whole, d_bias = _both_ways(inputs | {"cu_seqlens": inputs["cu_seqlens"].to(device)}, do)
    for i, truth in enumerate(whole):
        assert relative_error(torch.cat([part[i] for part in parts], 1), truth) < 1e-5, (bounds, i)
    assert relative_error(sum(part[-1] for part in parts), d_bias) < 1e-5


def _on_four(packs, device):
    sent = []
    with mock.patch.object(dist, "all_gather", side_effect=dist.all_gather) as gather:
        found = [_own_part(bounds, device) for bounds in packs]
        sent = [call.args[1].numel() for call in gather.call_args_list]
    odd_or_even = dist.init_device_mesh(device, (2, 2)).get_group(0)
    recomputed = _own_part([0, 7, 10], device, odd_or_even, lambda **x: checkpoint(chunk_kda, use_reentrant=False, **x))

    inputs, _ = _inputs([0, 2], device)
    inputs["cp_context"] = build_cp_context(torch.tensor([0, 8]))
    state = torch.zeros(1, 1, 16, 8, device=device)
    return found, sent, recomputed, [
        refusal(build_cp_context, torch.tensor([0, 9])),
        refusal(build_cp_context, torch.tensor([0, 9, 8])),
        refusal(chunk_kda, **inputs | {"cp_context": build_cp_context(torch.tensor([0, 12]))}),
        refusal(chunk_kda, **inputs, initial_state=state),
        refusal(chunk_kda, **inputs, output_final_state=True),
    ]  # fmt: skip


def test_any_pack_on_four_ranks_and_on_a_subgroup_gives_the_unsharded_result(device):
    packs = [[0, 4], [0, 140], [0, *sorted(random.Random(0).choices(range(13), k=3)), 12]]
    found, sent, recomputed, refusals = zip(*on_ranks(4, _on_four, packs, device), strict=True)
    for i, bounds in enumerate(packs):
        _check([each[i] for each in found], bounds, device)
    _check(recomputed[1::2], [0, 7, 10], device)
    assert set(map(tuple, sent)) == {(16 * (8 + 16),) * 6}  # one map each way, whatever the length
    expected = ["multiple of the 4 ranks, got 9", "never decrease", "B=1, T=3", "initial_state", "output_final_state"]
    assert all(words in said for each in refusals for words, said in zip(expected, each, strict=True)), refusals


def _padded(context, form):
    """As fla-core's context is for CUDA graphs. In the last form, only what lies on the device is current."""
    bounds = context.cu_seqlens_cpu.repeat_interleave(3)
    fields = {field.name: getattr(context, field.name) for field in dataclasses.fields(context)}
    fields["cu_seqlens"] = bounds.to(context.cu_seqlens.device)
    if form == "both":
        fields["cu_seqlens_cpu"] = bounds
    if form == "stale":
        for name in ("pre_num_ranks", "post_num_ranks"):
            fields |= {f"{name}_dev": fields["cu_seqlens"].new_tensor(fields[name]), name: 0}
        fields["cu_seqlens_cpu"] = torch.zeros_like(bounds)
    return types.SimpleNamespace(**fields)


def _with_padded_contexts(bounds, device):
    def kda(form):
        return lambda cp_context, **x: chunk_kda(**x, cp_context=_padded(cp_context, form))

    return [_own_part(bounds, device, kda=kda(form)) for form in ("both", "device", "stale")]


def test_empty_sequences_anywhere_in_a_context_change_nothing(device):
    for parts in zip(*on_ranks(3, _with_padded_contexts, [0, 2, 11, 12], device), strict=True):
        _check(parts, [0, 2, 11, 12], device)


@pytest.mark.slow
def test_the_context_has_the_values_of_fla_cores():
    theirs, bounds = pytest.importorskip("fla.ops.cp"), torch.tensor([0, 3, 4, 13, 16])
    for rank in range(4):
        with mock.patch.multiple(
            dist, get_rank=lambda group, r=rank: r, get_world_size=lambda group: 4, is_initialized=lambda: True
        ):
            ours, expected = (build(bounds, object(), 4) for build in (build_cp_context, theirs.build_cp_context))
        assert ours.cu_seqlens.tolist() == expected.cu_seqlens.tolist()
        for name in ("pre_num_ranks", "post_num_ranks", "is_first_rank", "is_last_rank", "pre_num_conv_tokens"):
            assert getattr(ours, name) == getattr(expected, name), (rank, name)


def test_without_a_process_group_it_says_what_to_call():
    with pytest.raises(RuntimeError, match="init_process_group"):
        build_cp_context(torch.tensor([0, 4]))


def _compiled(device):
    return _own_part([0, 7, 10], device, kda=torch.compile(lambda **x: chunk_kda(**x), backend="aot_eager"))


@pytest.mark.slow
def test_it_runs_inside_compiled_code(device):
    _check(on_ranks(2, _compiled, device), [0, 7, 10], device)


def _with_hoppers_kernels(device, sharded):
    draw = compare.Draw(0, "hopper", torch.bfloat16, device)
    inputs, do = (
        KdaInputs("bend", 210, 1, 128, 128, lengths=(3, 200, 7), state=False)(draw),
        draw.normal(1, 210, 1, 128),
    )
    bounds = inputs.pop("cu_seqlens").to(device)
    if sharded:
        inputs |= {name: inputs[name].chunk(3, 1)[dist.get_rank()] for name in TOKENS}
        inputs["cp_context"], do = build_cp_context(bounds), do.chunk(3, 1)[dist.get_rank()]
    with emulating() if device == "cpu" else contextlib.nullcontext():
        with mock.patch.object(nvrtc, "launch", wraps=nvrtc.launch) as spy:
            return _both_ways(inputs | {"cu_seqlens": bounds}, do), spy.call_count


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ to build the emulator")
def test_the_cuda_kernels_take_part(device):
    whole, launches = _with_hoppers_kernels(device, False)
    parts, counts = zip(*on_ranks(3, _with_hoppers_kernels, device, True), strict=True)
    assert counts == (launches,) * 3
    for i, truth in enumerate(whole[:-1]):
        assert relative_error(torch.cat([part[i] for part in parts], 1), truth) < 0.01
