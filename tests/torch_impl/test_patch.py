import copy
import pickle
import warnings

import pytest
import torch
from helpers import relative_error
from moe_models import BOTH, adapted, base_model, batch, lora_config, peft, transformers

from torch_impl import patch
from torch_impl.patching import experts

pytestmark = pytest.mark.filterwarnings("error:kerntwin", "ignore::UserWarning:peft")
EXPERTS = "base_model.model.model.layers.{}.mlp.experts"


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that reaches the kernel."""
    seen, kernel = [], experts.moe_lora
    monkeypatch.setattr(experts, "moe_lora", lambda *args, **named: seen.append(args) or kernel(*args, **named))
    return seen


def twins(model, device):
    theirs = model.to(device)
    patch(ours := copy.deepcopy(theirs))
    return ours, theirs


def assert_same_gradients(ours, theirs, device, tolerance=2e-5):
    losses = [model(**batch(device)).loss for model in (ours, theirs)]
    assert relative_error(*losses) < tolerance
    trained = [[p for p in model.parameters() if p.requires_grad] for model in (ours, theirs)]
    for got, truth in zip(*map(torch.autograd.grad, losses, trained), strict=True):
        assert got.dtype == truth.dtype and truth.any() and relative_error(got, truth) < tolerance


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "deepseek_v2", "deepseek_v3"])
def test_a_patched_model_has_the_same_keys_and_gradients(kind, device, calls):
    ours, theirs = twins(adapted(base_model(kind, num_hidden_layers=2)), device)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_gradients(ours, theirs, device)
    assert len(calls) == 2 and not any(x is None for args in calls for x in args)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"target_parameters": BOTH[1:]}, [None, 4]),
        ({"target_parameters": BOTH[:1], "use_rslora": True}, [4, None]),
        ({"rank_pattern": {"down_proj": 7}, "alpha_pattern": {"gate_up_proj": 3}}, [4, 7]),
        ({"target_modules": "all-linear", "target_parameters": None}, [8, 4]),  # PEFT stacks gate's rank and up's.
    ],
    ids=["down only", "rslora on gate and up", "own ranks and alphas", "all-linear"],
)
def test_adapters_as_people_configure_them(options, ranks, device, calls):
    assert_same_gradients(*twins(adapted(base_model(), **options), device), device)
    assert [A if A is None else A.shape[1] for A in calls[0][8::2]] == ranks


def test_a_model_with_no_adapters_trains_its_experts(device, calls):
    assert_same_gradients(*twins(base_model(), device), device)
    assert calls[0][3].requires_grad and calls[0][6:] == (None,) * 6


def test_a_bf16_base_keeps_its_fp32_adapters_with_checkpointing(device, calls):
    ours, theirs = twins(adapted(base_model().bfloat16()).train(), device)
    ours.gradient_checkpointing_enable()
    assert_same_gradients(ours, theirs, device, tolerance=0.06)
    assert len(calls) == 2 and [x.dtype for x in calls[0][5:7]] == [torch.bfloat16, torch.float32]


# Each takes half a minute in the interpreter.
@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["qwen3_moe", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("mixtral", "deepseek_v2"))]
)
def test_the_loss_curve_of_100_trainer_steps_is_the_same(kind, device, calls, tmp_path):
    curves = []
    data = [{name: x[0] for name, x in batch("cpu", seed).items()} for seed in range(4)]
    sizes = {"num_local_experts" if kind == "mixtral" else "num_experts" if "qwen" in kind else "n_routed_experts": 2}
    for model in twins(adapted(base_model(kind, **sizes), init_lora_weights=True, target_modules=[]), device):
        options = {"max_steps": 100, "learning_rate": 3e-3, "per_device_train_batch_size": 2, "logging_steps": 1}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": device == "cpu"}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options, **quiet), None, data)
        trainer.train()
        curves.append(torch.tensor([line["loss"] for line in trainer.state.log_history[:100]]))
    assert len(calls) == 100 and curves[1][-4:].mean() < 0.7 * curves[1][:4].mean()
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)


@torch.no_grad()
def test_adapters_save_load_switch_and_merge_as_before(device, calls, tmp_path):
    ours, theirs = twins(adapted(base_model()), device)

    def agree(*models):
        return relative_error(*(model(**batch(device)).logits for model in models)) < 1e-5

    ours.save_pretrained(tmp_path)
    assert agree(ours, peft.PeftModel.from_pretrained(base_model().to(device), tmp_path))
    assert agree(pickle.loads(pickle.dumps(ours)), theirs) and calls[-1][6] is not None
    with ours.disable_adapter():
        assert agree(ours, base_model().to(device)) and not agree(ours, theirs)
    for model in (ours, theirs):
        torch.manual_seed(2)
        model.add_adapter("second", lora_config(r=3, lora_alpha=1))
        model.base_model.set_adapter(["default", "second"])
    assert agree(ours, theirs) and calls[-1][6].shape[1] == 7
    ours.merge_adapter()
    assert agree(ours, theirs) and calls[-1][6] is None
    ours.unmerge_adapter()
    assert agree(ours.merge_and_unload(), theirs)


def test_transformers_can_switch_back(device, calls):
    ours, theirs = twins(adapted(base_model()), device)
    assert ours.get_experts_implementation() == {"": "kerntwin"}
    ours.set_experts_implementation("eager")
    assert torch.equal(ours(**batch(device)).logits, theirs(**batch(device)).logits) and not calls


def test_adapters_that_come_after_the_patch_are_right_and_ask_for_another(device):
    ours, theirs = (adapted(model) for model in twins(base_model(), "cpu"))
    with pytest.warns(UserWarning, match=r"Call torch_impl.patch\(model\) again"):
        assert_same_gradients(ours.to(device), theirs.to(device), device)
    patch(ours)
    assert_same_gradients(ours, theirs, device)


def test_the_patched_experts_compile_into_one_graph(device):
    ours, theirs = (model.get_submodule(EXPERTS.format(0)) for model in twins(adapted(base_model()), device))
    inputs = torch.randn(5, 16, device=device), torch.arange(10, device=device).view(5, 2) % 3
    inputs += (torch.rand(5, 2, device=device),)
    assert relative_error(torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs), theirs(*inputs)) < 1e-5


def test_it_says_what_it_replaced_and_what_it_left(device, calls):
    theirs = adapted(base_model(num_hidden_layers=3)).to(device)
    theirs.get_submodule(EXPERTS.format(1)).get_base_layer().act_fn = torch.nn.ReLU()
    with pytest.warns(UserWarning, match="its activation is ReLU"):
        report = patch(ours := copy.deepcopy(theirs))
    assert (list(report.replaced), list(report.left)) == ([EXPERTS.format(0), EXPERTS.format(2)], [EXPERTS.format(1)])
    assert str(report).splitlines() == [
        f"Replaced {EXPERTS.format(0)} and 1 more: moe_lora, with LoRA on gate_up_proj and down_proj",
        f"Left {EXPERTS.format(1)}: its activation is ReLU, not SiLU",
    ]
    assert_same_gradients(ours, theirs, device)
    assert len(calls) == 2


def spoiled(change):
    """PEFT 0.22 itself refuses these in a config for stacked experts, but they can be set afterwards."""
    model = adapted(base_model())
    change(model.get_submodule(EXPERTS.format(0)))
    return model


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: spoiled(lambda x: x.lora_dropout.update({"default": torch.nn.Dropout(0.1)})), "has dropout"),
        (lambda: spoiled(lambda x: x.use_dora.update(default=True)), "is DoRA"),
        (lambda: spoiled(lambda x: x.lora_B.update({"default": torch.nn.Linear(12, 16)})), "has a bias"),
        (lambda: adapted(base_model(), r=129), "is 129, above 128"),
        (lambda: base_model("gpt_oss"), "it has biases; .* its own _apply_gate"),
        (lambda: base_model(hidden_act="gelu"), "its activation is GELUActivation"),
        (lambda: base_model().double(), "is torch.float64"),
        (lambda: torch.nn.ModuleDict({"experts": torch.nn.ModuleList()}), "a ModuleList has no hook"),
        (lambda: torch.nn.Linear(2, 2), "no module of a kind"),
    ],
)
def test_what_it_cannot_reproduce_is_refused_by_name_and_nothing_changes(make, named):
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=named), warnings.catch_warnings(action="error"):
        patch(model)
    assert classes == [type(module) for module in model.modules()]
    assert not hasattr(model, "config") or model.config._experts_implementation == "eager"


def test_a_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"model: expected a torch\.nn\.Module, got str"):
        patch("Qwen/Qwen3-30B-A3B")
