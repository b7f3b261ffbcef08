"""The CUDA kernels of `chunk_kda`: on a Hopper card, or else from the same source in tests/emulator."""

import random
import sys
from unittest import mock

import pytest
import torch
from emulator import Fault, emulating
from helpers import names, on, one_case, relative_error
from kda_cuda import results
from sass import disassemble, dump

import compare
from compare.harness.conditions import allowing_tf32
from compare.ops.kda import KDA_CHUNK
from compare.ops.kda.inputs import KdaInputs
from compare.ops.kda.pools import PoolInputs
from torch_impl import chunk_kda, nvrtc, plan
from torch_impl.kda.hopper import launch
from torch_impl.kda.paths import forcing
from torch_impl.kda.routes import (
    CHUNKWISE,
    FUSED_128,
    NARROW_SEGMENTS,
    RELAYS,
    SEGMENTED,
    TRITON_CHUNKS,
    backward_route,
    forward_route,
)
from torch_impl.kda.scan_paths import CUDA_SCANS, SEGMENTED_SCANS, WIDE_SCAN
from torch_impl.kda.validate import validate
from torch_impl.launch import Card

BF16 = torch.bfloat16
TOKENS = ("q", "k", "v", "g", "beta")
LOAD = nvrtc.load.__wrapped__  # The emulator replaces it.


def unaligned(x):
    return x.new_zeros((*x.shape[:-1], x.shape[-1] + 1))[..., 1:].copy_(x)


def test_they_pass_the_gate(launched):
    """In one test, so that the reference compiles once."""
    for regime in ("model", "steep"):
        compare.assert_matches(one_case("kda_chunk", KdaInputs(regime, 85, 1, 128, 128), BF16))
    assert set(names(launched)) == {"forward", "prepare", "scans", "grad_keys"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "change"),
    [
        (KdaInputs("unnormed", 40, 1, 128, 128, B=2, v_first=True), lambda x: {}),
        (
            KdaInputs("spike", 70, 1, 128, 128, group=2, lengths=(66, 0, 2)),
            lambda x: {"beta": x["beta"].half(), "A_log": x["A_log"].half(), "dt_bias": x["dt_bias"].to(BF16)},
        ),
        (KdaInputs("model", 9, 1, 128, 128, state=False, negative=True), lambda x: {"scale": 0.0}),
        (KdaInputs("saturated", 20, 2, 64, 128), lambda x: {}),
    ],
    ids=["given-fp32-gate", "packed-with-narrow-parameters", "zero-scale", "saturated-K64-V128"],
)
def test_they_agree_with_the_triton_kernels_which_take_unaligned_rows(launched, draw, device, inputs, change):
    inputs = on(device, inputs(draw(BF16)))
    inputs |= change(inputs)
    from_triton = results(inputs | {"k": unaligned(inputs["k"])})
    assert not launched
    errors = [relative_error(x, y) for x, y in zip(results(inputs), from_triton, strict=True)]
    assert names(launched) == ["forward", "prepare", "scans", "grad_keys"]
    assert max(errors) < 0.02  # A few roundings; the gate is the judge of accuracy.


def test_a_gate_of_minus_infinity_resets_the_state_and_nan_is_not_swallowed(launched, draw, device):
    inputs = on(device, KdaInputs("plain", 40, 1, 128, 128)(draw(BF16)))
    inputs["g"][:, 20] = -torch.inf
    fresh, _ = chunk_kda(*(inputs[name][:, 20:] for name in TOKENS))
    assert relative_error(chunk_kda(**inputs)[0][:, 20:], fresh) < 0.01
    inputs["g"][0, 20, 0, 3] = torch.nan
    assert chunk_kda(**inputs)[0][:, 20:].isnan().all()
    assert names(launched) == ["forward"] * 3


@pytest.mark.interpreter
def test_the_emulator_shows_a_missing_wait_and_one_that_never_ends(launched, draw):
    inputs = KdaInputs("model", 40, 1, 128, 128)(draw(BF16))
    assert chunk_kda(**inputs)[0].isfinite().all()
    with emulating(edit=("finish_copies<0>();\n    arrive", "arrive")):
        assert not chunk_kda(**inputs)[0].isfinite().all()
    with emulating(edit=("arrive(stage.empty);", "")), pytest.raises(Fault, match="wait for ever"):
        chunk_kda(**inputs)


@pytest.mark.interpreter
@pytest.mark.parametrize("v_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_short_sequences_prefetch_each_line_of_a_later_state_and_no_other_slot(launched, draw, v_first):
    """Here a prefetch leaves a NaN. Program i fetches for i + 32, unless either is padding, with a slot of -1."""
    inputs = KdaInputs("model", 1, 1, 64, 64, B=35, v_first=v_first)(draw(BF16))
    pool, slots = torch.zeros(40, 1, 64, 64), torch.tensor([0, 1, *[-1] * 30, 37, -1, 36])
    with emulating(edit=("prefetch(const void*) {}", "prefetch(const void* p) { *(u32*)p = ~0u; }")):
        chunk_kda(**inputs | {"initial_state": pool, "ssm_state_indices": slots, "inplace_final_state": False})
    expected = torch.zeros_like(pool, dtype=torch.bool)
    expected[37, ..., ::32] = True
    assert torch.equal(pool.isnan(), expected)


@pytest.mark.interpreter
def test_nvrtc_compiles_them_and_names_an_error(launched, draw, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    results(KdaInputs("model", 1, 1, 128, 128)(draw(BF16)))
    kernels, library = [call.args[0].kernel for call in launched], nvrtc.compiler()
    assert [nvrtc.build(kernel, library)[:4] for kernel in kernels] == [b"\x7fELF"] * 4
    kernel = kernels[1]
    *others, second_last, last = kernel.layout
    for change, message in (
        ({"shared_bytes": 1024}, "static assertion failed"),
        ({"layout": (*others, last, second_last)}, "disagree on the place or the kind of keep"),
        ({"layout": (*others, second_last, ("keep", "d"))}, "disagree on the place or the kind of keep"),
        ({"layout": (*others, second_last)}, "the launch leaves out a field"),
    ):
        with pytest.raises(RuntimeError, match=f"(?s)could not compile prepare.cu.*{message}"):
            nvrtc.build(kernel._replace(**change), library)


@pytest.mark.interpreter
def test_the_wide_forward_starts_with_all_the_registers_that_its_warps_trade(launched, draw):
    """With fewer, the consumers would wait for theirs for ever."""
    with forcing(FUSED_128):
        chunk_kda(**KdaInputs("model", 1, 1, 128, 128)(draw(BF16)))
    cubin = nvrtc.build(launched[0].args[0].kernel, nvrtc.compiler())
    assert f"REG:{(200 + 2 * 152) // 3} " in dump(cubin, "-res-usage")


@pytest.mark.parametrize(
    ("B", "T", "H", "dtype", "forward", "scans"),
    [
        (1, 511, 4, BF16, "fused-64", "cuda-scans-64"),
        (2, 1024, 8, BF16, "relay-3-to-2x64", "cuda-scans-64"),
        (1, 2048, 4, BF16, "narrow-segments", "cuda-scans-64"),
        (1, 32768, 4, BF16, "segmented", "segmented-scans"),
        (1, 16384, 8, BF16, "segmented", "cuda-scans-64"),
        (1, 8192, 12, BF16, "segmented", "cuda-scans-64"),
        (1, 2048, 20, BF16, "relay-3-to-2x64", "cuda-scans-64"),
        (1, 2047, 32, BF16, "fused-64", "cuda-scans-64"),
        (1, 8192, 32, BF16, "relay-2-to-1x128", "cuda-scans-64"),
        (2, 2048, 33, BF16, "relay-1-to-1x128", "cuda-scans-128"),
        (1, 2048, 67, BF16, "fused-128", "cuda-scans-128"),
        (1, 8192, 4, torch.float16, "segmented", "segmented-scans"),
        (1, 2047, 32, torch.float16, "fused-64", "narrow-scan"),
        (1, 2048, 32, torch.float16, "chunkwise", "paired-scans"),
        (2, 2048, 32, torch.float16, "fused-64", "wide-scan"),
    ],
)
def test_each_size_takes_the_path_that_is_fastest_on_an_h100(launched, device, B, T, H, dtype, forward, scans):
    q = torch.zeros(1, 1, 1, 128, dtype=dtype, device=device).expand(B, T, H, -1)
    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
    p = validate(q=q, k=q, v=q, g=q, beta=q[..., 0], A_log=torch.zeros(H, device=device), **fused)
    assert (forward_route(p)[0], backward_route(p)) == (forward, ("cuda-chunks", scans))


@pytest.mark.parametrize(
    ("inputs", "dtype"),
    [
        (KdaInputs("lasting", 560, 1, 64, 64, lengths=(390, 0, 20, 130), fresh=(3,)), BF16),
        pytest.param(KdaInputs("lasting", 390, 2, 128, 128, B=2, v_first=True), BF16, marks=pytest.mark.slow),
        pytest.param(KdaInputs("steep", 270, 1, 128, 256, state=False), BF16, marks=pytest.mark.slow),
        pytest.param(KdaInputs("model", 390, 1, 64, 64, group=2), torch.float16, marks=pytest.mark.slow),
    ],
    ids=["ragged", "batch", "steep-V256", "fp16"],
)
def test_segments_pass_the_gate_in_both_passes(launched, inputs, dtype):
    """Each has a segment in the middle, whose M is composed in both directions."""
    with forcing(SEGMENTED, SEGMENTED_SCANS):
        compare.assert_matches(one_case("kda_chunk", inputs, dtype))
    passes = [dict(call.args[0].kernel.defines).get("PASS") for call in launched]
    assert [x for x in passes if x is not None][:3] == [1, 2, 1]  # the maps, the replay, and the backward's maps


@pytest.mark.parametrize(
    "inputs",
    [
        KdaInputs("lasting", 400, 1, 128, 128, lengths=(321, 0, 66), v_first=True),
        KdaInputs("model", 70, 1, 64, 128, B=2, group=2, state=False),
        KdaInputs("bounded", 140, 1, 256, 128),
        KdaInputs("model", 70, 1, 136, 40, v_first=True),
    ],
    ids=["ragged", "K64", "K256", "K136"],
)
def test_the_scans_agree_with_those_in_triton(launched, draw, device, inputs):
    """The first has more chunks than shared memory holds. The two differ only in the order of some fp32 sums."""
    inputs, found = on(device, inputs(draw(BF16))), []
    for path in (WIDE_SCAN, *CUDA_SCANS[inputs["k"].shape[3] > 128 :]):
        with forcing(path):
            found.append(results(inputs))
    assert max(map(relative_error, found[1], found[0])) < 1e-3 and all(map(torch.equal, found[1], found[-1]))
    assert names(launched).count("scans") == len(found) - 1


@pytest.mark.parametrize(
    ("inputs", "tf32", "limit"),
    [
        (KdaInputs("lasting", 170, 1, 128, 64, lengths=(131, 0, 32), v_first=True), False, 2e-6),
        (KdaInputs("model", 40, 1, 128, 32, B=2, group=2, state=False), True, 2e-3),
    ],
    ids=["ragged", "batch-tf32"],
)
def test_the_fp32_scans_agree_with_those_in_triton(launched, draw, device, inputs, tf32, limit):
    """The first has more chunks than shared memory holds."""
    inputs = on(device, inputs(draw(torch.float32)))
    with allowing_tf32(tf32):
        found = results(inputs)
        assert names(launched) == ["fp32_scans"]
        with forcing(WIDE_SCAN):
            assert max(map(relative_error, found, results(inputs))) < limit
    assert dict(launched[0].args[0].kernel.defines)["PRODUCTS"] == (1 if tf32 else 3) and len(launched) == 1


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_heads_of_other_sizes_read_nothing_beside_their_channels(launched, draw, device, seed, dtype):
    """NaN follows each row, and each head of the initial state."""
    generator = random.Random(seed)
    K, V = generator.randrange(32, 128, 8), generator.randrange(32, 200, 8)
    regime = generator.choice(["model", "bounded", "steep", "plain"])
    inputs = on(device, KdaInputs(regime, 75, 2, K, V, lengths=(66, 5), v_first=seed % 2 == 1)(draw(dtype)))
    with forcing(CHUNKWISE, TRITON_CHUNKS):
        expected = results(inputs)
    for name in (*"qkvg", "initial_state"):
        *_, rows, columns = inputs[name].shape
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, 64, 0, 64), value=torch.nan)[..., :rows, :columns]
    assert max(map(relative_error, results(inputs), expected)) < (0.02 if dtype == BF16 else 0.004)
    assert names(launched) == ["forward", "prepare", *["scans"] * (dtype == BF16), "grad_keys"]


def test_with_no_tokens_the_gradient_of_the_state_passes_through(launched, draw, device):
    inputs = on(device, KdaInputs("model", 0, 2, 128, 128)(draw(BF16)))
    start = inputs["initial_state"].requires_grad_()
    _, final = chunk_kda(**inputs)
    assert torch.equal(torch.autograd.grad(final, start, 2 * start)[0], 2 * start)
    assert "scans" in names(launched)


def test_a_sequence_keeps_its_gradients_if_the_cotangent_of_the_next_is_nan(launched, draw, device):
    inputs = on(device, KdaInputs("model", 30, 1, 128, 128, lengths=(9, 21), state=False)(draw(BF16)))
    leaves = [inputs[name].requires_grad_() for name in TOKENS]
    o, _ = chunk_kda(**inputs)
    cotangent = torch.ones_like(o)
    clean = torch.autograd.grad(o, leaves, cotangent, retain_graph=True)
    cotangent[:, 9:] = torch.nan
    for found, expected in zip(torch.autograd.grad(o, leaves, cotangent), clean, strict=True):
        assert torch.equal(found[:, :9], expected[:, :9]) and found[:, 9:].isnan().any()


def test_a_program_that_takes_several_chunks_gives_the_bits_of_one_that_takes_one(launched, draw, device):
    """Each head has seven slots for chunks, of which the last two are unused."""
    inputs = on(device, KdaInputs("steep", 260, 1, 128, 128, group=2, lengths=(130, 0, 65))(draw(BF16)))
    found = []
    for multiprocessors in (1, 132):
        with (
            mock.patch.object(launch, "card", return_value=Card(multiprocessors, 232_448, True)),
            mock.patch.dict("torch_impl.plan._kept", clear=True),
        ):
            found.append(results(inputs))
    assert all(map(torch.equal, *found))
    assert [call.args[1] for call in launched if call.args[0].kernel.source.stem == "grad_keys"] == [2, 14]


@pytest.mark.interpreter
def test_the_backward_spills_no_register(launched, draw):
    """A spilled one comes back only after all the copies that are under way, which costs up to a tenth."""
    for regime in ("model", "plain"):
        results(KdaInputs(regime, 1, 1, 128, 128)(draw(BF16)))
    for call in launched:
        lines = disassemble(nvrtc.build(call.args[0].kernel, nvrtc.compiler())).values()
        assert not any("STL" in line for line in lines), call.args[0].kernel


def test_narrow_segments_give_the_bits_of_wide_ones_of_their_length(launched, draw, device):
    inputs = on(device, KdaInputs("lasting", 400, 1, 128, 128, lengths=(290, 0, 100), fresh=(2,))(draw(BF16)))
    with forcing(SEGMENTED):
        expected = chunk_kda(**inputs)
    with forcing(NARROW_SEGMENTS):
        assert all(map(torch.equal, chunk_kda(**inputs), expected))
    assert [dict(call.args[0].kernel.defines)["SLICE"] for call in launched] == [256, 128, 128, 64]


def test_segments_update_a_pool_in_place(launched, draw, device):
    """The first segment reads the slot that the last one writes."""
    tokens = KdaInputs("lasting", 450, 1, 64, 64, lengths=(0, 300, 140, 5))
    ours, plain = (on(device, PoolInputs(tokens, 4, (2, 2, -1, 0), out=True)(draw(BF16))) for _ in range(2))
    with forcing(SEGMENTED):
        o, pool = chunk_kda(**ours)
    expected, expected_pool = chunk_kda(**plain)
    assert max(relative_error(o, expected), relative_error(pool[2], expected_pool[2])) < 0.01
    assert torch.equal(pool[[0, 1, 3]], expected_pool[[0, 1, 3]]) and not o[:, 300:440].any() and not o[:, 445:].any()


@pytest.mark.parametrize(
    ("relay", "inputs"),
    [
        (RELAYS[0], KdaInputs("steep", 640, 1, 128, 128, lengths=(601, 0, 17))),
        (RELAYS[1], KdaInputs("bounded", 416, 1, 128, 256, v_first=True)),
        (RELAYS[2], KdaInputs("unnormed", 200, 1, 128, 128, group=2)),
        (RELAYS[3], KdaInputs("model", 290, 1, 64, 64, B=2, state=False)),
    ],
    ids=["ragged", "V256", "fp32-gate", "K64"],
)
def test_the_relay_gives_the_bits_of_the_usual_forward(launched, draw, device, relay, inputs):
    """Each is long enough for a producer to come to a second block."""
    inputs = on(device, inputs(draw(BF16))) | {"output_final_state": True}
    expected = chunk_kda(**inputs)
    with forcing(relay):
        assert all(map(torch.equal, chunk_kda(**inputs), expected))
    assert names(launched) == ["forward", "relay"]


@pytest.mark.slow
def test_the_relay_passes_the_gate_on_a_pool(launched):
    with forcing(RELAYS[0]):
        compare.assert_matches("kda_prefill", suite="full", pattern="tuned-narrow-pool-bf16")
    assert set(names(launched)) == {"relay"}


@pytest.mark.interpreter
@pytest.mark.parametrize("wait", ["wait_for(desk.taken, round);", "  finish_products();\n  EACH(j, D / 16) pin"])
def test_the_emulator_shows_a_missing_wait_for_a_copy_or_a_product(launched, draw, wait):
    inputs = KdaInputs("model", 400, 1, 64, 64)(draw(BF16))
    expected, _ = chunk_kda(**inputs)
    with forcing(RELAYS[3]), emulating(edit=(wait, wait.partition(";")[2])):
        assert not torch.equal(chunk_kda(**inputs)[0], expected)


@pytest.mark.interpreter
def test_ptxas_lets_the_relay_decay_its_state_while_the_tensor_cores_read_it(launched, draw):
    """It puts in a wait or a fence wherever it doubts that a register is free, which only costs time."""
    with forcing(RELAYS[1]):
        chunk_kda(**KdaInputs("model", 1, 1, 128, 128)(draw(BF16)))
    lines = disassemble(nvrtc.build(launched[0].args[0].kernel, nvrtc.compiler())).values()
    assert [sum(f"WARPGROUP.{name}" in line for line in lines) for name in ("ARRIVE", "DEPBAR")] == [2, 3]


@pytest.mark.parametrize("broken", ["forward.cu", "grad_keys.cu"])
def test_after_a_failed_compile_the_triton_kernels_run_with_a_warning(launched, draw, device, monkeypatch, broken):
    inputs, build = on(device, KdaInputs("model", 9, 1, 128, 128)(draw(BF16))), nvrtc.build
    with forcing(CHUNKWISE, TRITON_CHUNKS):
        expected = results(inputs)

    def build_with_a_fault(kernel, library):
        if kernel.source.name == broken:
            return build(kernel._replace(shared_bytes=1024), library)
        return build(kernel, library) if device == "cuda" else b""

    monkeypatch.setattr(nvrtc, "build", build_with_a_fault)
    monkeypatch.setattr(nvrtc, "load", LOAD)
    monkeypatch.setattr(nvrtc, "_failures", [])
    if device == "cpu":
        monkeypatch.setattr(nvrtc, "_function", lambda *args: None)
    with mock.patch.dict("torch_impl.plan._kept", clear=True):
        with pytest.warns(UserWarning, match=f"slower Triton kernels.*could not compile {broken}") as caught:
            assert all(map(torch.equal, results(inputs)[1:], expected[1:]))
            plan._kept.clear()  # On a GPU, a forward that did build would go on being used.
            assert all(map(torch.equal, results(inputs), expected))
        with forcing(FUSED_128), pytest.raises(NotImplementedError, match=f"fused-128 .* {broken} failed to build"):
            chunk_kda(**inputs)
    assert len([x for x in caught if "Triton kernels" in str(x.message)]) == 1
    assert names(launched) == ([] if broken == "forward.cu" else ["forward"])


@pytest.mark.parametrize("path", [SEGMENTED, RELAYS[0], FUSED_128, CHUNKWISE], ids=lambda path: path.name)
def test_a_fresh_sequence_reads_no_state_and_an_empty_one_writes_none(launched, draw, device, path):
    inputs = on(device, KdaInputs("model", 20, 1, 128, 128, lengths=(17, 0, 3), fresh=(0, 1))(draw(BF16)))
    pool, has_initial_state = inputs["initial_state"], inputs.pop("has_initial_state")
    with forcing(path):
        o, final = chunk_kda(**inputs | {"initial_state": pool * has_initial_state[:, None, None, None]})
        final[1], pool[0] = pool[1], torch.nan
        got = chunk_kda(**inputs, has_initial_state=has_initial_state, inplace_final_state=True)
    assert all(map(torch.equal, got, (o, final)))


def test_missing_bindings_are_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(UserWarning, match=r"slower Triton kernels.*cuda\.bindings"):
        assert nvrtc.compiler.__wrapped__() is None


@pytest.mark.gpu
@pytest.mark.parametrize("T", [150, 2048])  # The longer one's backward runs its two scans on two streams.
def test_they_replay_in_a_cuda_graph_and_never_wait_for_the_gpu(launched, draw, no_sync, T):
    inputs, other = (on("cuda", KdaInputs("model", T, 2, 128, 128)(draw(BF16, seed))) for seed in (0, 1))
    with no_sync():
        expected = results(other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(inputs)
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor):
            x.copy_(other[name])
    graph.replay()
    assert all(map(torch.equal, captured, expected))
    assert names(launched).count("grad_keys") == 2


def test_each_path_of_the_cuda_backward_is_taken_unforced_by_a_case_of_the_gate(launched, device):
    """The `configs` check forces them on short sequences only. A new limit between two paths can strand one."""
    taken = set()
    for case in KDA_CHUNK.cases:
        if isinstance(x := case.draw, KdaInputs) and case.dtype == BF16 and x.K == x.V == 128 and x.lengths is None:
            q = torch.zeros(1, 1, 1, 128, dtype=BF16, device=device).expand(x.B, x.T, x.H * x.group, -1)
            taken |= set(backward_route(validate(q=q, k=q, v=q, g=q, beta=q[..., 0]))) if case.gradients else set()
    assert {path.name for path in (SEGMENTED_SCANS, *CUDA_SCANS)} <= taken
