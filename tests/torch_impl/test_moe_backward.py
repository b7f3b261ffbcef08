import dataclasses

import pytest
import torch
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_gradients import LORA, TRAINED, assert_equal, gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from compare import Draw
from compare.ops.moe_lora import WEIGHTS, MoeInputs, plain
from torch_impl import moe_lora, shard_moe_lora
from torch_impl.moe_lora.paths import forcing

SMALL = MoeInputs(T=9, E=3, H=24, I=40, k=2, r=3, routing="hostile")


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    sizes=st.builds(
        MoeInputs,
        T=st.integers(5, 70),
        E=st.integers(3, 4),
        H=st.integers(8, 150),
        I=st.integers(8, 70),
        k=st.integers(1, 3),
        r=st.tuples(*[st.sampled_from([7, 0, 2, 33, 128])] * 3),
        routing=st.sampled_from(["hostile", "top-k", "last"]),
        fp32_adapters=st.booleans(),
        peft=st.booleans(),
        up_transposed=st.booleans(),
    ),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    path=st.sampled_from(["short tiles", "tall tiles"]),
)
def test_any_small_problem_has_the_gradients_of_plain_torch(device, sizes, dtype, path):
    x = sizes(Draw(0, "", dtype, device))
    with forcing(path):
        found = gradients(x)
    for name, truth in gradients(x, plain.moe_lora).items():
        assert found[name].dtype == truth.dtype
        assert relative_error(found[name], truth) < max(2 * torch.finfo(dtype).eps, 3e-6), name


def test_in_fp16_each_run_of_columns_has_a_scale_of_its_own(draw):
    """The pairs' rows overflow fp16 in their first run, and would be lost beside that in their last."""
    x = MoeInputs(T=5, E=1, H=264, I=16, k=1, r=0)(draw(torch.float16))
    x["input_data"] *= 64
    x["down_proj"][:, :128] *= 2**14
    x["down_proj"][:, 256:] *= 2**-12
    x["weights"] *= 2**-14
    x["weights"][0] = 1  # Only its last run fits the result.
    found, truth = gradients(x, names=["weights"])["y"], gradients(x, plain.moe_lora, ["weights"])["y"]
    assert relative_error(found[1:, :128], truth[1:, :128]) < 2e-3 and truth[0, :128].isinf().any()
    assert relative_error(found[0, 256:], truth[0, 256:]) < 2e-3


def test_in_fp16_an_infinite_weight_spoils_only_its_own_column(draw):
    x = MoeInputs(T=5, E=1, H=24, I=16, k=1, r=0)(draw(torch.float16))
    clean = moe_lora(**x)
    x["down_proj"][0, 0, 0] = torch.inf
    found = moe_lora(**x)
    assert not found[:, 0].isfinite().any() and relative_error(found[:, 1:], clean[:, 1:]) < 1e-4


def test_an_idle_expert_and_a_skipped_slot_get_exact_zeros_whatever_they_hold(draw):
    x, spoiled = SMALL(draw()), dataclasses.replace(SMALL, unread_nan=True)(draw())
    found = gradients(x)
    assert not any(found[name][1].any() for name in ("input_data", *WEIGHTS))
    assert torch.equal(found["weights"] != 0, (x["expert_ids"] >= 0) & (x["expert_ids"] < 3))
    assert spoiled["input_data"].isnan().any()
    assert_equal(gradients(spoiled), found)


@pytest.mark.parametrize("change", [{"T": 0, "routing": "top-k"}, {"k": 0, "routing": "top-k"}, {}])
def test_with_nothing_routed_every_gradient_is_zero(draw, change):
    x = dataclasses.replace(SMALL, **change)(draw())
    x["expert_ids"].fill_(-1)
    for name, gradient in gradients(x).items():
        assert gradient.shape == x.get(name, x["input_data"]).shape and not gradient.any()


def test_a_gradient_does_not_depend_on_which_others_are_asked_for(draw):
    x = SMALL(draw())
    every = gradients(x)
    for name in TRAINED:
        torch.testing.assert_close(
            gradients(x, names=[name])[name], every[name], rtol=0, atol=2e-6 * every[name].norm()
        )


def test_training_and_inference_agree_and_a_second_backward_repeats_the_first(draw):
    x = SMALL(draw(torch.bfloat16))
    leaves = {name: x[name].clone().requires_grad_() for name in TRAINED}
    y = moe_lora(**x | leaves)
    assert torch.equal(y, moe_lora(**x))
    first, second = (torch.autograd.grad(y.sum(), list(leaves.values()), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("form", ["eager", "compiled", "shards"])
def test_one_tensor_may_stand_for_several_arguments_and_for_the_cotangent(draw, form):
    x = dataclasses.replace(SMALL, H=16, I=16, r=16)(draw())
    rows, base, factor = (x[name].requires_grad_() for name in ("input_data", "gate_proj", "gate_lora_a"))
    before = [each.detach().clone() for each in (rows, base, factor)]

    def results(kernel):
        y = kernel(rows, x["expert_ids"], rows[:, :2], base, base, base.mT, *[factor] * 6, lora_alpha=4.0)
        return y, *torch.autograd.grad(y, (rows, base, factor), rows.detach())

    def sharded(*tensors, lora_alpha):
        named = dict(zip(x, tensors, strict=False))
        return sum(moe_lora(**shard_moe_lora(named, rank, 2), lora_alpha=lora_alpha) for rank in range(2))

    kernels = {"eager": moe_lora, "compiled": torch.compile(moe_lora, backend="aot_eager"), "shards": sharded}
    for found, truth in zip(results(kernels[form]), results(plain.moe_lora), strict=True):
        assert relative_error(found, truth) < 3e-6
    assert all(map(torch.equal, (rows, base, factor), before))


def test_what_changes_between_the_passes_is_an_error_or_has_no_effect(draw):
    x, alphas = SMALL(draw()), [32.0] * 3
    y = moe_lora(**x | {"lora_alpha": alphas, "up_lora_a": x["up_lora_a"].requires_grad_()})
    alphas[1] = 1.0
    (found,) = torch.autograd.grad(y, x["up_lora_a"], x["input_data"], retain_graph=True)
    assert torch.equal(found, gradients(x, names=["up_lora_a"], dy=x["input_data"])["up_lora_a"])
    x["expert_ids"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(draw, reentrant):
    x = SMALL(draw())
    *tensors, alpha = (x | {name: x[name].clone().requires_grad_() for name in LORA}).values()
    y = checkpoint(lambda *args: moe_lora(*args, lora_alpha=alpha), *tensors, use_reentrant=reentrant)
    y.backward(x["input_data"])
    found = {name: each.grad for name, each in zip(x, tensors, strict=False) if name in LORA}
    assert_equal(found, gradients(x, names=LORA, dy=x["input_data"]))


def test_opcheck_and_compile_with_a_changing_length(draw, device):
    sizes = dataclasses.replace(SMALL, r=(3, 0, 2), lora_alpha=(4.0, 1.0, 8.0))
    x = sizes(draw())
    *tensors, alphas = (x | {name: x[name].clone().requires_grad_() for name in ("input_data", "down_lora_a")}).values()
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")  # The rest would compare scratch.
    assert len(torch.library.opcheck(torch.ops.kerntwin.moe_lora_training, (*tensors, *alphas), test_utils=checks)) == 3
    compiled = torch.compile(moe_lora, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for inputs in (x, dataclasses.replace(sizes, T=14)(draw())):
        assert_equal(gradients(inputs, compiled, LORA), gradients(inputs, names=LORA))


def test_a_graph_that_was_traced_for_inference_can_be_trained(draw):
    x = SMALL(draw())
    assert_equal(gradients(x, lambda *args, lora_alpha: torch.ops.kerntwin.moe_lora(*args, lora_alpha)), gradients(x))


def test_under_autocast_fp32_adapters_get_gradients_with_all_their_digits(draw, device):
    x = SMALL(draw())
    with torch.autocast(device, torch.bfloat16):
        found = gradients(x)
    narrow = gradients(x | {name: x[name].bfloat16() for name in ("input_data", "gate_proj", "up_proj", "down_proj")})
    for name in TRAINED:
        assert found[name].dtype == torch.float32 and torch.equal(found[name], narrow[name].float())
        assert torch.equal(found[name], found[name].bfloat16().float()) == (name == "input_data" or "proj" in name)


def test_the_ranks_gradients_make_up_the_unsharded_ones(draw):
    x = dataclasses.replace(SMALL, r=(2, 0, 3))(draw())

    def sharded(*tensors, lora_alpha):
        named = dict(zip(x, tensors, strict=False))
        return sum(moe_lora(**shard_moe_lora(named, rank, 2), lora_alpha=lora_alpha) for rank in range(2))

    truth = gradients(x, plain.moe_lora)
    assert all(relative_error(got, truth[name]) < 2e-6 for name, got in gradients(x, sharded).items())


@pytest.mark.parametrize("gate", [-1e4, 1e4])
def test_a_saturated_gate_has_finite_gradients(draw, gate):
    x = dataclasses.replace(SMALL, r=0)(draw())
    x["input_data"].abs_(), x["gate_proj"].fill_(gate)
    torch.testing.assert_close(gradients(x), gradients(x, plain.moe_lora), rtol=1e-3, atol=1e-5 * max(gate, 0))


def test_forward_mode_and_second_derivatives_are_errors_and_never_zeros(draw):
    x = SMALL(draw())
    for name in ("input_data", "weights", "up_proj", "down_lora_b"):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(lambda value, name=name: moe_lora(**x | {name: value}), (x[name],), (x[name],))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            moe_lora(**x | {name: forward_ad.make_dual(x[name], x[name])})

    def inner_jvp(rows):
        return torch.func.jvp(lambda scale: scale * moe_lora(**x | {"input_data": rows}), (rows,), (rows,))[1]

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(inner_jvp, (x["input_data"],), (x["input_data"],))
    leaf = x["input_data"].requires_grad_()
    y = moe_lora(**x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.autograd.grad(y, leaf, forward_ad.make_dual(y.detach(), y.detach()), retain_graph=True)
    (dx,) = torch.autograd.grad(y.sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


def test_it_never_waits_for_the_gpu_and_a_cuda_graph_follows_new_routing(draw, no_sync):
    x, other = SMALL(draw(torch.bfloat16)), SMALL(draw(torch.bfloat16, seed=1))
    with no_sync():
        expected = gradients(other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients(x)
    for name in list(x)[:-1]:
        x[name].copy_(other[name])
    graph.replay()
    assert_equal(found, expected)


@pytest.mark.gpu
def test_the_last_expert_of_a_stack_past_2_to_the_31():
    x = MoeInputs(T=20, E=1, H=4096, I=2048, k=2, r=8, routing="last")(Draw(0, "", torch.bfloat16, "cuda", True))
    stacks = {name: x[name].expand(257, -1, -1) for name in WEIGHTS}
    stacks["down_proj"] = stacks["down_proj"].contiguous()
    names = (*LORA, "down_proj")
    far, near = gradients(x | stacks | {"expert_ids": x["expert_ids"] + 256}, names=names), gradients(x, names=names)
    assert all(relative_error(far[name][-len(near[name]) :], near[name]) < 1e-3 for name in near)


@pytest.mark.gpu
def test_the_last_tokens_of_intermediates_past_2_to_the_31():
    x = MoeInputs(T=2**21 + 99, E=4, H=64, I=1024, k=1, r=8)(Draw(0, "", torch.bfloat16, "cuda", True))
    x["expert_ids"][:-256] %= 3
    x["expert_ids"][-256:] = 3  # They come last in the sorted order too.
    tail = x | {name: x[name][-256:] for name in ("input_data", "expert_ids", "weights")}
    far, near = (gradients(each, names=LORA, dy=each["input_data"]) for each in (x, tail))
    for name in near:
        part = -1 if name in WEIGHTS else slice(-256, None)
        assert relative_error(far[name][part], near[name][part]) < 1e-2, name
