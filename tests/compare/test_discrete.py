"""Integers, fp8, copies and choices are exact, but for true near ties."""

import jax
import jax.numpy as jnp
import pytest
import torch
from helpers import failed, judged
from hypothesis import given, settings
from hypothesis import strategies as st

from compare.budget.choice import RankedScores

pytestmark = pytest.mark.usefixtures("unexplained")
BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def rows(draw):
    return {"x": draw.normal(32, 256)}


@pytest.mark.parametrize("reference_casts", [True, False])
def test_fp8_is_the_rounding_of_a_value_within_the_budget(reference_casts):
    def reference(x):
        scaled = (x * 100.3).clip(-448, 448)
        return scaled.astype(jnp.float8_e4m3fn) if reference_casts else scaled

    def passes(fault):
        def kernel(x):
            return fault((x.float() * 100.3).clamp(-448, 448)).to(FP8)

        return judged(kernel, reference, rows, fields={"output_dtypes": {"y": FP8}}).ok

    def one_step_up_in_one_place(y):
        y[3, 5] *= 1.13
        return y

    faults = [lambda y: y * 0.995, lambda y: y * (y.abs() >= 1), lambda y: y.bfloat16(), one_step_up_in_one_place]
    assert passes(lambda y: y)
    assert [passes(fault) for fault in faults] == [False] * 4


def test_an_exact_half_goes_as_in_the_reference_and_a_clip_blurs_nothing():
    def passes(rounding):
        def kernel(x):
            return rounding(x.float() * 20).clamp(-128, 127).to(torch.int8)

        return judged(kernel, lambda x: jnp.round(x * 20).clip(-128, 127).astype(jnp.int8), rows).ok

    assert passes(torch.round)
    assert not passes(lambda y: (y.abs() + 0.5).floor() * y.sign())
    assert not passes(torch.trunc)


def test_a_quotient_may_be_a_product_with_the_reciprocal():
    def draw(draw):
        return {"x": torch.arange(1.0, 257).view(8, 32) * 20.5, "scale": torch.full((8, 1), 41.0)}

    def kernel(x, scale):
        return (x * (1 / scale)).round().int()

    assert not torch.equal(kernel(**draw(None)), (draw(None)["x"] / 41).round().int())
    assert judged(kernel, lambda x, scale: jnp.round(x / scale).astype(jnp.int32), draw, FP32).ok


def cache_inputs(draw):
    return {"cache": draw.normal(250, 64), "x": draw.normal(4, 64), "slots": torch.tensor([7, 3, 200, 9])}


def write(cache, x, slots):
    return cache.index_copy(0, slots, x.to(cache.dtype))


def test_a_copy_keeps_every_bit():
    def reference(cache, x, slots):
        return cache.at[slots].set(x)

    def loses_a_bit(cache, x, slots):
        return write(cache, (x.view(torch.int16) & -2).view(BF16), slots)

    right = judged(write, reference, cache_inputs, differentiable=("cache", "x"))
    assert right.ok and right.rows[0].sensitivity == 0
    for trained in ((), ("cache", "x")):
        first, *_ = judged(loses_a_bit, reference, cache_inputs, differentiable=trained).failures
        assert (first.tensor, first.kind) == ("y", "not_equal")


@pytest.mark.parametrize(("factor", "elsewhere", "ok"), [(1, 0, True), (1.008, 0, False), (1, 2**-7, False)])
def test_a_cache_write_is_judged_on_what_it_writes_and_the_rest_stays(factor, elsewhere, ok):
    def kernel(cache, x, slots):
        cache = write(cache, x.float().tanh() * factor, slots)
        cache[100, 5] *= 1 + elsewhere
        return cache

    assert judged(kernel, lambda cache, x, slots: cache.at[slots].set(jnp.tanh(x)), cache_inputs).ok == ok


def test_a_value_that_is_selected_from_computed_ones_is_no_copy():
    def reference(x):
        return jnp.maximum(x, jnp.nan_to_num(jnp.sin(x) * 1.1)).clip(max=1)

    assert judged(lambda x: torch.maximum(x, x.sin() * 1.1).clamp(max=1), reference, rows, differentiable="x").ok


def with_ties(draw):
    """Each row has many equal scores, and the first has no others."""
    x = (draw.normal(4, 2000) * 2).round()
    x[0] = 0
    return {"x": x}


def last_of_equals(x, k=4):
    return x.shape[1] - 1 - x.flip(1).argsort(dim=1, descending=True, stable=True)[:, :k]


TOP_4 = {
    "top_k": lambda x: jax.lax.top_k(x, 4)[1],
    "argsort of the negative": lambda x: jnp.argsort(-x)[:, :4],
    "descending argsort": lambda x: jnp.argsort(x, descending=True)[:, :4],
    "along the first axis": lambda x: jnp.argsort(x.T, axis=0)[::-1][:4].T,
}


@pytest.mark.parametrize("reference", TOP_4.values(), ids=TOP_4)
def test_ids_may_be_any_of_equal_scores_but_must_be_distinct_and_in_range(reference):
    def first_places(x):
        return (x[:, None, :] == x.topk(4).values[:, :, None]).int().argmax(-1)

    def padded(x):
        return last_of_equals(x).masked_fill((x == 0).all(-1, True), 2**31 - 1)

    def fifth_best_on_a_tie_of_four(x):
        return torch.cat([last_of_equals(x, 3), x.argmin(1, keepdim=True)], 1)

    assert judged(last_of_equals, reference, with_ties).ok
    for kernel in (first_places, padded, fifth_best_on_a_tie_of_four):
        assert [row.kind for row in judged(kernel, reference, with_ties).failures] == ["not_equal"]


def router(x):
    weights, ids = jax.lax.top_k(jax.nn.softmax(x), 4)
    return weights, ids


def routed(x, ids):
    return x.float().softmax(-1).gather(1, ids).to(x.dtype), ids


@pytest.mark.parametrize(("unordered", "wrong"), [("ids", set()), ((), {"ids"})])
def test_a_set_may_come_in_any_order_if_the_op_says_so(unordered, wrong):
    def by_id(x):
        return routed(x, x.topk(4).indices.sort(1).values)

    fields = {"outputs": ("weights", "ids"), "unordered": unordered}
    assert failed(judged(by_id, router, rows, differentiable="x", fields=fields)) == wrong


def test_what_depends_on_ids_is_judged_for_the_kernels_own_choice():
    def gradient_to_the_other_choice(x):
        return routed(x, x.argsort(dim=1, descending=True, stable=True)[:, :4])[0], last_of_equals(x)

    def weights_in_another_order(x):
        return routed(x, x.topk(4).indices)[0], x.topk(4).indices.sort(1).values

    def wrong_in(kernel, draw):
        fields = {"outputs": ("weights", "ids"), "unordered": "ids"}
        return failed(judged(kernel, router, draw, differentiable="x", fields=fields))

    assert wrong_in(lambda x: routed(x, last_of_equals(x)), with_ties) == set()
    assert wrong_in(gradient_to_the_other_choice, with_ties) == {"dx"}
    assert "weights" in wrong_in(weights_in_another_order, rows)


def test_no_integer_may_take_any_value_at_all():
    def exit_status(first):
        def kernel(x):
            ids = 3 * x.argmax(-1) + 1
            ids[0] = first
            return ids

        return judged(kernel, lambda x: 3 * x.argmax(-1) + 1, with_ties).exit_status

    assert [exit_status(first) for first in (1, 2**31 - 1, 3000)] == [0, 1, 3]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(0, 2), st.booleans())
def test_the_order_that_follows_a_kernel_has_its_ids_first_and_every_score_once(seed, k, axis, largest_first):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(0, 4, (6, 6, 6), generator=generator).double()
    shuffled = scores + torch.rand(6, 6, 6, generator=generator) / 2
    ids = shuffled.topk(k, axis, largest_first).indices
    ranked = RankedScores(scores, axis, largest_first, None, torch.arange(ids.numel()).view(ids.shape), k)
    choice, order = ranked.judge(ids, torch.zeros_like(scores), unordered=False), ranked.order(ids)
    assert choice.near_the_best.all() and not choice.impossible.any()
    assert torch.equal(order.narrow(axis, 0, k), ids)
    assert (order.sort(axis).values.movedim(axis, -1) == torch.arange(6)).all()
