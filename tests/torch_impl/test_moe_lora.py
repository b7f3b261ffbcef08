import dataclasses

import pytest
import torch
from helpers import one_case, python, relative_error, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import compare
import jax_ref
from compare.ops.moe_lora import WEIGHTS, MoeInputs
from torch_impl import moe_lora, shard_moe_lora

SMALL = MoeInputs(T=9, E=3, H=24, I=40, k=2, r=3, routing="hostile")


@settings(max_examples=5, deadline=None, derandomize=True)
@given(
    sizes=st.builds(
        MoeInputs,
        T=st.integers(5, 70),
        E=st.integers(3, 6),
        H=st.integers(8, 150),
        I=st.integers(8, 90),
        k=st.integers(1, 3),
        r=st.sampled_from([1, 7, 33, 128]),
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


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_is_a_clear_error(draw, compiled):
    x = SMALL(draw())
    x["up_lora_b"].requires_grad_()
    y = (torch.compile(moe_lora, fullgraph=True, backend="aot_eager") if compiled else moe_lora)(**x)
    with pytest.raises(NotImplementedError, match="moe_lora has no backward"):
        y.sum().backward()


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


def test_two_processes_sum_to_the_unsharded_reference(draw, tmp_path):
    x = SMALL(draw())
    torch.save(x, tmp_path / "inputs.pt")
    result = python("tests/two_processes.py", "tensor_parallel", tmp_path)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert relative_error(torch.load(tmp_path / f"{rank}.pt"), jax_ref.moe_lora(**to_numpy(x))) < 2e-6
