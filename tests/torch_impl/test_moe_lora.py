import dataclasses
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from helpers import one_case, relative_error, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks

import compare
import jax_ref
from compare.ops.moe_lora import WEIGHTS, MoeInputs
from torch_impl import moe_lora, shard_moe_lora
from torch_impl.launch import on_device_of
from torch_impl.moe_lora import route
from torch_impl.moe_lora.factors import readable
from torch_impl.plan import plan_for

SMALL = MoeInputs(T=9, E=3, H=24, I=40, k=2, r=3, routing="hostile")


@pytest.mark.slow
@settings(max_examples=2, deadline=None, derandomize=True)
@given(
    sizes=st.builds(
        MoeInputs,
        T=st.integers(5, 70),
        E=st.integers(3, 6),
        H=st.integers(8, 150),
        I=st.integers(8, 90),
        k=st.integers(1, 3),
        r=st.tuples(*[st.sampled_from([7, 0, 1, 33, 128])] * 3),
        fp32_adapters=st.booleans(),
        routing=st.sampled_from(["top-k", "hostile", "last"]),
        shard=st.booleans(),
    ),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_small_problem_passes_the_gate(sizes, dtype):
    assert compare.verify(one_case("moe_lora", sizes, dtype)).ok


def test_no_tokens(draw):
    assert moe_lora(**dataclasses.replace(SMALL, T=0, routing="top-k")(draw())).shape == (0, 24)


def test_skipped_ids_and_idle_experts_contribute_exactly_zero(draw):
    x = SMALL(draw())
    x["expert_ids"] = x["expert_ids"].long()
    x["expert_ids"][0] = torch.tensor([2**32, 3])  # 2^32 would be expert 0 if it were cut to 32 bits
    expected = moe_lora(**x)
    x["weights"][(x["expert_ids"] < 0) | (x["expert_ids"] >= 3)] = torch.nan
    for name in WEIGHTS:
        x[name][1] = torch.nan
    assert not expected[:2].any()
    assert torch.equal(moe_lora(**x), expected)


def test_each_weight_changed_in_place_is_seen_by_the_next_call(draw):
    x = SMALL(draw())
    for name in WEIGHTS:
        moe_lora(**x)
        x[name].data.mul_(-0.5)
        assert relative_error(moe_lora(**x), jax_ref.moe_lora(**to_numpy(x))) < 2e-6


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    T=st.integers(1, 300),
    k=st.integers(1, 3),
    E=st.integers(1, 70),
    height=st.sampled_from([16, 64]),
    seed=st.integers(0, 9),
)
def test_routing_is_a_stable_sort_and_its_tiles_cover_each_place_once(device, T, k, E, height, seed):
    draw = compare.Draw(seed, "", torch.float32, device)
    ids, weights = draw.integers(T, k, low=-2, high=E + 2), draw.normal(T, k)
    with on_device_of(weights), mock.patch.object(route, "_MOST_SPANS", 3):
        planned = plan_for(lambda x, _: route.route(x[1], x[0], E, height), [weights, ids], None, once=True)
        found = route.Routing(*planned.run([weights, ids]))
    order = [pair for e in range(E) for pair in (ids.flatten() == e).nonzero().flatten().tolist()]
    assert found.pairs[: len(order)].tolist() == order
    assert found.tokens[: len(order)].tolist() == [pair // k for pair in order]
    assert torch.equal(found.weights[: len(order)], weights.flatten()[order])
    tiles = found.tiles[: found.tiles_used].tolist()
    covered = [(e, place) for e, start, end in tiles for place in range(start, end)[:height]]
    assert covered == [(e, place) for e, span in enumerate(found.bounds.tolist()) for place in range(*span)]
    assert [e for e, _ in covered] == ids.flatten()[order].tolist()


@triton.jit
def _list_tiles_in_bands(routing, out, ACROSS: tl.constexpr):
    spare, expert, start, _end, column = route.locate_in_bands(routing, 2, ACROSS)
    if not spare:
        p = out + 3 * tl.program_id(0)
        tl.store(p, expert)
        tl.store(p + 1, start)
        tl.store(p + 2, column)


def test_the_bands_take_each_tile_once_and_go_down_before_across(device):
    ids = torch.tensor([0] * 3 + [2] * 69, device=device)[:, None]
    weights, across = torch.ones(ids.shape, device=device), 3
    with on_device_of(weights):
        planned = plan_for(lambda x, _: route.route(x[1], x[0], 3, 2), [weights, ids], None, once=True)
        routing = route.Routing(*planned.run([weights, ids]))
        out = torch.full((len(routing.tiles) * across, 3), -1, device=device)
        _list_tiles_in_bands[(len(out),)](routing, out, across)
    bands = [(0, range(0, 3, 2)), (2, range(3, 27, 2)), (2, range(27, 51, 2)), (2, range(51, 72, 2))]
    expected = [[expert, start, column] for expert, starts in bands for column in range(across) for start in starts]
    assert out[out[:, 0] >= 0].tolist() == expected and routing.tickets.item() == 0


def test_opcheck_compile_and_autocast(draw, device):
    x = SMALL(draw())
    assert set(torch.library.opcheck(torch.ops.kerntwin.moe_lora, tuple(x.values())).values()) == {"SUCCESS"}
    compiled = torch.compile(moe_lora, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for inputs in (x, dataclasses.replace(SMALL, T=14)(draw())):
        assert torch.equal(compiled(**inputs), moe_lora(**inputs))
    with torch.autocast(device, torch.bfloat16):
        narrow = moe_lora(**x)
    assert torch.equal(narrow, moe_lora(**x | {name: x[name].bfloat16() for name in ("input_data", *WEIGHTS)}))


def test_it_never_waits_for_the_gpu_and_a_cuda_graph_follows_new_routing(draw, no_sync):
    x, other = SMALL(draw(torch.bfloat16)), SMALL(draw(torch.bfloat16, seed=1))
    with no_sync():
        expected = moe_lora(**other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moe_lora(**x)
    for name in list(x)[:-1]:
        x[name].copy_(other[name])
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("expert_ids", torch.Tensor.float, "expected dtype torch.int32 or torch.int64, got torch.float32"),
        ("weights", lambda x: x[:, :1], r"expected shape \[T=9, k=2\], got \[9, 1\]"),
        ("down_proj", lambda x: x.mT, r"expected shape \[E=3, H=24, I=40\], got \[3, 40, 24\]"),
        ("up_lora_b", torch.Tensor.half, "expected dtype torch.float32, got torch.float16"),
        ("up_lora_b", lambda x: None, r"expected a tensor \[E, I, r\], got NoneType"),
        ("down_lora_b", lambda x: x[..., :2], r"expected shape \[E=3, H=24, r=3\], got \[3, 24, 2\]"),
        ("lora_alpha", lambda x: (x, x), "expected one number, or three for gate, up and down, got 2"),
        ("lora_alpha", lambda x: (x, torch.inf, x), "expected a finite number, got inf"),
        ("lora_alpha", lambda x: 1e39, "expected a finite number, got 1e"),
        ("lora_alpha", torch.tensor, "expected a number, got a tensor"),
        ("lora_alpha", lambda x: (x, x, torch.tensor(x, requires_grad=True)), "expected a number, got a tensor"),
        ("gate_proj", lambda x: x.to("meta"), "expected device"),
        ("lora_alpha", lambda x: None, "expected a number, got NoneType"),
    ],
)
def test_a_wrong_argument_is_named(draw, name, change, message):
    x = SMALL(draw())
    with pytest.raises((ValueError, TypeError), match=f"{name}: {message}"):
        moe_lora(**x | {name: change(x[name])})


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_the_ranks_outputs_sum_to_the_unsharded_reference(draw, ranks):
    x = SMALL(draw())
    total = sum(moe_lora(**shard_moe_lora(x, rank, ranks)) for rank in range(ranks))
    assert relative_error(total, jax_ref.moe_lora(**to_numpy(x))) < 2e-6


def test_an_intermediate_size_that_does_not_divide_is_a_clear_error(draw):
    with pytest.raises(ValueError, match="divisor of the intermediate size I=40, got 3"):
        shard_moe_lora(SMALL(draw()), 0, 3)


def _tensor_parallel(x):
    y = moe_lora(**shard_moe_lora(x, torch.distributed.get_rank(), 2)).cpu()
    torch.distributed.all_reduce(y)
    return y


@pytest.mark.slow
def test_two_processes_sum_to_the_unsharded_reference(draw):
    x = SMALL(draw())
    for y in on_ranks(2, _tensor_parallel, x):
        assert relative_error(y, jax_ref.moe_lora(**to_numpy(x))) < 2e-6


@pytest.mark.parametrize("shape", [(3, 5, 2), (70, 43, 3), (128, 16, 8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_factor_in_pefts_layout_is_copied_with_the_experts_first(shape, dtype, draw):
    experts, height, width = shape
    factor = draw().normal(height + 1, width, experts)[1:].permute(2, 0, 1)
    (copy,) = plan_for(lambda buffers, _: [readable(buffers[0], dtype)], [factor], None, once=True).run([factor])
    assert copy.is_contiguous() and torch.equal(copy, factor.to(dtype))
