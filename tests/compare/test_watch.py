import collections
import concurrent.futures
import contextlib
import copy
import random
import shlex
import sys
import threading

import own_op
import pytest
import torch
import transformers
import watched_ranks
from click.testing import CliRunner
from helpers import ROOT, python
from torch import nn

import compare
import torch_impl
from compare.cli import main
from compare.dumps.watching.flags import Flags

both_ways = pytest.mark.parametrize("every_module", [False, True], ids=["rerun", "flags"])


def gpt2(device, reentrant=None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def llama(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, attn_implementation="eager", **sizes)
    return transformers.LlamaForCausalLM(config).to(device).train()


def train(model, optimizer, steps=3, at=lambda step: None, accumulate=1, autocast=None, scaler=None):
    device, losses = next(model.parameters()).device, []
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for step in range(steps):
        at(step)
        for _ in range(accumulate):
            tokens = torch.randint(50, (2, 8), device=device)
            with torch.autocast(device.type, autocast, enabled=bool(autocast)):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss /= accumulate
            scaler.scale(loss).backward()
            losses.append(loss.detach())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.stack(losses)


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy * torch.nan


class Planted(nn.Module):
    def __init__(self, phase, armed=False):
        super().__init__()
        self.phase, self.armed = phase, armed

    def forward(self, x):
        if not self.armed:
            return x.tanh()
        return BadBackward.apply(x.tanh()) if self.phase == "backward" else x.tanh() * torch.nan


def plant(model, name, phase, step=1):
    model.set_submodule(name, planted := Planted(phase))
    return lambda now: setattr(planted, "armed", now >= step)


def replay(capsys, *more):
    """The command that was printed."""
    result = CliRunner().invoke(main, [*shlex.split(capsys.readouterr().err.rpartition("run: kerntwin ")[2]), *more])
    assert result.exit_code == 1, result.output
    return result.stdout


@both_ways
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_planted_fault_is_found_and_nothing_changes(tmp_path, device, capsys, phase, reentrant, every_module):
    def run(watching):
        model = gpt2(device, reentrant)
        optimizer, arm = torch.optim.AdamW(model.parameters()), plant(model, "transformer.h.1.mlp.act", phase, step=2)
        with watching(model, optimizer) as watch:
            losses = train(model, optimizer, 4, arm, accumulate=2, autocast=torch.bfloat16)
        assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.transformer.h.modules())
        return watch, (losses, model.state_dict(), torch.rand(2, device=device))

    watch, results = run(lambda model, optimizer: compare.watch(model, tmp_path, optimizer, every_module=every_module))
    torch.testing.assert_close(results, run(lambda *_: contextlib.nullcontext())[1], rtol=0, atol=0, equal_nan=True)
    assert watch.found == ("transformer.h.1.mlp.act", phase, tmp_path / f"step2-rank0-{phase}.pt", 2, None)
    assert replay(capsys).startswith(f"not_finite: In the {phase} of transformer.h.1.mlp.act (Planted), at step 2:")


@both_ways
def test_a_parameter_gradient_and_a_parents_own_code(tmp_path, device, capsys, every_module):
    model = llama(device)
    model.model.layers[0].mlp.act_fn = own_op.Gain(0.0).to(device)
    with compare.watch(model, tmp_path, every_module=every_module) as watch:
        train(model, torch.optim.SGD(model.parameters()), 1)
    assert watch.found[:2] == ("model.layers.0.mlp.act_fn", "backward")
    assert replay(capsys, "--kernel", "own_op:Gain").startswith("unstable_math")

    model = llama(device).half()
    for projection in (model.model.layers[1].mlp.gate_proj, model.model.layers[1].mlp.up_proj):
        projection.weight.data *= 1e4  # Each is finite, and their product is not.
    with compare.watch(model, tmp_path, every_module=every_module) as watch:
        train(model, torch.optim.SGD(model.parameters()), 1)
    assert watch.found[:2] == ("model.layers.1.mlp", "forward")
    assert "It is finite in fp32" in compare.replay_dump(watch.found.path, kernel=llama("cpu")).run["sentence"]
    with pytest.raises(ValueError, match="is not the dump's LlamaMLP"):
        compare.replay_dump(watch.found.path, kernel=own_op.Gain)


def test_the_step_that_did_it(tmp_path, device, capsys):
    model = gpt2(device).half()
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)  # In fp16 its epsilon is 0.
    before = model.transformer.wte.weight.detach().clone()
    with compare.watch(model, tmp_path, optimizer) as watch:
        train(model, optimizer, 2)
    assert watch.found[:2] == ("transformer.wte", "step") and watch.found.step == 0
    assert torch.equal(compare.load_dump(watch.found.path)["param"], before.cpu())
    assert replay(capsys, "--kernel", "torch.optim:Adam").startswith(
        "dtype_overflow: In Adam's step on transformer.wte.w"
    )


@pytest.mark.parametrize("max_copy_gib", [4, 0])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_flags_that_are_never_ready_early_cost_one_wait_a_step(tmp_path, device, monkeypatch, phase, max_copy_gib):
    """As on a GPU that lags behind. By the time that the flag is read, a step has filled the parameters with NaN."""
    waits, values = [], Flags.values
    monkeypatch.setattr(Flags, "is_ready", lambda flags: False)
    monkeypatch.setattr(Flags, "wait", lambda flags: waits.append(sys._getframe(1).f_code is not values.__code__))
    monkeypatch.setattr(Flags, "values", lambda flags: (torch.ones(1, device=device).item(), values(flags))[1])
    model = gpt2(device)
    parameters, arm = list(model.parameters()), plant(model, "transformer.h.1.mlp.act", phase, step=2)
    optimizers = [torch.optim.AdamW(parameters[:9]), torch.optim.SGD(parameters[9:])]
    with compare.watch(model, tmp_path, optimizers, every_module=False, max_copy_gib=max_copy_gib) as watch:
        for step in range(4):
            arm(step)
            model.zero_grad()
            model(input_ids=(tokens := torch.randint(50, (2, 8), device=device)), labels=tokens).loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            assert sum(waits) == step + (not max_copy_gib) or watch.found
        assert watch.found[:2] == ("transformer.h.1.mlp.act", phase) and watch.found.step == 2


def test_a_step_with_a_closure_and_one_too_large_to_copy(tmp_path, device, capsys):
    model = nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.inf)
    with compare.watch(model, tmp_path, optimizer, max_copy_gib=0) as watch:
        optimizer.step(lambda: model(torch.ones(2, device=device)).sum().backward())
    assert watch.found[:2] == ("", "step") and "raise max_copy_gib" in replay(capsys)


def test_our_optimizers_step_gets_its_diagnosis(tmp_path, device, capsys):
    model = nn.Linear(4, 9, bias=False).to(device)
    optimizer = torch_impl.PSGDQuad(model.parameters())
    with compare.watch(model, tmp_path, optimizer):
        for step in range(2):
            model(torch.randn(3, 4, device=device)).sum().backward()
            if step:
                optimizer.state[model.weight]["Q1"][0, 0] = torch.nan
            optimizer.step()
    assert "Q1 has 1 NaN" in replay(capsys)


class Mixer(nn.Module):
    def forward(self, x):
        q = x.view(1, 40, 2, 16)
        return torch_impl.fused_recurrent_kda(q, 30 * q, q, 0 * q, torch.ones_like(q[..., 0]))[0] + 1


class Activation(nn.Module):
    def forward(self, x):
        return own_op.softplus(x + 100) * 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "diagnosis"), [(Mixer, "unstable_math"), (Activation, "kernel_fault")])
def test_an_op_inside_a_module_gets_its_diagnosis(tmp_path, device, capsys, kind, diagnosis):
    model = nn.Sequential(nn.Linear(4, 32), kind()).to(device).requires_grad_(kind is Activation)
    with compare.watch(model, tmp_path) as watch:
        y = model(torch.randn(40, 4, device=device))
        if y.requires_grad:
            y.sum().backward()
    assert watch.found.module == "1" and replay(capsys).startswith(diagnosis)


class Mask(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), -torch.inf)


class Log(nn.Module):
    def forward(self, x):
        return (x * torch.arange(4, device=x.device)).abs().log()


@both_ways
def test_minus_infinity_counts_only_once_it_leads_to_trouble(tmp_path, device, every_module):
    def found(*layers, x=None):
        model = nn.Sequential(nn.Linear(4, 4), *layers).to(device)
        with compare.watch(model, tmp_path, every_module=every_module) as watch:
            model(torch.randn(4, 4, device=device) if x is None else x.to(device)).exp().sum().backward()
        return watch.found and watch.found[:2]

    assert found(Mask(), nn.Softmax(-1), Mask()) is None
    assert found(Mask(), nn.Softmax(-1), Planted("forward", True)) == ("3", "forward")
    assert found(Log(), nn.LayerNorm(4)) == ("1", "forward")
    assert found(x=torch.full((4, 4), torch.nan)) == ("", "forward")
    assert (
        compare.replay_dump(max(tmp_path.iterdir(), key=lambda x: x.stat().st_mtime_ns)).run["diagnosis"] == "bad_input"
    )


def test_a_bad_loss_is_laid_outside_the_model(tmp_path, device, capsys):
    model = nn.Sequential(nn.Linear(4, 4)).to(device)
    with compare.watch(model, tmp_path) as watch:
        (0 * model(torch.ones(4, device=device))).sqrt().sum().backward()
    assert watch.found[:2] == ("", "backward") and "dy has 4 NaN" in replay(capsys)


@both_ways
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_grad_scaler_hides_overflows_and_no_fault(tmp_path, device, phase, every_module):
    model, scaler = gpt2(device), torch.amp.GradScaler(device, init_scale=2.0**24, backoff_factor=2.0**-8)
    optimizer, arm = (
        torch.optim.AdamW(model.parameters()),
        plant(model, "transformer.h.0.mlp.act", phase, 3 if phase else 9),
    )
    with compare.watch(model, tmp_path, optimizer, every_module=every_module) as watch:
        train(model, optimizer, 4, arm, autocast=torch.float16, scaler=scaler)
    assert scaler.get_scale() < 2.0**24
    assert (watch.found and watch.found[:2]) == (phase and ("transformer.h.0.mlp.act", phase))


class Once(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (torch.nan if self.calls == 2 else random.random())


@pytest.mark.parametrize(("every_module", "module"), [(True, "2"), (False, "")])
def test_a_fault_that_does_not_repeat_and_state_that_a_rerun_would_change(
    tmp_path, device, capsys, every_module, module
):
    first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Once()).to(device)
    second, x = copy.deepcopy(first), torch.randn(3, 4, device=device)

    def run(model):
        random.seed(0)
        return [model(x) for _ in range(3)], model.state_dict(), model[2].calls, random.random()

    with compare.watch(first, tmp_path, every_module=every_module) as watch:
        watched = run(first)
    torch.testing.assert_close(watched, run(second), rtol=0, atol=0, equal_nan=True)
    assert watch.found[:2] == (module, "forward") and "did not happen again" in capsys.readouterr().err


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("given", ["wrapper", "model", "compiled in place"])
def test_under_torch_compile(tmp_path, device, given, phase):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), Planted(phase), nn.Linear(4, 1))

        def forward(self, x):
            return self.layers(x)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, graphs = Net().to(device), []
    model = model.layers if given == "model" else model  # torch treats its own classes otherwise.
    planted, optimizer = next(x for x in model.modules() if isinstance(x, Planted)), torch.optim.SGD(model.parameters())
    options = {"backend": backend, "fullgraph": True}
    called = (model.compile(**options) or model) if given == "compiled in place" else torch.compile(model, **options)
    with compare.watch(called if given == "wrapper" else model, tmp_path, optimizer) as watch:
        for step in range(4):
            planted.armed = step == 3
            called(torch.ones(2, 4, device=device)).sum().backward()
            optimizer.step()
    assert (model.get_submodule(watch.found.module), watch.found.phase, len(graphs)) == (planted, phase, 2)


def test_under_ddp_only_the_rank_at_fault_reports(tmp_path):
    result = python(ROOT / "tests/watched_ranks.py", tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(x.name for x in tmp_path.glob("*.pt")) == [
        "step0-rank0-forward.pt", "step0-rank1-forward.pt", "step1-rank1-backward.pt",
    ]  # fmt: skip
    assert (
        "rank 0 has bad gradients" in result.stderr
        and "backward of module.2 (Gain), at step 1 on rank 1" in result.stderr
    )


def test_under_fully_shard_and_tensor_parallelism_the_first_rank_and_module_are_named(tmp_path):
    result = python(ROOT / "tests/watched_ranks.py", tmp_path, "sharded")
    assert result.returncode == 0, result.stderr
    assert "not every rank watches" in result.stderr and "That rank has written" in result.stderr
    for layout in ("fsdp", "tp"):
        report = compare.replay_dump(tmp_path / layout / "step13-rank1-backward.pt", kernel=watched_ranks.Trap)
        assert report.run["diagnosis"] == "unstable_math"
        assert compare.replay_dump(tmp_path / layout / "step2-rank1-forward.pt").run["diagnosis"] == "bad_input"


@pytest.mark.slow
@pytest.mark.parametrize(("how", "ranks"), [("on_two_dimensions", 4), ("a_transformer", 2)])
def test_on_a_mesh_of_two_dimensions_and_on_a_sharded_transformer(tmp_path, how, ranks):
    result = python(ROOT / "tests/watched_ranks.py", tmp_path, how, ranks)
    assert result.returncode == 0, result.stderr


class Small(nn.Module):
    """`during` is called in the middle of each forward."""

    def __init__(self, phase="forward"):
        super().__init__()
        self.layers, self.head = nn.Sequential(nn.Linear(4, 4), Planted(phase)), nn.Linear(4, 1)
        self.during = lambda x: None

    def forward(self, x):
        x = self.layers(x)
        self.during(x)
        return self.head(x)


def small_steps(model, optimizer, count=1, call=None):
    for _ in range(count):
        optimizer.zero_grad()
        (model if call is None else call)(torch.ones(2, 4, device=model.head.weight.device)).sum().backward()
        optimizer.step()


def assert_still_watching(model, optimizer, watch, capsys, call=None):
    small_steps(model, optimizer, 2, call)
    assert watch.found is None and "kerntwin" not in capsys.readouterr().err
    model.layers[1].armed = True
    small_steps(model, optimizer, 3, call)
    assert watch.found[:2] == ("layers.1", model.layers[1].phase) and watch.found.path.exists()


@both_ways
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["forward", "backward", "step", "the watch's own code"])
def test_it_keeps_watching_after_a_caught_exception(tmp_path, device, capsys, where, error, every_module):
    def fail(*args):
        raise error

    model = Small("backward").to(device)
    optimizer = torch.optim.SGD(model.parameters())
    with compare.watch(model, tmp_path, optimizer, every_module=every_module) as watch:
        small_steps(model, optimizer)
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack, pytest.raises(error):
            if where == "step":
                stack.enter_context(optimizer.register_step_pre_hook(fail))
            elif where == "the watch's own code":
                patch.setattr(Flags, "values", fail)
            else:
                patch.setattr(model, "during", fail if where == "forward" else lambda x: x.register_hook(fail))
            small_steps(model, optimizer, 3)
        assert_still_watching(model, optimizer, watch, capsys)


def test_a_rerun_that_is_interrupted_is_made_again(tmp_path, device):
    def interrupt_once(x):
        if threading.current_thread() is not threading.main_thread():
            model.interrupts.pop()()

    def interrupt():
        raise KeyboardInterrupt

    model = Small().to(device)
    model.during, model.interrupts, model.layers[1].armed = interrupt_once, collections.deque([int] * 2), True
    model.interrupts.append(interrupt)
    with compare.watch(model, tmp_path) as watch, pytest.raises(KeyboardInterrupt):
        model(torch.ones(4, device=device)).sum().backward()
    assert watch.found[:2] == ("layers.1", "forward")


@both_ways
@pytest.mark.parametrize("strict", [False, True])
def test_it_keeps_watching_after_an_export(tmp_path, device, capsys, strict, every_module):
    model = Small().to(device)
    optimizer = torch.optim.SGD(model.parameters())
    with compare.watch(model, tmp_path, optimizer, every_module=every_module) as watch:
        torch.export.export(model, (torch.ones(2, 4, device=device),), strict=strict)
        assert_still_watching(model, optimizer, watch, capsys)


def in_a_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@both_ways
@pytest.mark.parametrize("with_grad", [False, True])
def test_an_evaluation_thread_that_overlaps_every_call(tmp_path, device, capsys, with_grad, every_module):
    """Its calls begin in the middle of the loop's forward and end in the middle of its backward."""
    model, entered, may_end = Small("backward").to(device), threading.Semaphore(0), threading.Semaphore(0)
    optimizer, evaluations = torch.optim.SGD(model.parameters()), []
    pool = concurrent.futures.ThreadPoolExecutor(1, "evaluation")

    def evaluate():
        with torch.set_grad_enabled(with_grad):
            return model(torch.full((5, 4), torch.nan, device=device))

    def end_evaluation(gradient):
        may_end.release()
        assert evaluations[-1].result(60).isnan().all()

    def during(x):
        if threading.current_thread() is threading.main_thread():
            evaluations.append(pool.submit(evaluate))
            assert entered.acquire(timeout=60)
            x.register_hook(end_evaluation)
        elif threading.current_thread().name.startswith("evaluation"):
            entered.release()
            assert may_end.acquire(timeout=60)

    model.during = during
    with pool, compare.watch(model, tmp_path, optimizer, every_module=every_module) as watch:
        assert_still_watching(model, optimizer, watch, capsys)
    assert len(evaluations) == 5


@both_ways
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_loop_in_a_thread_of_its_own_is_watched_from_its_first_call(tmp_path, device, with_optimizer, every_module):
    model = Small().to(device)
    optimizer, model.layers[1].armed = torch.optim.SGD(model.parameters()), True
    with compare.watch(model, tmp_path, optimizer if with_optimizer else None, every_module=every_module) as watch:
        in_a_thread(lambda: small_steps(model, optimizer))
    assert watch.found[:2] == ("layers.1", "forward") and watch.found.step == 0


@both_ways
@pytest.mark.parametrize("how", ["a function", "a graph break", "one layer", "after the watch began"])
def test_other_ways_to_compile(tmp_path, device, capsys, how, every_module):
    torch.compiler.reset()
    model = Small("backward").to(device)
    optimizer, call = torch.optim.SGD(model.parameters()), None
    if how == "a function":
        call = torch.compile(lambda x: model(2 * x).square(), backend="aot_eager")
    elif how == "a graph break":
        model.layers[0].register_forward_hook(lambda *args: torch._dynamo.graph_break())
        call = torch.compile(model, backend="aot_eager")
    elif how == "one layer":
        model.head.compile(backend="aot_eager")
    with compare.watch(model, tmp_path, optimizer, every_module=every_module) as watch:
        if how == "after the watch began":
            call = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_still_watching(model, optimizer, watch, capsys, call)
    assert (model if call is None else call)(torch.ones(2, 4, device=device)).shape == (2, 1)


def test_two_watches_may_end_in_any_order(tmp_path, capsys):
    first, second, torch_call = Small(), Small(), nn.Module.__call__
    with contextlib.ExitStack() as early:
        early.enter_context(compare.watch(first, tmp_path))
        with compare.watch(second, tmp_path) as watch:
            early.close()
            assert_still_watching(second, torch.optim.SGD(second.parameters()), watch, capsys)
    assert nn.Module.__call__ is torch_call


@pytest.mark.gpu
@both_ways
def test_it_waits_once_in_a_step(tmp_path, no_sync, monkeypatch, every_module):
    model, waits = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)).cuda(), []
    optimizer, x, wait = torch.optim.AdamW(model.parameters()), torch.ones(2, 4).cuda(), torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    with compare.watch(model, tmp_path, optimizer, every_module=every_module), no_sync():
        for step in range(3):
            for _ in range(3):
                torch.cuda._sleep(10**8)  # So no flag is ready early.
                model(x).sum().backward()
            optimizer.step()
            assert len(waits) <= step + 1
    assert waits


def test_wrong_arguments_and_a_folder_that_fills_up(tmp_path, capsys, monkeypatch):
    with pytest.raises(TypeError, match="model: expected"):
        compare.watch(len, tmp_path)
    with pytest.raises(TypeError, match="optimizer: expected"):
        compare.watch(nn.Tanh(), tmp_path, len)

    def full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", full)
    with compare.watch(model := Planted("forward", True), tmp_path) as watch:
        model(torch.ones(1))
    assert watch.found[:3] == ("", "forward", None) and not list(tmp_path.iterdir())
    assert "No space left" in capsys.readouterr().err
