"""No argument of the KDA functions is dropped or misread in silence: keywords, scalars and aliases."""

import dataclasses
import types

import pytest
import torch
from helpers import on

import compare
from compare.ops.kda import KDA_CHUNK, KdaInputs
from compare.ops.kda.pools import PoolInputs
from torch_impl import chunk_kda, fused_recurrent_kda, solve_tril
from torch_impl.kda import routes
from torch_impl.kda.paths import forcing

BOTH = pytest.mark.parametrize("kda", [chunk_kda, fused_recurrent_kda])
EAGER_AND_COMPILED = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
TOKENS = KdaInputs("model", 5, 1, 16, 16, lengths=(2, 0, 3))


@pytest.fixture
def inputs(draw, device):
    return on(device, TOKENS(draw()))


@pytest.fixture
def pooled(draw, device):
    return on(device, PoolInputs(TOKENS, 5, (3, 1, 0))(draw()))


def maybe_compiled(kda, compiled, **options):
    torch.compiler.reset()
    return torch.compile(lambda **x: kda(**x), backend="aot_eager", **options) if compiled else kda


def equal(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


@BOTH
@EAGER_AND_COMPILED
def test_a_fresh_sequence_starts_from_zeros_whatever_its_state_holds(kda, compiled, inputs, device):
    state, has_initial_state = inputs["initial_state"], torch.tensor([False, False, True], device=device)
    state[:2] = 0
    expected = kda(**inputs)
    state[:2] = torch.nan
    kda = maybe_compiled(kda, compiled, fullgraph=True)
    assert equal(kda(**inputs, has_initial_state=has_initial_state), expected)
    o, _ = kda(**inputs, has_initial_state=has_initial_state.int(), inplace_final_state=True)
    assert equal((o, state[::2]), (expected[0], expected[1][::2]))
    assert state[1].isnan().all()


def test_a_state_that_is_not_read_has_no_gradient_and_spoils_none(inputs, device):
    def gradients(state, **options):
        leaves = {"initial_state": state.requires_grad_(), "g": inputs["g"].detach().requires_grad_()}
        return torch.autograd.grad(sum(y.sum() for y in chunk_kda(**inputs | leaves, **options)), [*leaves.values()])

    read = torch.tensor([False, False, True], device=device)
    state, mask = inputs["initial_state"], read[:, None, None, None]
    d_state, dg = gradients(state * mask)
    assert equal(gradients(state.where(mask, torch.nan), has_initial_state=read), (d_state * mask, dg))


@BOTH
@pytest.mark.parametrize(
    "keywords",
    [
        {"head_first": True},
        {"initial_state_indices": torch.arange(3)},
        {"cache_indices": [0, 1, 2]},
        {"beta_is_raw": True},
        {"sigmoid_beta": True},
        {"compute_gate": True},
        {"output_intermediate_states": True},
        {"disable_state_update": True},
        {"softplus_beta": 2.0},
        {"null_block_id": 0},
        {"has_initial_state": torch.ones(2, dtype=torch.bool)},
        {"has_initial_state": False},
        {"track_state": torch.ones(1)},
        {"inital_state": torch.ones(1)},
        {"masks": [None, {"a": (torch.ones(1),)}]},
        {"metadata": types.SimpleNamespace(slots=torch.ones(1))},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_could_change_the_result_is_refused_by_name(kda, inputs, keywords):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=f"^{next(iter(keywords))}: "):
        kda(**inputs, **keywords)


@BOTH
@EAGER_AND_COMPILED
def test_a_trainers_keywords_and_those_that_are_switched_off_change_nothing(kda, compiled, inputs):
    keywords = dict.fromkeys(("num_items_in_batch", "position_ids", "seq_idx", "cu_seq_lens_k"), torch.ones(1))
    keywords |= {"head_first": False, "cache_indices": None, "softplus_beta": 1.0, "sizes": [1, 2], "use_cache": True}
    keywords |= {"cu_seqlens": None, "cu_seq_lens_q": inputs["cu_seqlens"]}
    assert equal(maybe_compiled(kda, compiled, fullgraph=True)(**inputs | keywords), kda(**inputs))


@BOTH
def test_the_gates_parameters_are_dropped_only_if_the_caller_says_so(kda, inputs):
    del inputs["use_gate_in_kernel"]
    inputs["g"] = -inputs["g"].abs()
    with pytest.raises(ValueError, match="A_log: expected use_gate_in_kernel with it"):
        kda(**inputs)
    assert equal(kda(**inputs, use_gate_in_kernel=False), kda(**inputs | {"A_log": None, "dt_bias": None}))


@BOTH
@EAGER_AND_COMPILED
@pytest.mark.parametrize("name", ["scale", "lower_bound"])
def test_a_scalar_may_be_a_tensor_unless_it_needs_a_gradient(kda, compiled, name, inputs):
    called = maybe_compiled(kda, compiled)
    for value in (-0.5, -2.0):
        assert equal(called(**inputs, **{name: torch.tensor(value)}), kda(**inputs, **{name: value}))
    with pytest.raises(NotImplementedError, match=f"{name}: it gets no gradient"):
        called(**inputs, **{name: torch.tensor(-0.5, requires_grad=True)})


@BOTH
@pytest.mark.parametrize(("name", "compiled"), [("q", False), ("k", False), ("v", False), ("g", False), ("q", True)])
def test_out_may_overlap_an_input(kda, name, compiled, draw, device):
    """The input lies one token behind, so each output lands on a token that is still to be read."""
    inputs = on(device, KdaInputs("model", 34, 1, 64, 64, lengths=(2, 32))(draw()))
    expected, _ = kda(**inputs)
    memory = torch.cat([inputs[name], inputs[name][:, :1]], 1)
    o, _ = maybe_compiled(kda, compiled, fullgraph=True)(**inputs | {name: memory[:, :-1]}, out=memory[:, 1:])
    assert equal((o, memory[:, 1:]), (expected, expected))


@BOTH
@EAGER_AND_COMPILED
@pytest.mark.parametrize("name", ["v", "out"])
def test_a_pool_that_overlaps_another_argument_is_refused(kda, compiled, name, pooled):
    pool = pooled["initial_state"]
    before, inside = pool.clone(), pool[0, :, :5, None]
    expected = kda(**pooled | {"initial_state": pool.clone(), name: inside.clone()})
    try:
        got = maybe_compiled(kda, compiled)(**pooled | {name: inside})
    except ValueError as error:
        assert f"initial_state: it is written in place, so it must not share memory with {name}" in str(error)
        assert torch.equal(pool, before)
    else:  # torch.compile may give the op a copy of the pool, and then the result is right.
        assert (compiled, name) == (True, "v") and equal(got, expected)


@BOTH
@EAGER_AND_COMPILED
@pytest.mark.parametrize("name", ["initial_state", "out"])
def test_a_written_tensor_that_overlaps_itself_is_refused(kda, compiled, name, pooled):
    x = pooled.get(name, pooled["v"].clone())
    with pytest.raises(ValueError, match=f"{name}: it is written in place, so expected memory of its own"):
        maybe_compiled(kda, compiled)(
            **pooled | {name: x.as_strided(x.shape, [stride // 2 or 1 for stride in x.stride()])}
        )


def test_the_solve_takes_fla_cores_hints_and_its_precision(draw):
    A, matmul = draw().normal(1, 16, 1, 16, std=0.3), torch.backends.cuda.matmul
    exact = solve_tril(A)
    try:
        matmul.allow_tf32 = True
        assert not torch.equal(solve_tril(A), exact)
        assert torch.equal(solve_tril(A, dot_precision="ieee", method="recursive_doubling", use_graph=True), exact)
    finally:
        matmul.allow_tf32 = False


def test_a_forced_path_that_cannot_take_a_call_says_why(inputs):
    with forcing(routes.FUSED_64), pytest.raises(NotImplementedError, match=r"fused-64 .* must all be torch\.bfloat16"):
        chunk_kda(**inputs)
    assert KDA_CHUNK.path(inputs) == "chunkwise, triton-chunks, narrow-scan; backward: triton-chunks, narrow-scan"


def test_the_gate_forces_every_path_and_reports_those_that_refuse():
    assert {name for config in KDA_CHUNK.configs for name in config.split(", ")} == set(routes.PATHS)
    case = dataclasses.replace(KDA_CHUNK.case("packed-K5-bf16"), checks=("configs",))
    rows = [
        row
        for row in compare.assert_matches(dataclasses.replace(KDA_CHUNK, cases=[case])).rows
        if row.check == "configs"
    ]
    assert [row.tensor for row in rows] == list(KDA_CHUNK.configs)
    assert [row.tensor for row in rows if row.status == "pass"] == [
        "chunkwise, triton-chunks, narrow-scan",
        "chunkwise, triton-chunks, wide-scan",
    ]
