import copy
import pickle
import random
import warnings

import pytest
import torch
from helpers import python, relative_error
from moe_models import BOTH, adapted, base_model, batch, lora_config, peft, transformers
from torch import nn

from torch_impl import patch
from torch_impl.patching import implementation

pytestmark = pytest.mark.filterwarnings("error:kerntwin", "ignore::UserWarning:peft")
EXPERTS = "base_model.model.model.layers.{}.mlp.experts"


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that reaches the kernel."""
    seen, kernel = [], implementation.moe_lora
    monkeypatch.setattr(implementation, "moe_lora", lambda *args, **named: seen.append(args) or kernel(*args, **named))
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
        (lambda: torch.nn.ModuleDict({"experts": torch.nn.ModuleList()}), "ModuleList has no hook"),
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


def with_eager_code(model, change):
    """The model, where the second layer's experts have a class with transformers' hook and this change to its code."""
    from transformers.integrations.moe import use_experts_implementation

    experts = model.model.layers[1].mlp.experts
    plain = type(experts).forward.__wrapped__

    @use_experts_implementation
    class NewExperts(nn.Module):
        def forward(self, x, ids, weights):
            return change(self, lambda x=x, ids=ids, weights=weights: plain(self, x, ids, weights), x, ids, weights)

    experts.__class__ = NewExperts
    experts.scale = nn.Parameter(torch.ones(16))
    experts.register_buffer("tokens_seen", torch.zeros((), dtype=torch.long))
    return model


UNKNOWN_DIFFERENCES = {
    "a norm": lambda self, run, x, ids, weights: nn.functional.rms_norm(run(), x.shape[1:]),
    "a scale that starts at one": lambda self, run, x, ids, weights: self.scale * run(),
    "a factor near one": lambda self, run, x, ids, weights: 1.0001 * run(),
    "a clamp of large values": lambda self, run, x, ids, weights: run(x.clamp(-100, 100)),
    "weights that sum to one": lambda self, run, x, ids, weights: run(weights=weights / weights.sum(1, True)),
    "no gradient for the router": lambda self, run, x, ids, weights: run(weights=weights.detach()),
    "dropout": lambda self, run, x, ids, weights: nn.functional.dropout(run(), 0.1, self.training),
    "a last expert of its own": lambda self, run, x, ids, weights: run() + x * (ids == 2).any(1, True),
    "a count of its tokens": lambda self, run, x, ids, weights: (self.tokens_seen.add_(len(x)), run())[1],
    "an error": lambda self, run, x, ids, weights: x.no_such_method(),
}


@pytest.mark.parametrize("change", UNKNOWN_DIFFERENCES.values(), ids=UNKNOWN_DIFFERENCES)
def test_the_probe_finds_a_difference_that_no_rule_names(change):
    model = with_eager_code(base_model(num_hidden_layers=2), change).eval()
    with pytest.warns(UserWarning, match="probe"):
        report = patch(model)
    assert (list(report.replaced), list(report.left)) == (
        ["model.layers.0.mlp.experts"],
        ["model.layers.1.mlp.experts"],
    )
    assert model.model.layers[1].mlp.experts.config._experts_implementation == "eager"


def test_a_new_class_that_computes_the_same_is_replaced():
    model = with_eager_code(base_model(num_hidden_layers=2), lambda self, run, *inputs: run())
    assert len(patch(model).replaced) == 2


def test_the_probe_covers_adapters_that_are_still_zero_and_other_implementations(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, batched_mm_experts_forward

    model, factors = adapted(base_model(), init_lora_weights=True), peft.tuners.lora.ParamWrapper.get_delta_factors
    with monkeypatch.context() as changed, pytest.raises(ValueError, match="differ in the output"):
        changed.setattr(peft.tuners.lora.ParamWrapper, "get_delta_factors", lambda *args: (*factors(*args)[:2], 1.0))
        patch(model)

    doubled = lambda *args: 2 * batched_mm_experts_forward(*args)  # noqa: E731
    monkeypatch.setitem(type(ALL_EXPERTS_FUNCTIONS)._global_mapping, "doubled", doubled)
    model.config._experts_implementation = "doubled"
    with pytest.raises(ValueError, match="differ in the output"):
        patch(model)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_probe_leaves_weights_gradients_hooks_and_random_streams_alone(mode, calls):
    model, hooked = adapted(base_model()).train(), []
    model(**batch("cpu")).loss.backward()
    for module in (wrapper := model.get_submodule(EXPERTS.format(0)), wrapper.get_base_layer()):
        module.register_forward_hook(lambda *args: hooked.append(args))

    def state():
        tensors = [(p, p.grad, p._version, p.data_ptr(), p.requires_grad) for p in model.parameters()]
        return copy.deepcopy((tensors, torch.get_rng_state(), random.getstate(), [x.training for x in model.modules()]))

    before = state()
    with mode():
        assert patch(model).replaced
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert not hooked and not calls


def test_a_model_of_real_size_is_patched_before_it_has_weights():
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.DeepseekV3Config(num_hidden_layers=4))
    assert list(patch(model).replaced) == ["layers.3.mlp.experts"]


@pytest.fixture
def apply_liger(monkeypatch):
    """Liger's patch of the experts, with its kernel in plain torch. Its changes to transformers are undone."""
    liger = pytest.importorskip("liger_kernel.transformers")
    modeling = transformers.models.qwen3_moe.modeling_qwen3_moe
    for name in ("Qwen3MoeExperts", "Qwen3MoeMLP"):
        monkeypatch.setattr(modeling, name, getattr(modeling, name))

    def kernel(x, gate_up, down, ids, weights):
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", nn.functional.silu(gate) * up, down[ids], weights)

    monkeypatch.setattr(liger.swiglu.LigerFusedMoEFunction, "apply", kernel)
    others = dict.fromkeys(("rope", "fused_linear_cross_entropy", "rms_norm"), False)
    return lambda model=None: liger.apply_liger_kernel_to_qwen3_moe(model=model, swiglu=True, **others)


def test_after_ligers_patch_the_kernel_takes_over(apply_liger, device, calls):
    theirs, ours = adapted(base_model()).to(device), base_model()
    apply_liger(ours)
    ours = adapted(ours).to(device)
    assert "in place of Liger's kernel" in str(patch(ours))
    assert_same_gradients(ours, theirs, device)
    assert len(calls) == 1 and calls[0][6] is not None


def test_a_forward_that_is_replaced_before_or_after_the_patch_keeps_running(apply_liger, device, calls):
    ours, theirs = twins(adapted(base_model()), device)
    experts = ours.get_submodule(EXPERTS.format(0)).get_base_layer()
    eager = type(experts).forward.__wrapped__
    experts.forward = lambda x, ids, weights: eager(experts, x, ids, weights)
    assert_same_gradients(ours, theirs, device)
    assert not calls
    with pytest.raises(ValueError, match="its forward has been replaced"):
        patch(ours)
    apply_liger()
    with pytest.raises(ValueError, match="Liger has replaced its class"):
        patch(base_model())


def test_a_pickled_model_runs_the_kernel_in_a_new_process(tmp_path, device):
    for name, model in {"plain": base_model(), "adapted": adapted(base_model())}.items():
        ours, theirs = twins(model, device)
        torch.save((ours, batch(device), theirs(**batch(device)).logits.detach()), tmp_path / f"{name}.pt")
    program = """
import sys, torch, warnings
warnings.filterwarnings("error", "kerntwin")
for name in ("plain", "adapted"):
    model, batch, expected = torch.load(f"{sys.argv[1]}/{name}.pt", weights_only=False)
    torch.testing.assert_close(model(**batch).logits, expected, rtol=1e-4, atol=1e-4)
    assert model.get_experts_implementation() == {"": "kerntwin"}
"""
    result = python("-c", program, tmp_path)
    assert result.returncode == 0, result.stderr


def test_experts_that_only_share_a_patched_config_are_not_switched_unproven(device, calls):
    model = base_model(num_hidden_layers=2).to(device)
    model.model.layers[1].mlp.experts.act_fn = nn.ReLU()
    expected = model(**batch(device)).logits
    patch(model.model.layers[0])
    with pytest.warns(UserWarning, match="has not proven these experts"):
        assert relative_error(model(**batch(device)).logits, expected) < 1e-5
    assert len(calls) == 1


FAMILIES = {
    "qwen3_next": ["linear_attn", "mlp.experts"],
    "glm5_next_text": ["self_attn", "mlp.experts"],
    "bailing_hybrid": ["self_attn", "mlp.experts"],
    "muse_spark_text": ["mlp.experts"],
    "minimax": ["self_attn", "mlp.experts"],
    "llama4_text": ["feed_forward.experts"],
    "granitemoehybrid": ["mamba", "block_sparse_moe.experts"],
    "olmo_hybrid": ["linear_attn"],
    "afmoe": ["mlp.experts"],
    "llama": [],
}


@pytest.mark.parametrize(("family", "layers"), FAMILIES.items(), ids=FAMILIES)
def test_every_moe_and_linear_attention_layer_is_listed_and_no_other(family, layers):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    config = transformers.AutoConfig.for_model(family)
    config.num_hidden_layers = 4
    with torch.device("meta"):
        model = nn.ModuleDict({"new": transformers.AutoModel.from_config(config), "known": base_model()})
    with warnings.catch_warnings(action="ignore"):
        report = patch(model)
    listed = [name.split(".", 3)[2:] for name in {**report.replaced, **report.left} if name.startswith("new.")]
    assert {layer for _, layer in listed} == set(layers)
    for layer in set(layers) - {"self_attn"}:  # That name is also full attention's.
        assert sum(name.endswith(layer) for name, _ in model.new.named_modules()) == [x for _, x in listed].count(layer)
    assert family != "muse_spark_text" or "a norm after each expert" in report.left["new.layers.0.mlp.experts"]


def test_layers_of_a_family_that_is_not_written_yet_are_listed():
    def layer(class_name, **parts):
        module = type(class_name, (nn.Module,), {})()
        for name, part in parts.items():
            setattr(module, name, part)
        return module

    def linear():
        return nn.Linear(2, 2)

    model = layer(
        "FutureMoeModel",
        known=base_model(),
        routed=layer("FutureFeedForward", router=linear(), banks=nn.ModuleList([linear(), linear()])),
        stacked=layer("FutureBank", w=nn.Parameter(torch.ones(3, 2, 2)), n_experts=3),
        decayed=layer("FutureMixer", decay=layer("Decay", A_log=nn.Parameter(torch.ones(2))), o_proj=linear()),
        named=layer("FutureGatedDeltaNet"),
        dense=layer("FutureMoeMLP", gate_proj=linear(), down_proj=linear()),
        full=layer("FutureMoeAttention", o_proj=linear()),
    )
    with pytest.warns(UserWarning, match="FutureMixer does not call"):
        assert list(patch(model).left) == ["routed", "stacked", "decayed", "named"]


def test_a_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"model: expected a torch\.nn\.Module, got str"):
        patch("Qwen/Qwen3-30B-A3B")
