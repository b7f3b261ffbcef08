"""How the step is launched: waves, scratch, graphs, and factors in a dtype of their own."""

import copy
import math

import pytest
import torch
from helpers import one_case
from hypothesis import given, settings
from hypothesis import strategies as st
from psgd_steps import assert_same, parameters, saved, train

import compare
from compare.ops.psgd_quad import psgd_inputs
from compare.ops.psgd_quad.bench import LLAMA_1B_BLOCK
from torch_impl import PSGDQuad
from torch_impl.psgd_quad import draws, program, waves
from torch_impl.psgd_quad.step import step_program

BF16, FP32 = torch.bfloat16, torch.float32


def _program(shape, dtype=BF16):
    dense = tuple(n * n <= math.prod(shape) for n in shape)
    return step_program(program.Form(shape, dense, dtype, dtype, dtype, False, True, True, True, torch.device("cpu")))


def _scratch(wave):
    return sum(batch.scratch_bytes for batch in wave)


@pytest.mark.parametrize("layers", [16, 80])
def test_the_scratch_of_llama_does_not_grow_with_its_depth(layers):
    counts = {shape: layers * LLAMA_1B_BLOCK.count(shape) for shape in LLAMA_1B_BLOCK}
    found = waves.in_waves([waves.Batch(_program(shape), list(range(count))) for shape, count in counts.items()])
    assert max(map(_scratch, found)) <= 384 * 2**20


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(2, 9000), st.integers(2, 9000), st.integers(1, 40)), min_size=1, max_size=5))
def test_each_parameter_is_in_one_wave_and_only_one_that_is_alone_may_exceed_the_limit(kinds):
    jobs = iter(range(1000))
    alike = [waves.Batch(_program((m, n)), [next(jobs) for _ in range(count)]) for m, n, count in kinds]
    found = waves.in_waves(alike)
    assert [job for wave in found for batch in wave for job in batch.jobs] == list(range(next(jobs)))
    for wave in found:
        assert _scratch(wave) <= waves.WAVE_BYTES or [len(batch.jobs) for batch in wave] == [1]


def test_the_waves_change_no_bit(device, monkeypatch):
    together = train(PSGDQuad(parameters(device, BF16), 0.1), range(3))
    monkeypatch.setattr(waves, "WAVE_BYTES", 1)
    assert_same(train(PSGDQuad(parameters(device, BF16), 0.1), range(3)), together)


def test_a_step_like_the_last_follows_new_options_and_new_addresses(device):
    """On a GPU, the third step replays a graph. An optimizer that was just loaded has nothing to reuse."""
    optimizer = PSGDQuad(parameters(device, BF16, [(6, 4)]), 0.1)
    (p,) = train(optimizer, range(2))
    for t, options in enumerate([{"lr": 0.3, "damping": 0.5, "maximize": True}, {"whiten_grad": False}], start=2):
        optimizer.param_groups[0].update(options)
        old = [x.data for x in (p, *optimizer.state[p].values()) if torch.is_tensor(x)]
        for x in filter(torch.is_tensor, (p, *optimizer.state[p].values())):
            x.data = x.data.clone()
        before, fresh = copy.deepcopy(old), PSGDQuad([copy.deepcopy(p)])
        fresh.load_state_dict(optimizer.state_dict())
        assert_same(train(optimizer, [t]), train(fresh, [t]))
        assert_same(old, before)


@pytest.mark.parametrize(("shape", "dtype"), [((19, 7), FP32), ((3, 65, 2), BF16)])
def test_no_kernel_reaches_beyond_a_tensor_or_its_scratch(device, monkeypatch, shape, dtype):
    """The interpreter's checks of bounds do not follow a table of addresses, so NaNs are laid around everything."""
    optimizer, padded = (PSGDQuad(parameters(device, dtype, [shape]), 0.1) for _ in range(2))
    expected, (p,) = train(optimizer, range(2)), train(padded, [0])
    p.grad, margins = expected[0].grad, []

    def surrounded(x):
        room = x.new_full((x.numel() + 128,), torch.nan)
        margins.extend([room[:64], room[-64:]])
        return room[64:-64].view(x.shape).copy_(x)

    for x in filter(torch.is_tensor, (p, p.grad, *padded.state[p].values())):
        x.data = surrounded(x.data)
    made, empty = [], torch.empty

    def poisoned(*size, dtype=None, **named):
        x = empty(*size, dtype=dtype, **named)
        if dtype == torch.uint8:
            made.append(x.fill_(0xFF))
        return x

    def with_a_gap(self):
        return [size + 256 for size in self._scratch.values()]

    padded = copy.copy(padded)  # It keeps no schedule.
    monkeypatch.setattr(program.Program, "scratch_sizes", property(with_a_gap))
    monkeypatch.setattr(torch, "empty", poisoned)
    padded.step()
    assert_same([p], expected)
    assert torch.cat([x.double() for x in margins]).isnan().all()
    (scratch,) = made
    assert all((part[-256:] == 0xFF).all() for part in scratch.split(_program(shape, dtype).scratch_sizes))


def test_the_draws_are_those_of_format_1_for_any_seed(device):
    key = draws.Key(2**64 - 3, 2**31 + 5, torch.tensor([7], dtype=torch.int32, device=device))
    got = torch.cat([draws.noise(key, (3,))[0], draws.probe(key, 2, 5)[0, -1, -2:]])
    assert got.tolist() == pytest.approx([-0.0877024, -0.6819037, 0.7503692, 1.2235736, -0.8583453], abs=1e-6)


@pytest.mark.parametrize(("dtype", "factors"), [(FP32, BF16), (BF16, FP32)])
def test_factors_keep_their_own_dtype_through_a_save_and_a_resume(device, dtype, factors):
    whole = PSGDQuad(parameters(device, dtype, [(6, 4)]), 0.1, preconditioner_dtype=factors)
    (p,) = copy.deepcopy(train(whole, [0]))
    resumed = PSGDQuad([p])
    resumed.load_state_dict(saved(whole.state_dict()))
    assert_same(train(resumed, [1]), train(whole, [1]))
    assert_same(resumed.state_dict()["state"], whole.state_dict()["state"])
    assert [resumed.state[p][name].dtype for name in ("momentum", "Q0", "Q1")] == [dtype, factors, factors]


def test_the_dtype_of_the_factors_is_saved_only_if_it_is_set_and_a_bad_one_is_named(device):
    assert "preconditioner_dtype" not in PSGDQuad(parameters(device)).state_dict()["param_groups"][0]
    with pytest.raises(ValueError, match=r"preconditioner_dtype: expected .* got torch.float16"):
        PSGDQuad(parameters(device), preconditioner_dtype=torch.float16)


class NarrowMomentum(PSGDQuad):
    def step(self, closure=None):
        super().step()
        for state in self.state.values():
            state["momentum"].copy_(state["momentum"].bfloat16())


class AlwaysNarrow(PSGDQuad):
    def step(self, closure=None):
        self.param_groups[0]["preconditioner_dtype"] = BF16
        super().step()


def test_the_budget_of_bf16_factors_covers_nothing_else(unexplained):
    narrow, wide = (
        one_case("psgd_quad", psgd_inputs([(8, 8)], 1, preconditioner_dtype=dtype)) for dtype in (BF16, None)
    )
    assert [row.tensor for row in compare.verify(narrow, NarrowMomentum).failures] == ["p0.momentum"]
    assert "p0.update" in [row.tensor for row in compare.verify(wide, AlwaysNarrow).failures]


def test_a_step_with_bf16_factors_replays_as_ok(device, tmp_path):
    optimizer = PSGDQuad(parameters(device, FP32, [(9, 4)]), preconditioner_dtype=BF16)
    (p,) = train(optimizer, [0])
    for held in ({"optimizer": optimizer.state_dict()}, {"state": optimizer.state[p]}):
        torch.save({"param": p, "grad": p.grad, **held}, tmp_path / "step.pt")
        assert compare.replay_dump(tmp_path / "step.pt").run["diagnosis"] == "ok"


@pytest.mark.gpu
def test_a_capture_of_the_step_is_refused_and_a_compiled_step_is_the_same():
    optimizer, compiled = (PSGDQuad(parameters("cuda", BF16), 0.1) for _ in range(2))
    compiled.step = torch.compile(compiled.step, backend="eager")
    assert_same(train(compiled, range(3)), params := train(optimizer, range(3)))
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        params[0].grad.mul_(2)
        optimizer.step()


@pytest.mark.gpu
def test_an_offloaded_optimizer_holds_next_to_nothing_on_the_gpu():
    params = parameters("cuda", BF16, [(768, 768)] * 4)
    before = torch.cuda.memory_allocated()
    train(optimizer := PSGDQuad(params), range(3))
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for x in filter(torch.is_tensor, state.values()):
            x.data = x.data.cpu()
    assert torch.cuda.memory_allocated() - before < 2**16
