"""Pools of states, `inplace_final_state` and `out`: in our kernels, and what the gate sees of anyone's."""

import pytest
import torch
from helpers import failed, on, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

import compare
from compare.ops.kda import KDA_DECODE, KDA_PREFILL, KdaInputs, plain
from compare.ops.kda.pools import PoolInputs
from torch_impl import chunk_kda, fused_recurrent_kda
from torch_impl.kda import ops
from torch_impl.kda.validate import validate

BOTH = pytest.mark.parametrize("kda", [chunk_kda, fused_recurrent_kda])
TOKENS = ("q", "k", "v", "g", "beta")


@pytest.fixture
def make(draw, device):
    def inputs(slots=(3, -1, 0), dtype=torch.float32, lengths=(2, 1, 3), heads=16, seed=0, **options):
        tokens = KdaInputs("model", sum(lengths) + 1, 1, heads, heads, lengths=lengths)
        return on(device, PoolInputs(tokens, 5, slots, **options)(draw(dtype, seed)))

    return inputs


def copied(inputs):
    return {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


@pytest.mark.slow
@pytest.mark.parametrize("op", [KDA_DECODE, KDA_PREFILL], ids=lambda op: op.name)
def test_plain_torch_raises_no_false_alarm(op):
    assert set(compare.assert_matches(op, op.plain).counts()) <= {"pass", "info"}


def padding_with_slot_0(q, k, v, g, beta, **options):
    """As vLLM's kernels: it tests no other bound, and leaves rubbish in slot 0 and in the padding's outputs."""
    slots, pool = options["ssm_state_indices"], options["initial_state"]
    assert ((slots >= 0) & (slots < len(pool))).all()
    o, _ = plain.in_pool(
        plain.kda_recurrent, q, k, v, g, beta, **options | {"ssm_state_indices": slots - (slots == 0).int()}
    )
    pool[0] = 7
    if "cu_seqlens" not in options:
        o[slots == 0] = torch.nan
    return o, pool


@pytest.mark.parametrize("case", ["one-token-bf16", "slot-past-the-pool-bf16", "speculative-out-of-range-bf16"])
def test_a_kernel_may_say_that_it_pads_with_slot_0(case, unexplained):
    assert compare.verify(KDA_DECODE, compare.pads_with_slot_0(padding_with_slot_0), pattern=case).ok
    assert compare.verify(KDA_DECODE, padding_with_slot_0, pattern=case).failures


def test_one_that_says_so_is_still_held_to_its_live_slots(unexplained):
    def also_skips_slot_1(*tokens, **options):
        slots = options["ssm_state_indices"]
        return padding_with_slot_0(*tokens, **options | {"ssm_state_indices": slots.where(slots != 1, 0)})

    report = compare.verify(KDA_DECODE, compare.pads_with_slot_0(also_skips_slot_1), pattern="one-token-bf16")
    assert failed(report) >= {"o", "pool"}


def updates_a_copy(x):
    x["initial_state"] = x["initial_state"].clone()


def ignores_out(x):
    del x["out"]


def changes_one_bit_of_another_slot(x):
    x["initial_state"].view(torch.int32)[1, 0, 0, 0] ^= 1


def wraps_padding_to_a_slot(x):
    x["ssm_state_indices"] = x["ssm_state_indices"].where(x["ssm_state_indices"] >= 0, 4)


def writes_past_the_pool(x):
    pool = x["initial_state"]
    x["initial_state"] = pool.as_strided((len(pool) + 1, *pool.shape[1:]), pool.stride())
    x["initial_state"][-1] = 0


def starts_from_the_first_slot(x):
    del x["num_accepted_tokens"]


@pytest.mark.parametrize(
    ("fault", "case", "rows"),
    [
        (updates_a_copy, "one-token-bf16", {"pool"}),
        (ignores_out, "one-token-bf16", {"o"}),
        (changes_one_bit_of_another_slot, "one-token-bf16", {"other_slots"}),
        (wraps_padding_to_a_slot, "one-token-bf16", {"o", "pool", "other_slots"}),
        (writes_past_the_pool, "slot-past-the-pool-bf16", {"initial_state"}),
        pytest.param(starts_from_the_first_slot, "speculative-bf16", {"o", "pool"}, marks=pytest.mark.slow),
    ],
)
def test_the_gate_fails_a_wrong_kernel(fault, case, rows):
    def wrong(*tokens, **options):
        fault(options)
        if fault is writes_past_the_pool:
            options["initial_state"] = options["initial_state"][:-1]
        return plain.in_pool(plain.kda_recurrent, *tokens, **options)

    assert failed(compare.verify(KDA_DECODE, wrong, pattern=case)) == rows


@pytest.mark.parametrize("op", [KDA_DECODE, KDA_PREFILL], ids=lambda op: op.name)
def test_an_empty_sequence_writes_nothing_and_the_gate_fails_a_kernel_that_stores_what_it_read(op, unexplained):
    def stores_what_it_read(*tokens, **options):
        pool, empty = options["initial_state"], options["ssm_state_indices"][options["cu_seqlens"].diff() == 0]
        results = plain.in_pool(plain.kda_recurrent, *tokens, **options)
        pool[empty] = pool[empty].float().to(pool.dtype)
        return results

    compare.assert_matches(op, pattern="empty-sequences-bf16")
    assert failed(compare.verify(op, stores_what_it_read, pattern="empty-sequences-bf16")) == {"other_slots"}


def test_the_gate_fails_a_kernel_that_ignores_has_initial_state(unexplained):
    def ignores_it(*tokens, has_initial_state, **options):
        return plain.in_pool(plain.kda_recurrent, *tokens, **options)

    assert failed(compare.verify(KDA_DECODE, ignores_it, pattern="fresh-states-bf16")) == {"o", "pool"}


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("heads", [16, 128])
def test_an_empty_sequence_with_a_stale_slot_loses_no_update(kda, heads, draw):
    tokens = KdaInputs("model", 4, 32, heads, heads, lengths=(1,) * 4 + (0,) * 28)
    stale, padded = (
        on("cuda", PoolInputs(tokens, 4, (0, 1, 2, 3, *[slot] * 28))(draw(torch.bfloat16))) for slot in (3, -1)
    )
    expected = kda(**padded)[1]
    assert all(torch.equal(kda(**copied(stale))[1], expected) for _ in range(100))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(0, 3), min_size=2, max_size=2),
    slots=st.permutations(range(-2, 6)),
    accepted=st.lists(st.integers(0, 3), min_size=2, max_size=2),
)
def test_any_speculative_step_equals_single_steps(device, lengths, slots, accepted):
    """Slots and counts may be out of range, and a sequence may have more tokens than slots."""
    tokens = KdaInputs("model", sum(lengths) + 1, 1, 16, 16, lengths=lengths)
    x = on(device, PoolInputs(tokens, 5, (slots[:2], slots[2:4]), accepted)(compare.Draw(0, "", torch.float32, device)))
    y = copied(x)
    expected = plain.in_pool(plain.kda_recurrent, *(y.pop(name) for name in TOKENS), **y)
    assert max(map(relative_error, fused_recurrent_kda(**x), expected)) < 2e-6


@BOTH
def test_the_results_are_the_callers_tensors_and_autograd_learns_of_the_write(kda, make):
    x = make(out=True)
    versions = [x[name]._version for name in ("out", "initial_state")]
    o, pool = kda(**x | {"inplace_final_state": None})
    assert o is x["out"]
    assert pool is x["initial_state"]
    assert all(y._version > version for y, version in zip((o, pool), versions, strict=True))
    with torch.inference_mode():
        assert torch.equal(kda(**make(out=True))[0], o)


@BOTH
def test_a_pool_that_is_not_updated_gives_new_states(kda, make):
    x, before = make(), make()["initial_state"]
    o, final = kda(**x | {"inplace_final_state": False, "output_final_state": True})
    assert torch.equal(x["initial_state"], before)
    same, pool = kda(**x)
    assert torch.equal(o, same)
    assert torch.equal(final, torch.stack([pool[3], 0 * pool[0], pool[0]]))


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"initial_state": None}, "initial_state: expected a tensor with ssm_state_indices, got None"),
        (lambda x: {"initial_state": x["initial_state"][:1].expand(5, -1, -1, -1)}, "initial_state: .* expanded"),
        (lambda x: {"ssm_state_indices": x["ssm_state_indices"][:2]}, r"ssm_state_indices: expected shape \[N=3\]"),
        (lambda x: {"ssm_state_indices": [3, 1, 0]}, "ssm_state_indices: expected a tensor .* got list"),
        (lambda x: {"ssm_state_indices": None}, r"initial_state: expected shape \[N=3, "),
        (lambda x: {"num_accepted_tokens": x["ssm_state_indices"]}, "num_accepted_tokens: "),
        (lambda x: {"out": x["v"][:, 1:]}, r"out: expected shape \[B=1, T=7, HV=1, V=16\]"),
        (lambda x: {"out": x["v"].half()}, "out: expected dtype torch.float32, got torch.float16"),
        (lambda x: {"q": x["q"].requires_grad_()}, "has no backward with ssm_state_indices.*torch.no_grad"),
    ],
)
def test_a_wrong_argument_is_named(kda, make, change, message):
    x = make()
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        kda(**x | change(x))


@BOTH
def test_it_compiles_to_one_graph_that_updates_the_pool(kda, make, device):
    torch.compiler.reset()
    x, y = make(), make()
    o, _ = torch.compile(kda, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")(
        **x, use_cache=True
    )
    assert torch.equal(o, kda(**y)[0])
    assert torch.equal(x["initial_state"], y["initial_state"])


def test_opcheck(make):
    arguments = (*validate(**make(out=True))[:21], None, False)
    assert set(torch.library.opcheck(ops.serving_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kda", "heads", "first", "second"),
    [
        (fused_recurrent_kda, 16, (((0, 1), (2, 3), (4, -1)), (1, 2, 1)), (((4, 2), (-1, -1), (0, 3)), (2, 1, 1))),
        (chunk_kda, 16, ((3, -1, 0), None), ((1, 4, 5), None)),
        (chunk_kda, 128, ((3, -1, 0), None), ((1, 4, 5), None)),
    ],
)
def test_it_never_waits_and_a_cuda_graph_replays_on_new_slots(kda, heads, first, second, make, no_sync):
    x = make(first[0], torch.bfloat16, (2, 2, 1), heads, accepted=first[1])
    other = make(second[0], torch.bfloat16, (1, 2, 2), heads, seed=1, accepted=second[1])
    with no_sync():
        expected = kda(**copied(other))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = kda(**x)
    for name, y in x.items():
        if isinstance(y, torch.Tensor):
            y.copy_(other[name])
    graph.replay()
    assert all(map(torch.equal, captured, expected))


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("heads", [16, 128])
def test_the_far_end_of_a_pool_past_2_to_the_31(kda, heads, make):
    x = make((3, 1, 0), torch.bfloat16, heads=heads, pool_dtype=torch.bfloat16)
    pool = x["initial_state"].new_empty((2**31 // heads**2 + 5, 1, heads, heads))
    pool[-5:] = x["initial_state"]
    o, _ = kda(**x | {"initial_state": pool, "ssm_state_indices": x["ssm_state_indices"] + len(pool) - 5})
    assert all(map(torch.equal, (o, pool[-5:]), kda(**x)))
