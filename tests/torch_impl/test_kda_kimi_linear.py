"""`patch` on transformers' Kimi-Linear, against the same model unpatched."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from helpers import python, relative_error

import torch_impl
from torch_impl import patching
from torch_impl.kda import api
from torch_impl.patching import kimi_linear

modeling = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")
CLOSE = 2e-5  # Both are fp32.


@pytest.fixture
def original(monkeypatch, device):
    """It runs transformers' own torch code, even where fla-core is installed."""
    for name in ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"):
        monkeypatch.setattr(modeling, name, inspect.unwrap(getattr(modeling, name)))
    monkeypatch.setattr(patching, "PATCHERS", (kimi_linear.find,))
    config = modeling.KimiLinearConfig(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8, linear_head_dim=16,
        linear_num_heads=2, layer_types=["linear_attention", "full_attention"], mlp_layer_types=["dense"] * 2,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.2,
    )  # fmt: skip
    with torch.random.fork_rng([]), torch.backends.cudnn.flags(allow_tf32=False):
        torch.manual_seed(0)
        yield modeling.KimiLinearForCausalLM(config).to(device)


@pytest.fixture
def patched(original):
    model = copy.deepcopy(original)
    assert list(torch_impl.patch(model).replaced) == ["model.layers.0.self_attn"]
    return model


@pytest.fixture
def chunked():
    """For each call of our functions so far, whether it was the chunkwise one."""
    with mock.patch.object(api, "call", wraps=api.call) as spy:
        yield lambda: [call.args[2] for call in spy.call_args_list]


@pytest.fixture
def ids(draw):
    return draw().integers(2, 40, low=3, high=50)


@torch.no_grad()
def test_prefill_and_cached_decoding(original, patched, chunked, ids):
    def logits(model):
        mask, cache, found = torch.ones_like(ids), None, []
        mask[0, :3] = 0
        for start, end in ((0, 34), (34, 38), (38, 39), (39, 40)):
            out = model.eval()(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
            cache, found = out.past_key_values, [*found, out.logits]
        return torch.cat(found, 1)[:, 3:]

    expected = logits(original)
    assert chunked() == []
    assert relative_error(logits(patched), expected) < CLOSE
    assert chunked() == [True, True, False, False]


@pytest.mark.filterwarnings("error:.*unknown keyword")
def test_a_training_step_with_the_trainers_keywords(original, patched, chunked, ids):
    for model in (original, patched):
        model.train()(
            ids, labels=ids, use_cache=False, num_items_in_batch=70, output_hidden_states=True
        ).loss.backward()
    assert chunked() == [True]
    for (name, theirs), ours in zip(original.named_parameters(), patched.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 5 * CLOSE, name


@torch.no_grad()
def test_it_survives_a_pickle_a_second_patch_and_accelerates_hooks(original, patched, chunked, ids):
    hooks = pytest.importorskip("accelerate.hooks")
    again = pickle.loads(pickle.dumps(patched))
    hooks.add_hook_to_module(original.model.layers[0].self_attn, hooks.ModelHook())
    for model in (again, original):
        assert torch_impl.patch(model).replaced
        model(ids[:1, :3])
    assert chunked() == [True, True]
    assert again.state_dict().keys() == original.state_dict().keys()


def test_a_pickled_model_runs_our_kernels_in_a_new_process(original, patched, ids, tmp_path):
    torch.save((patched, ids[:1, :3], original(ids[:1, :3]).logits.detach()), tmp_path / "model.pt")
    program = """
import sys, torch
model, ids, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
assert type(model.model.layers[0].self_attn).__name__ == "KerntwinDeltaAttention"
"""
    result = python("-c", program, tmp_path / "model.pt")
    assert result.returncode == 0, result.stderr


@torch.no_grad()
def test_keywords_that_the_layers_own_functions_ignore_are_ignored(original, patched, ids):
    x = original.model.embed_tokens(ids[:1, :6])
    keywords = {"cu_seq_lens_q": ids.new_tensor([0, 2, 6]), "position_ids": ids[:1, :6], "scale": 3.0}
    ours, theirs = (model.model.layers[0].self_attn(x, **keywords) for model in (patched, original))
    assert relative_error(ours, theirs) < CLOSE


DIFFERENCES = {
    "a scale": lambda own: lambda q, k, v, g, beta, **options: own(q, k, 1.01 * v, g, beta, **options),
    "a clamp of the gate": lambda own: (
        lambda q, k, v, g, beta, **options: own(q, k, v, g.clamp(min=-5), beta, **options)
    ),
    "no state": lambda own: lambda *args, **options: own(*args, **options | {"initial_state": None}),
    "a new option": lambda own: lambda q, k, v, g, beta, window=None, **options: own(q, k, v, g, beta, **options),
}


@pytest.mark.parametrize("name", ["chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"])
@pytest.mark.parametrize("change", DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_family_whose_function_differs_is_left(original, monkeypatch, name, change):
    monkeypatch.setattr(modeling, name, change(getattr(modeling, name)))
    with pytest.raises(ValueError, match=rf"Left model.layers.0.self_attn: (on a probe.* of {name}|.* takes window)"):
        torch_impl.patch(original)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:kerntwin left")
@pytest.mark.parametrize("family", ["bailing_hybrid", "glm5_next"])
def test_other_families_with_the_same_functions(family, device, draw, chunked, monkeypatch):
    other = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    for name in ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"):
        monkeypatch.setattr(other, name, inspect.unwrap(getattr(other, name)))
    config = other.BailingHybridConfig() if family == "bailing_hybrid" else other.Glm5NextTextConfig()
    config.hidden_size, config.linear_num_heads, config.linear_head_dim = 32, 2, 16
    kind = other.BailingHybridDeltaAttention if family == "bailing_hybrid" else other.Glm5NextTextLinearAttention
    theirs, drawn = kind(config, 0).to(device), draw()
    for parameter in theirs.parameters():
        parameter.copy_(0.3 * drawn.normal(*parameter.shape))
    torch_impl.patch(ours := copy.deepcopy(theirs))
    x = drawn.normal(1, 9, 32)
    assert relative_error(ours(x), theirs(x)) < CLOSE and chunked() == [True]


def test_a_forward_that_someone_replaced_is_left(original):
    original.model.layers[0].self_attn.forward = lambda *args, **kwargs: None
    with pytest.raises(ValueError, match="its forward has been replaced"):
        torch_impl.patch(original)
