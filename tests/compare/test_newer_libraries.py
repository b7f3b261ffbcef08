"""A verdict does not depend on how JAX spells a function, and a library that no longer fits gives no verdict."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from helpers import failed

import compare
from compare import Case, Op
from compare.budget.traced import rules, self_test
from compare.errors import CannotJudge

pytestmark = pytest.mark.usefixtures("unexplained")


def judged(kernel, reference, **fields):
    case = Case("case", lambda draw: {"x": draw.normal(48, 96, mean=30)}, torch.bfloat16, checks=())
    return compare.verify(Op("op", kernel, reference, [case], **{"differentiable": ("x",)} | fields))


def by_hand(x, call=lambda function: function):
    top = jax.lax.stop_gradient(x.max(-1))
    return call(jnp.log)(call(lambda y: jnp.exp(y).sum(-1))(x - top[:, None])) + top


@jax.custom_jvp
def with_its_own_derivative(x):
    return by_hand(x)


with_its_own_derivative.defjvp(lambda xs, dxs: (by_hand(*xs), (jax.nn.softmax(*xs) * dxs[0]).sum(-1)))

SPELLINGS = {
    "JAX's": lambda x: jax.nn.logsumexp(x, -1),
    "masked": lambda x: jax.nn.logsumexp(x, -1, where=jnp.arange(96) >= 0),
    "by hand": by_hand,
    "in jitted pieces": functools.partial(by_hand, call=jax.jit),
    "with its own derivative": with_its_own_derivative,
    "in a loop": lambda x: jax.lax.map(with_its_own_derivative, x.reshape(2, 24, 96)).reshape(48),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_backward_may_read_a_saved_logarithm_however_the_reference_is_spelt(spelling):
    def reversed_gradient(x):
        return x.detach().logsumexp(-1) + (x.flip(-1).softmax(-1).detach() * (x - x.detach())).sum(-1)

    assert judged(lambda x: x.logsumexp(-1), SPELLINGS[spelling]).ok
    assert failed(judged(reversed_gradient, SPELLINGS[spelling])) == {"dx"}


def test_a_forward_gets_no_room_for_a_saved_logarithm():
    def run(probabilities):
        def reference(x):
            return jax.nn.logsumexp(x, -1), jax.nn.softmax(x)

        return judged(lambda x: (x.logsumexp(-1), probabilities(x)), reference, outputs=("lse", "p"), differentiable=())

    assert run(lambda x: x.softmax(-1)).ok
    assert failed(run(lambda x: (x - x.logsumexp(-1, True)).exp())) == {"p"}


@pytest.fixture
def self_test_again():
    self_test.require_assumptions.cache_clear()
    yield self_test.require_assumptions
    self_test.require_assumptions.cache_clear()


@pytest.mark.parametrize("setting", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_softmax_custom_jvp"])
def test_the_assumptions_hold_under_the_settings_that_jax_means_to_turn_on(setting, self_test_again):
    if setting not in jax.config.values:
        pytest.skip(f"jax {jax.__version__} has no {setting}")
    before = jax.config.values[setting]
    jax.config.update(setting, True)
    try:
        assert self_test_again() is None
    finally:
        jax.config.update(setting, before)


@pytest.mark.parametrize(
    ("renamed", "assumption"),
    [("jit", "can be looked into"), ("scan", "told from their constants"), (None, "backward of logsumexp")],
)
def test_a_jax_that_spells_things_in_an_unknown_way_gives_no_verdict(renamed, assumption, monkeypatch, self_test_again):
    if renamed:
        monkeypatch.delitem(rules._RULES, renamed)
    else:  # as if logsumexp had become one primitive
        monkeypatch.setattr(jax.nn, "logsumexp", lambda x, axis: jax.lax.cumlogsumexp(x, 1)[:, -1])
    with pytest.raises(CannotJudge, match=f"assumes that .*{assumption}.* on jax {jax.__version__} that does not"):
        judged(torch.tanh, lambda x: jnp.tanh(x))
