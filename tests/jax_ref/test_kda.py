import itertools

import jax
import numpy as np
import pytest
import torch
from helpers import relative_error, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ref
from compare import Draw
from compare.ops.kda.inputs import KdaInputs
from jax_ref.kda_pool import kda_in_pool

BOTH_FORMS = pytest.mark.parametrize("kda", [jax_ref.kda_recurrent, jax_ref.kda_chunkwise])


def inputs_of(*args, seed=0, **options):
    return to_numpy(KdaInputs(*args, **options)(Draw(seed, "", torch.float32, "cpu")))


@settings(max_examples=6, deadline=None, derandomize=True)
@given(
    regime=st.sampled_from(["model", "bounded", "repeated", "decay5", "plain", "unnormed"]),
    lengths=st.lists(st.integers(0, 80), min_size=1, max_size=3),
    chunk_size=st.sampled_from([4, 16, 64]),
    v_first=st.booleans(),
)
def test_the_chunkwise_form_equals_the_recurrence(regime, lengths, chunk_size, v_first):
    inputs = inputs_of(regime, sum(lengths) + 2, 2, 8, 5, group=2, lengths=lengths, v_first=v_first)
    pairs = zip(jax_ref.kda_chunkwise(**inputs, chunk_size=chunk_size), jax_ref.kda_recurrent(**inputs), strict=True)
    for got, truth in pairs:
        assert got.dtype == np.float64
        assert relative_error(got, truth) < 1e-12


@pytest.mark.parametrize("regime", ["model", "steep"])
def test_so_do_its_gradients_which_stay_finite_under_any_decay(regime):
    inputs = inputs_of(regime, 75, 2, 8, 5, B=2)
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}

    def gradients(kda):
        with jax.enable_x64(True):
            return jax.jit(jax.grad(lambda x: sum((y * y).sum() for y in kda(**inputs | x))))(arrays)

    chunkwise, recurrent = gradients(jax_ref.kda_chunkwise), gradients(jax_ref.kda_recurrent)
    assert max(relative_error(chunkwise[name], recurrent[name]) for name in arrays) < 1e-10


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_it_agrees_with_flas_naive_recurrence():
    naive = pytest.importorskip("fla.ops.kda.naive").naive_recurrent_kda
    inputs = KdaInputs("plain", 90, 2, 32, 24, B=2, group=2)(Draw(0, "", torch.float32, "cpu"))
    for got, theirs in zip(jax_ref.kda_recurrent(**to_numpy(inputs)), naive(**inputs), strict=True):
        assert relative_error(got, theirs) < 1e-6


@BOTH_FORMS
def test_one_key_in_closed_form(kda):
    """With one unit key and a constant gate, s <- a (1 - beta) s + beta v: a geometric series."""
    T, a, beta = 70, 0.9, 0.25
    k = np.zeros((1, T, 1, 4))
    k[..., 2] = 1
    o, _ = kda(k, k, np.full((1, T, 1, 1), 3.0), np.full_like(k, np.log(a)), np.full((1, T, 1), beta))
    ratio = a * (1 - beta)
    np.testing.assert_allclose(np.ravel(o), 0.5 * 3 * beta * (1 - ratio ** np.arange(1, T + 1)) / (1 - ratio), 1e-13)


@BOTH_FORMS
def test_orthonormal_keys_store_their_values_exactly(kda):
    k, v = np.eye(6)[None, :, None], np.random.default_rng(0).normal(size=(1, 6, 1, 3))
    o, state = kda(k, k, v, np.zeros_like(k), np.ones((1, 6, 1)), scale=1.0, output_final_state=True)
    np.testing.assert_allclose(o, v, 1e-15)
    np.testing.assert_allclose(np.asarray(state)[0, 0], v[0, :, 0], 1e-15)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_the_activations_in_closed_form(lower_bound):
    q, k, v, g, beta = (np.full((1, 1, 1, 4)[:n], x) for n, x in [(4, 3.0), (4, 3.0), (4, 1.0), (4, 1.5), (3, 0.0)])
    _, state = jax_ref.kda_recurrent(
        q, k, v, g, beta, A_log=np.log([2.0]), dt_bias=np.full(4, -1.5), lower_bound=lower_bound,
        initial_state=np.ones((1, 1, 4, 4)), output_final_state=True, use_gate_in_kernel=True,
        use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True,
    )  # fmt: skip
    decay, key = 0.25 if lower_bound is None else np.exp(-2.5), 3 / np.sqrt(36 + 1e-6)  # beta is 2 * 1/2
    np.testing.assert_allclose(state, decay + key * (1 - 4 * key * decay), 1e-14)


def test_packed_sequences_equal_separate_calls_and_leftover_tokens_are_zero():
    inputs = inputs_of("plain", 12, 1, 4, 3, lengths=(5, 0, 5))
    o, states = map(np.asarray, jax_ref.kda_recurrent(**inputs))
    for n, (a, b) in enumerate(itertools.pairwise(inputs["cu_seqlens"])):
        if a < b:
            part = [inputs[name][:, a:b] for name in ("q", "k", "v", "g", "beta")]
            alone = jax_ref.kda_recurrent(
                *part, initial_state=inputs["initial_state"][n : n + 1], output_final_state=True
            )
            assert max(relative_error(o[:, a:b], alone[0]), relative_error(states[n : n + 1], alone[1])) < 1e-14
    assert np.array_equal(states[1], inputs["initial_state"][1])
    assert not o[:, 10:].any()


def test_the_solve_inverts_each_block_and_has_a_closed_form_for_ones():
    A = np.random.default_rng(0).normal(size=(1, 21, 2, 16)) / 4
    X = np.asarray(jax_ref.solve_tril(A))
    for rows, n in ((slice(0, 16), 16), (slice(16, 21), 5)):
        assert relative_error(X[0, rows, 1, :n], np.linalg.inv(np.eye(n) + np.tril(A[0, rows, 1, :n], -1))) < 1e-13
    ones = np.asarray(jax_ref.solve_tril(np.tril(np.ones((16, 16)), -1)[None, :, None]))
    assert np.array_equal(ones[0, :, 0], np.eye(16) - np.eye(16, k=-1))


def test_a_beta_for_each_channel_is_one_call_for_each_channel():
    inputs = inputs_of("model", 5, 1, 4, 2, state=False)
    beta = np.random.default_rng(0).normal(size=(1, 5, 1, 2))
    apart = [jax_ref.kda_recurrent(**inputs | {"v": inputs["v"][..., [i]], "beta": beta[..., i]})[0] for i in range(2)]
    assert relative_error(jax_ref.kda_recurrent(**inputs | {"beta": beta})[0], np.concatenate(apart, -1)) < 1e-14


def test_a_pool_in_closed_form():
    """With no decay, a unit key and beta = 1/2, a token with v = 0 halves the state."""
    ones, pool = np.ones((3, 2, 1, 1)), 2.0 ** np.arange(4, 10).reshape(6, 1, 1, 1)

    def call(**options):
        found = kda_in_pool(ones, ones, 0 * ones, 0 * ones, ones[..., 0] / 2, initial_state=pool, **options)
        return [np.ravel(x).tolist() for x in found]

    assert call(ssm_state_indices=np.array([2, -1, 6])) == [[32, 16, 0, 0, 0, 0], [16, 32, 16, 128, 256, 512]]
    table, accepted = np.array([[0, 1], [5, -1], [2, 3]]), np.array([2, 1, 0])
    o, after = call(ssm_state_indices=table, num_accepted_tokens=accepted)
    assert (o, after) == ([16, 8, 256, 128, 0, 0], [16, 8, 64, 128, 256, 256])
