"""What `watch` finds beside a first NaN: later faults, batches with no label, finite jumps, and a call by hand."""

import contextlib
import functools
import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils import checkpoint

import compare
from compare.dumps.watching.flags import Flags
from compare.dumps.watching.jumps import History, Reading

both_ways = pytest.mark.parametrize("every_module", [False, True], ids=["rerun", "flags"])


class Trap(nn.Module):
    """The fault comes with the batch, so a rerun shows it however late that is."""

    def forward(self, x, fault):
        forward, backward = fault or (1.0, 1.0)
        return (x * backward + (x * (1 - backward)).detach()) * forward if backward == backward else x + (0 * x).sqrt()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.trap, self.head = nn.Linear(4, 16), nn.Linear(16, 16), Trap(), nn.Linear(16, 3)

    def forward(self, x, labels, fault=None):
        return nn.functional.cross_entropy(self.head(self.trap(self.second(self.first(x).relu()), fault)), labels)


def train(folder, device, events, steps, *, compiled=False, skips=True, watching=True, **options):
    """`events[step]` is a pair of factors for the trap, or a function that may change the model and the batch."""
    torch.manual_seed(0)
    model, before = Net().to(device), {}
    optimizer = torch.optim.AdamW(model.parameters())
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with compare.watch(model, folder, optimizer, **options) if watching else contextlib.nullcontext() as watch:
        for step in range(steps):
            event, x, labels = events.get(step), torch.randn(32, 4, device=device), torch.randint(3, (32,)).to(device)
            if callable(event):
                event(model, x, labels)
            before[step] = {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
            call(x, labels, event if isinstance(event, tuple) else None).backward()
            if not (skips and any(p.grad.isnan().any() for p in model.parameters())):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            else:
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            if event == "dump" and watching:
                assert watch.dump() is watch.findings[-1]
    return watch, model, before


def said(watch):
    return [(found.cause, found.module, found.phase, found.step) for found in watch.findings]


def no_labels(model, x, labels):
    labels.fill_(-100)


NAN_FORWARD, NAN_BACKWARD = (math.nan, 1.0), (1.0, math.nan)


@pytest.fixture(params=[pytest.param("at once", marks=pytest.mark.slow), "late"])
def flags_arrive(request, monkeypatch):
    if request.param == "late":  # As on a GPU that lags behind
        monkeypatch.setattr(Flags, "is_ready", lambda flags: False)


@both_ways
@pytest.mark.usefixtures("flags_arrive")
def test_it_watches_on_up_to_the_stated_number_of_dumps(tmp_path, device, capsys, every_module):
    events = {1: NAN_FORWARD, 2: NAN_BACKWARD, 4: NAN_BACKWARD, 6: NAN_FORWARD}
    watch, _, _ = train(tmp_path, device, events, 8, every_module=every_module, max_dumps=3)
    assert said(watch) == [("not_finite", "trap", *x) for x in [("forward", 1), ("backward", 2), ("backward", 4)]]
    assert watch.found is watch.findings[0] and len(list(tmp_path.iterdir())) == 3
    assert capsys.readouterr().err.count("The watch ends here, since max_dumps is 3.") == 1
    with pytest.raises(ValueError, match="max_dumps: expected a count"):
        compare.watch(Net(), tmp_path, max_dumps=0)


@pytest.mark.usefixtures("flags_arrive")
@pytest.mark.parametrize("max_copy_gib", [4, 0])
def test_spoiled_parameters_are_no_new_finding_and_it_goes_on_from_a_checkpoint(tmp_path, device, max_copy_gib):
    torch.manual_seed(0)
    model, x, labels = Net().to(device), torch.randn(8, 4, device=device), torch.ones(8, device=device).long()
    optimizer, saved = torch.optim.SGD(model.parameters()), {name: p.clone() for name, p in model.state_dict().items()}
    with compare.watch(model, tmp_path, optimizer, every_module=False, max_copy_gib=max_copy_gib) as watch:
        for step in range(9):
            if step == 5:
                model.load_state_dict(saved)
            for fault in ({1: NAN_BACKWARD, 7: NAN_FORWARD}.get(step), None):
                model(x, labels, fault).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert said(watch) == [("not_finite", "trap", "backward", 1), ("not_finite", "trap", "forward", 7)]


def test_with_no_optimizer_a_gradient_that_stays_bad_is_one_finding(tmp_path, device, capsys):
    model, x, labels = Net().to(device), torch.randn(8, 4, device=device), torch.ones(8, device=device).long()
    with compare.watch(model, tmp_path) as watch:
        for fault in (None, NAN_BACKWARD, None, None):
            model(x, labels, fault).backward()
    assert said(watch) == [("not_finite", "trap", "backward", 1)]
    assert "each backward counts as a step" in capsys.readouterr().err


@both_ways
@pytest.mark.usefixtures("flags_arrive")
def test_batches_with_no_label_are_named_once_and_hide_no_fault(tmp_path, device, capsys, every_module):
    def also_a_bad_input(model, x, labels):
        labels.fill_(-100), x.fill_(math.nan)

    events = dict.fromkeys(range(1, 7), no_labels) | {7: also_a_bad_input, 9: NAN_FORWARD}
    watch, _, _ = train(tmp_path, device, events, 10, every_module=every_module)
    assert [x[0::3] for x in said(watch)] == [("ignored_labels", 1), ("not_finite", 7), ("not_finite", 9)]
    assert watch.found.step == 7 and capsys.readouterr().err.count("Every label is -100") == 1
    run = compare.replay_dump(watch.findings[0].path, kernel=Net).run
    assert run["diagnosis"] == "ignored_labels" and "every label is -100" in run["sentence"]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))


def test_a_first_token_is_no_label_and_a_captured_loss_gets_the_cause_too(tmp_path):
    model, tokens = llama(), torch.randint(50, (2, 8))
    labels = torch.cat([tokens[:, :1], torch.full((2, 7), -100)], 1)
    with compare.watch(model, tmp_path) as watch:
        model(input_ids=tokens, labels=labels).loss.backward()
    assert said(watch) == [("ignored_labels", "", "forward", 0)]

    loss = compare.capture(lambda scores, wanted: nn.functional.cross_entropy(scores, wanted), tmp_path / "loss.pt")
    with pytest.warns(UserWarning, match="not finite"):
        loss(torch.ones(2, 3), torch.tensor([-100, -100]))
    assert compare.replay_dump(loss.saved).run["diagnosis"] == "ignored_labels"


def grow(name):
    return lambda model, x, labels: model.get_parameter(name).data.mul_(300)


JUMPS = {
    "an output": ((300.0, 1.0), "trap", "forward", "its output has"),
    "a gradient": ((1.0, 300.0), "trap", "backward", "its gradient has"),
    "a weight": (grow("second.weight"), "second", "forward", "usual range is second"),
    "the batch": (lambda model, x, labels: x.mul_(300), "", "forward", "The batch itself"),
}


@pytest.mark.usefixtures("flags_arrive")
@pytest.mark.parametrize(("event", "module", "phase", "text"), JUMPS.values(), ids=JUMPS)
def test_a_jump_is_laid_to_the_first_module_out_of_its_range(tmp_path, device, capsys, event, module, phase, text):
    """Step 14 is one that is sampled."""
    watch, model, before = train(tmp_path, device, {14: event}, 18, every_module=False)
    assert said(watch) == [("jump", module, phase, 14)] and watch.found.path.name == "step14-rank0-jump.pt"
    printed = capsys.readouterr().err
    assert text in printed and f"compare.verify_model(model, None, '{watch.found.path}')" in printed
    saved = torch.load(watch.found.path)
    torch.testing.assert_close(saved["module_state"], before[14], rtol=0, atol=0)
    assert saved["x"].shape == (32, 4) and saved["dy"] == 1
    unwatched = train(tmp_path, device, {14: event}, 18, watching=False)[1]
    torch.testing.assert_close(model.state_dict(), unwatched.state_dict(), rtol=0, atol=0)
    assert compare.replay_dump(watch.found.path).run["diagnosis"] == "finite"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["an output", "a gradient", "a weight"])
def test_a_jump_inside_compiled_code(tmp_path, device, name):
    torch.compiler.reset()
    event, module, phase, _ = JUMPS[name]
    watch, _, _ = train(tmp_path, device, {12: event}, 13, compiled=True)
    assert said(watch) == [("jump", module, phase, 12)]


def test_jumps_leave_the_last_dump_for_a_nan_and_can_be_turned_off(tmp_path, device, capsys):
    events = {11: (300.0, 1.0), 14: (300.0, 1.0), 17: (300.0, 1.0), 18: NAN_FORWARD}
    watch, _, _ = train(tmp_path, device, events, 19, max_dumps=3)
    assert [x[0::3] for x in said(watch)] == [("jump", 11), ("jump", 14), ("not_finite", 18)] and watch.found.step == 18
    assert "at step 17. The last dump is kept" in capsys.readouterr().err
    assert said(train(tmp_path, device, events, 13, jumps=False)[0]) == []


@pytest.mark.usefixtures("flags_arrive")
def test_a_dump_by_hand_has_the_parameters_of_its_step(tmp_path, device):
    events = {0: "dump", 2: "dump", 3: grow("second.weight"), 4: "dump"}
    watch, _, before = train(tmp_path, device, events, 5, max_dumps=1)
    assert [x[:2] for x in said(watch)] == [("by_hand", ""), ("by_hand", ""), ("by_hand", "second")]
    for found in watch.findings:
        torch.testing.assert_close(torch.load(found.path)["module_state"], before[found.step], rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="there is no call to dump"):
        watch.dump()


@pytest.mark.slow
def test_verify_model_takes_the_dump_of_a_jump(tmp_path, device):
    watch, model, _ = train(tmp_path, device, {12: grow("second.weight")}, 14)
    report = compare.verify_model(model, None, str(watch.found.path), backward=True)
    assert report.ok and report.first_bad is None


def test_a_healthy_step_waits_only_for_the_step_before(tmp_path, monkeypatch):
    """Sampled steps too. No value may be read from a tensor, and flags only once the next step has been queued."""
    made, model, now = {}, Net(), [0]
    optimizer, make, wait = torch.optim.SGD(model.parameters()), Flags.__init__, Flags.wait

    def make_and_note(flags, scalars):
        make(flags, scalars)
        made[flags] = now[0]

    def wait_if_old(flags):
        assert made[flags] < now[0]
        wait(flags)

    monkeypatch.setattr(Flags, "__init__", make_and_note)
    monkeypatch.setattr(Flags, "is_ready", lambda flags: False)
    monkeypatch.setattr(Flags, "wait", wait_if_old)
    with compare.watch(model, tmp_path, optimizer, every_module=False) as watch, monkeypatch.context() as patch:
        for name in ("item", "__bool__", "__float__", "__int__", "tolist"):
            patch.setattr(torch.Tensor, name, None)
        for now[0] in range(16):
            model(torch.randn(8, 4), torch.ones(8).long()).backward()
            optimizer.step()
            optimizer.zero_grad()
        now[0] += 1
    assert watch.found is None and len(made) > 16 * 4


def test_a_sampled_step_under_selective_checkpointing_changes_nothing(tmp_path):
    def gradients(watching):
        torch.manual_seed(0)
        model, policy = llama(), lambda context, op, *args, **kwargs: checkpoint.CheckpointPolicy.MUST_SAVE
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        with compare.watch(model.train(), tmp_path, every_module=False) if watching else contextlib.nullcontext():
            model(input_ids=(tokens := torch.randint(50, (2, 8))), labels=tokens).loss.backward()
        return [p.grad for p in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def healthy_run(folder, seed, steps):
    """It has a warm-up, evaluation, batches of 1 to 256 labels, a summed loss at odd seeds, and layers that thaw."""
    model, random = llama(), np.random.default_rng(seed)
    torch.manual_seed(seed)
    model.model.layers.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 20))
    with compare.watch(model, folder, optimizer, every_module=False) as watch:
        for step in range(steps):
            model.model.layers.requires_grad_(step > steps // 3)
            for _ in range(random.integers(1, 3)):
                size, length = (8, 33) if random.random() < 0.85 else (random.integers(1, 4), random.integers(2, 9))
                tokens = (torch.randint(50, (size, 1)) + torch.arange(length)) % 50
                tokens = torch.where(torch.rand(tokens.shape) < 0.03, 7, tokens)
                labels = tokens.clone()
                labels[:, : length - 1 if random.random() < 0.05 else 0] = -100
                summed = {"num_items_in_batch": 1} if seed % 2 else {}
                model(input_ids=tokens, labels=labels, **summed).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad(), schedule.step()
            if step % 10 == 9:
                with torch.set_grad_enabled(step % 20 == 9):
                    model.eval()(input_ids=(tokens := torch.randint(50, (1, 4))), labels=tokens)
                model.train()
    return watch.findings


@pytest.mark.parametrize(
    ("seed", "steps"), [(0, 45), (1, 45), *(pytest.param(seed, 400, marks=pytest.mark.slow) for seed in range(2, 8))]
)
def test_a_healthy_run_has_no_finding(tmp_path, seed, steps):
    assert healthy_run(tmp_path, seed, steps) == []


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_noise_is_no_jump_and_a_rise_far_above_it_is_one(noise):
    history, random = History(), np.random.default_rng(0)
    for step in range(1000):
        usual = math.exp(noise * random.standard_normal() - step / 200)
        reading = Reading(step, {"loss": usual - 0.1, "gradient norm": usual}, 1.0, 1)
        assert history.jump_in(reading) is None
        if step >= 10 and step % 50 == 0:
            jump = history.jump_in(reading._replace(figures={"loss": 0, "gradient norm": usual * 10 * 1e6**noise}))
            assert jump.name == "gradient norm"
        history.add(reading, False)


def test_a_spike_below_the_first_loss_is_a_jump_and_one_that_comes_regularly_is_not():
    def reading(step, loss):
        return Reading(step, {"loss": loss, "gradient norm": 1.0}, 1.0, 1)

    falling, regular = History(), History()
    for step in range(45):
        falling.add(reading(step, 10 * 0.95**step), False)
        regular.add(reading(step, 0.95**step * (4 if step % 20 == 5 else 1)), False)
    assert falling.jump_in(reading(45, 5.0)).name == "loss" and regular.jump_in(reading(45, 4 * 0.95**45)) is None


class Armed(nn.Module):
    is_armed = False

    def forward(self, x):
        return x * math.nan if self.is_armed else nn.functional.silu(x)


def test_the_trainers_callback_finds_the_optimizer_and_counts_as_the_trainer_does(tmp_path):
    pytest.importorskip("accelerate")
    model, torch_call = llama(), nn.Module.__call__
    model.model.layers[1].mlp.act_fn = armed = Armed()

    class Arm(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **objects):
            armed.is_armed = state.global_step == 3

    def trained(steps, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / "run", per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=steps,
            save_steps=2, report_to=[], disable_tqdm=True, use_cpu=True,
        )  # fmt: skip
        data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (40, 8))]
        callback = compare.WatchCallback(tmp_path / "dumps")
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Arm(), callback]).train(**options)
        assert nn.Module.__call__ is torch_call
        return callback

    assert trained(2).found is None
    callback = trained(5, resume_from_checkpoint=True)
    assert said(callback) == [("not_finite", "model.layers.1.mlp.act_fn", "forward", 3)]
    assert callback.found.path == tmp_path / "dumps/step3-rank0-forward.pt"
