import inspect
import itertools
import warnings
from unittest import mock

import pytest
import torch
from helpers import on, one_case, relative_error
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import compare
from compare.ops.kda.inputs import KdaInputs
from torch_impl import chunk_kda, fused_recurrent_kda, solve_tril
from torch_impl.kda import ops, tilings
from torch_impl.kda.padding import clear_padding
from torch_impl.kda.sequences import plan_chunks
from torch_impl.kda.validate import validate
from torch_impl.plan import plan_for

BOTH = pytest.mark.parametrize("kda", [chunk_kda, fused_recurrent_kda])
TOKENS = ("q", "k", "v", "g", "beta")


@pytest.fixture
def make(draw, device):
    def inputs(dtype=torch.float32, T=9, seed=0, **options):
        return on(device, KdaInputs("model", T, 1, 16, 20, group=2, **options)(draw(dtype, seed)))

    return inputs


def leaves(inputs):
    return [x.requires_grad_() for x in inputs.values() if isinstance(x, torch.Tensor) and x.is_floating_point()]


def results(kda, inputs):
    outputs = kda(**inputs)
    if kda is fused_recurrent_kda:
        return outputs
    return *outputs, *torch.autograd.grad(sum(y.float().square().sum() for y in outputs), leaves(inputs))


def equal(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


@pytest.mark.slow
@settings(max_examples=3, deadline=None, derandomize=True)
@given(
    regime=st.sampled_from(["model", "bounded", "repeated", "unnormed"]),
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3).filter(sum),
    K=st.integers(16, 48),
    V=st.integers(16, 80),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_small_problem_passes_the_gate(regime, lengths, K, V, dtype):
    inputs = KdaInputs(regime, sum(lengths) + 1, 1, K, V, group=2, lengths=lengths)
    assert not compare.verify(one_case("kda_chunk", inputs, dtype)).failures


def test_fp32_keeps_its_accuracy_where_large_factors_cancel(draw, device):
    """Each half of the chunk decays by 2^55, nearly all of it at the middle. Its other tokens hardly decay."""
    inputs = on(device, KdaInputs("plain", 32, 2, 16, 16, state=False)(draw(torch.float32)))
    inputs["g"] = -torch.linspace(0, 0.01, 32 * 2 * 16, device=device).view(1, 32, 2, 16)
    inputs["g"][:, 15:17] -= 38
    assert relative_error(chunk_kda(**inputs)[0], fused_recurrent_kda(**inputs)[0]) < 6e-7


def test_dbeta_has_the_parts_of_all_slices_however_many(draw, device):
    inputs = on(device, KdaInputs("model", 3, 1, 256, 16)(draw(torch.float32)))
    leaves(inputs)
    expected, narrow = results(chunk_kda, inputs), tilings.FP32._replace(grad_keys=tilings.Tile(keys=16, values=16))
    with mock.patch.object(tilings, "FP32", narrow), mock.patch.dict("torch_impl.plan._kept", clear=True):
        assert max(map(relative_error, results(chunk_kda, inputs), expected)) < 1e-5


def test_prefill_then_decode_equals_one_pass(make):
    inputs = make(T=67)
    o, final = chunk_kda(**inputs)
    head, state = chunk_kda(**inputs | {name: inputs[name][:, :63] for name in TOKENS})
    tail, state = fused_recurrent_kda(
        **inputs | {name: inputs[name][:, 63:] for name in TOKENS} | {"initial_state": state}
    )
    assert max(relative_error(torch.cat([head, tail], 1), o), relative_error(state, final)) < 2e-6


@BOTH
def test_no_tokens_leave_the_state_as_it_is(kda, make):
    inputs = make(T=0)
    o, state = kda(**inputs)
    assert o.shape == (1, 0, 2, 20)
    assert torch.equal(state, inputs["initial_state"])


@BOTH
def test_a_gate_of_minus_infinity_resets_the_state_and_nan_is_not_swallowed(kda, draw):
    inputs = KdaInputs("plain", 9, 1, 16, 16)(draw())
    inputs["g"][:, 4] = -torch.inf
    fresh, _ = kda(*(inputs[name][:, 4:] for name in TOKENS))
    assert relative_error(kda(**inputs)[0][:, 4:], fresh) < 2e-6
    inputs["g"][0, 4, 0, 3] = torch.nan
    assert kda(**inputs)[0][:, 4:].isnan().all()


@pytest.mark.filterwarnings("ignore:Triton is not supported")
@BOTH
def test_positional_arguments_are_flas(kda):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(kda) == positional(getattr(pytest.importorskip("fla.ops.kda"), kda.__name__))


@BOTH
def test_hints_and_other_spellings_change_nothing(kda, make):
    inputs = make(lengths=(4, 5), v_first=True)
    hints = {"cu_seqlens_cpu": inputs["cu_seqlens"].cpu(), "disable_recompute": True, "chunk_size": 32}
    hints |= {"state_v_first": False, "transpose_state_layout": True, "A_log": inputs["A_log"].view(1, 1, -1, 1)}
    assert equal(kda(**inputs | hints), kda(**inputs))
    assert kda(**inputs | {"output_final_state": False})[1] is None


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"][0]}, r"q: expected shape \[B, T, H, K\], got \[9, 1, 16\]"),
        (lambda x: {"q": x["q"].double()}, "q: expected dtype .* got torch.float64"),
        (lambda x: {"k": x["k"][:, 1:]}, r"k: expected shape \[B=1, T=9, H=1, K=16\], got \[1, 8, 1, 16\]"),
        (lambda x: {"v": x["v"].long()}, "v: expected dtype .* got torch.int64"),
        (lambda x: {n: x[n].repeat(1, 1, 1, 65) for n in "qk"}, r"q: expected a head size K from 1 to \d+, got 1040"),
        (lambda x: {"scale": float("nan")}, "scale: expected a finite number, got nan"),
        (lambda x: {"scale": float("-inf")}, "scale: expected a finite number, got -inf"),
        (lambda x: {"scale": "half"}, "scale: expected a finite number, got 'half'"),
        (lambda x: {"lower_bound": float("nan")}, "lower_bound: expected a finite number, got nan"),
        (lambda x: {"lower_bound": float("-inf")}, "lower_bound: expected a finite number, got -inf"),
        (lambda x: {"cu_seqlens_cpu": x["cu_seqlens"][1:].cpu()}, r"cu_seqlens_cpu: expected shape \[N\+1=3\]"),
        (lambda x: {n: x[n].repeat(1, 1, 3, 1) for n in "qk"}, "v: .* multiple of H=3, got 2"),
        (lambda x: {"g": x["g"].to("meta")}, "g: expected device .* got meta"),
        (lambda x: {"beta": None}, "beta: expected a tensor .* got NoneType"),
        (lambda x: {"initial_state": x["initial_state"].mT}, r"initial_state: expected shape .*K=16, V=20\], got"),
        (lambda x: {"initial_state": x["initial_state"].double()}, "initial_state: expected dtype .*float32, got"),
        (lambda x: {"A_log": None}, "A_log: expected a tensor"),
        (lambda x: {"dt_bias": x["dt_bias"][1:]}, r"dt_bias: expected shape \[HV\*K=32\], got \[31\]"),
        (lambda x: {"safe_gate": True, "lower_bound": -6}, r"lower_bound: .*\[-5, 0\).* got -6"),
        (lambda x: {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, "allow_neg_eigval"),
        (lambda x: {"cu_seqlens": x["cu_seqlens"].float()}, "cu_seqlens: expected dtype .* got torch.float32"),
        (lambda x: {"cu_seqlens": x["cu_seqlens"] + 1}, "cu_seqlens: expected 0 as the first entry, got 1"),
        (lambda x: {"cu_seqlens": x["cu_seqlens"] * 2}, "cu_seqlens: .* at most T=9, got 18"),
        (lambda x: {"cu_seqlens": x["cu_seqlens"][[0, 2, 1]]}, "cu_seqlens: .* never decrease, got 4 after 9"),
        (lambda x: {n: torch.cat([x[n]] * 2) for n in TOKENS}, "cu_seqlens: .* batch size 1, got batch size 2"),
        (lambda x: {"cp_context": object()}, "cp_context: (expected the result of build_cp_context|kerntwin does not)"),
    ],
)
def test_a_wrong_argument_is_named(kda, make, change, message):
    inputs = make(lengths=(4, 5))
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        kda(**inputs | change(inputs))


@BOTH
def test_a_foreign_keyword_is_ignored_and_a_misspelt_one_warns_once(kda, make):
    inputs = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got = kda(**inputs, num_items_in_batch=7, cu_seq_lens_q=None, use_cache=False, inital_state=None)
    assert equal(got, kda(**inputs))
    assert [(str(x.message), x.filename) for x in caught] == [
        (f"{kda.__name__} ignores the unknown keyword inital_state. Did you mean initial_state?", __file__)
    ]


@pytest.mark.parametrize(("op", "K", "o"), [("kda_chunk", 16, torch.bfloat16), ("kda_recurrent", 300, torch.float32)])
def test_wide_heads_and_mixed_dtypes_pass_the_gate(op, K, o):
    def inputs(draw):
        x = KdaInputs("model", 9, 1, K, 260)(draw)
        return x | {"k": x["k"].half(), "v": draw.normal(1, 9, 1, 260, dtype=torch.float32)}

    compare.assert_matches(one_case(op, inputs, torch.bfloat16, output_dtypes={"o": o}))


@pytest.mark.parametrize("packed", [False, True])
def test_intermediate_states_are_those_before_every_64th_token(make, packed):
    inputs = make(T=70, lengths=(2, 0, 68) if packed else None, v_first=packed)
    with torch.inference_mode():
        *others, states = chunk_kda(**inputs, return_intermediate_states=True)
    assert equal(others, chunk_kda(**inputs))
    start, first = (2 if packed else 0), inputs["initial_state"]
    head = {name: inputs[name][:, start : start + 64] for name in TOKENS}
    _, later = fused_recurrent_kda(**inputs | head | {"cu_seqlens": None, "initial_state": first[-1:]})
    assert relative_error(states, torch.cat([first[::2], later])[None]) < 2e-6
    leaves(inputs)
    with pytest.raises(NotImplementedError, match="return_intermediate_states: it has no backward"):
        chunk_kda(**inputs, return_intermediate_states=True)


def test_an_fp32_state_and_its_cotangent_keep_their_range_beside_fp16(device):
    e = torch.eye(16, dtype=torch.float16, device=device)[:1].view(1, 1, 1, 16)
    x = {"q": e, "k": e, "v": 0 * e, "g": torch.full_like(e, -4), "beta": e[..., 0] / 2, "output_final_state": True}
    state = (e.mT @ e).float().mul(65536).requires_grad_()
    o, final = chunk_kda(**x, initial_state=state)
    assert (o.max().item(), final.max().item()) == pytest.approx((150.04, 600.17), rel=1e-3)
    (gradient,) = torch.autograd.grad(chunk_kda(**x | {"g": 0 * e}, initial_state=state)[1].sum() * 2.0**-25, state)
    assert gradient[0, 0, 0, 0].item() * 2**25 == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("saturating", ["A_log", "g"])
def test_a_saturated_gate_has_zero_gradients(make, bound, saturating):
    inputs = make() | {"lower_bound": bound}
    if saturating == "A_log":
        inputs["A_log"] = inputs["A_log"].new_tensor([87.5, 120])
    else:
        inputs["g"] = inputs["g"] * torch.inf
    leaves(inputs)
    _, _, dq, dk, dv, dg, dbeta, dA_log, ddt_bias, d_initial = results(chunk_kda, inputs)
    assert all(x.isfinite().all() and x.any() for x in (dq, dk, dv, dbeta))
    assert d_initial.isfinite().all()
    assert not any(x.any() for x in (dg, dA_log, ddt_bias))


@pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda, solve_tril])
def test_a_forward_mode_derivative_is_refused(make, function):
    inputs = make()
    x = inputs["q"]

    def f(x):
        return function(x) if function is solve_tril else function(**inputs | {"q": x})[0]

    def dual():
        with forward_ad.dual_level():
            f(forward_ad.make_dual(x, x))

    def beneath_vmap():
        torch.func.jvp(torch.vmap(f), (x[None],), (x[None],))

    for differentiate in (lambda: torch.func.jvp(f, (x,), (x,)), dual, beneath_vmap):
        with pytest.raises(NotImplementedError, match=f"{function.__name__} has no forward-mode derivative"):
            differentiate()
    with forward_ad.dual_level():
        assert f(x).isfinite().all()


def test_so_are_a_tangent_through_the_backward_and_a_second_derivative(make):
    inputs = make()
    q = inputs["q"].requires_grad_()
    o, _ = chunk_kda(**inputs)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="backward has no forward-mode derivative"):
        torch.autograd.grad(o, q, forward_ad.make_dual(o.detach(), o.detach()), retain_graph=True)
    (dq,) = torch.autograd.grad(o.square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dq.sum().backward()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(given_bounds=st.lists(st.integers(-5, 320), min_size=2, max_size=6), repeats=st.sampled_from([1, 50]))
def test_the_table_of_chunks_clamps_any_bounds(device, given_bounds, repeats):
    """Under a CUDA graph and in serving, nothing has checked them."""
    T, size, given_bounds = 300, 16, [x + i for i in range(repeats) for x in given_bounds]
    tensors = [torch.tensor(given_bounds, device=device)]
    (table,) = plan_for(lambda x, _: [plan_chunks(1, T, size, x[0]).table], tensors, None).run(tensors)
    bounds = list(itertools.accumulate((min(max(x, 0), T) for x in given_bounds), max))
    counts = [-((a - b) // size) for a, b in itertools.pairwise(bounds)]
    expected = [*bounds, 0, *itertools.accumulate(counts), *(n for n, count in enumerate(counts) for _ in range(count))]
    assert table.tolist() == expected + [len(counts)] * (len(table) - len(expected))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(bounds=st.lists(st.integers(-2, 45), min_size=2, max_size=4), width=st.sampled_from([1, 7, 48, 20001]))
@example(bounds=[3, 4], width=20001)  # more padding than all programs take in one turn
def test_only_the_tokens_outside_every_sequence_are_cleared(device, bounds, width):
    def clear(x, _):
        clear_padding(x[0], plan_chunks(1, 40, 16, x[1]))
        return []

    guarded = torch.ones(3, 40, width, dtype=torch.bfloat16, device=device)
    tensors = [guarded[1:2], torch.tensor(bounds, device=device)]
    plan_for(clear, tensors, None).run(tensors)
    expected = torch.ones_like(guarded)
    expected[1, [t for t in range(40) if not bounds[0] <= t < max(bounds)]] = 0
    assert torch.equal(guarded, expected)


def test_cu_seqlens_is_checked_again_after_it_changes(make):
    inputs = make(lengths=(4, 5))
    chunk_kda(**inputs)
    inputs["cu_seqlens"][2] = 99
    with pytest.raises(ValueError, match="got 99"):
        chunk_kda(**inputs)


def test_forward_only_functions_refuse_a_backward(make, draw):
    inputs = make()
    leaves(inputs)
    with pytest.raises(NotImplementedError, match=r"decoding.*chunk_kda"):
        fused_recurrent_kda(**inputs)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="solve_tril has no backward"):
        solve_tril(draw().normal(1, 4, 1, 16).requires_grad_()).sum().backward()


def test_the_solve_ignores_the_diagonal_and_above(draw):
    A = draw().normal(1, 16, 1, 16, std=0.2)
    assert torch.equal(solve_tril(A), solve_tril(A.transpose(1, 2).tril(-1).transpose(1, 2)))


@pytest.mark.parametrize("flag", [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_fp32_is_narrowed_to_tf32_only_when_the_caller_allows_it(draw, flag):
    A, matmul = draw().normal(1, 64, 1, 64, std=0.1), torch.backends.cuda.matmul
    exact = solve_tril(A)
    try:
        setattr(matmul, *flag)
        assert 1e-5 < relative_error(solve_tril(A), exact) < 1e-3
    finally:
        matmul.allow_tf32 = False


def test_the_solve_takes_its_arguments_in_either_order(draw, device):
    A, half = draw().normal(1, 20, 1, 16, std=0.2).bfloat16(), torch.float16
    bounds, table = torch.tensor([0, 3, 20], device=device), torch.tensor([[0, 0], [1, 0], [1, 1]], device=device)
    calls = [(half,), (table, half), (None, half)]
    got = [solve_tril(A, bounds, *rest) for rest in calls]
    got += [solve_tril(A, bounds, table, output_dtype=half), solve_tril(A, bounds, half, chunk_indices=table)]
    assert all(x.dtype == half and torch.equal(x, got[0]) for x in got)
    assert (solve_tril(A, bounds, table).dtype, solve_tril(A, bounds, None).dtype) == (torch.float32, A.dtype)


def test_the_solve_names_a_wrong_block_size(draw):
    with pytest.raises(ValueError, match=r"A: expected a last axis C of 16, 32 or 64, got shape \[1, 4, 1, 24\]"):
        solve_tril(draw().normal(1, 4, 1, 24))


@pytest.mark.parametrize("options", [{"lengths": (4, 0, 3)}, {"state": False}], ids=["packed", "stateless"])
def test_opcheck(make, draw, options):
    inputs = make(**options)
    tested = [torch.library.opcheck(ops.recurrent_op, (*validate(**inputs)[:16], None))]
    leaves(inputs)
    tested.append(torch.library.opcheck(ops.chunk_op, (*validate(**inputs)[:16], None)))
    tested.append(
        torch.library.opcheck(torch.ops.kerntwin.solve_tril, (draw().normal(1, 9, 1, 16), None, torch.float32))
    )
    assert {status for result in tested for status in result.values()} == {"SUCCESS"}


@BOTH
@pytest.mark.parametrize("packed", [False, True])
def test_it_compiles_to_one_graph_for_any_length(kda, packed, make, device):
    torch.compiler.reset()
    compiled = torch.compile(kda, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for T in (9, 12):
        inputs = make(T=T, lengths=(T - 4, 4) if packed else None)
        leaves(inputs)
        got = results(compiled, inputs) if kda is chunk_kda else compiled(**inputs)
        assert equal(got, results(kda, inputs))


def test_autocast_narrows_q_k_and_v_only(make, device):
    inputs = make()
    leaves(inputs)
    with torch.autocast(device, torch.bfloat16):
        got = results(chunk_kda, inputs | {"v": inputs["v"].detach().bfloat16().requires_grad_()})
    assert equal(got[:2], chunk_kda(**inputs | {name: inputs[name].bfloat16() for name in "qkv"}))
    assert [x.dtype for x in got[:3]] == [torch.bfloat16, torch.float32, torch.float32]


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("packed", [False, True])
def test_a_cuda_graph_replays_on_new_values(kda, packed, make):
    inputs = make(torch.bfloat16, T=150, lengths=(70, 80) if packed else None)
    other = make(torch.bfloat16, T=150, seed=1, lengths=(1, 140) if packed else None)
    leaves(inputs), leaves(other)
    expected = results(kda, other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(kda, inputs)
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor):
            x.detach().copy_(other[name].detach())
    graph.replay()
    assert equal(captured, expected)


@BOTH
def test_the_fixed_length_path_never_waits_for_the_gpu(kda, make, no_sync):
    inputs = make(torch.bfloat16, T=150)
    leaves(inputs)
    with no_sync():
        got = results(kda, inputs)
    assert all(x.isfinite().all() for x in got)
