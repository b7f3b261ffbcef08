"""`verify_model` on transformers' own models."""

import copy

import pytest
import torch
from tiny_models import blamed

import compare
from compare.report.terminal import as_text

pytest.importorskip("transformers")
from benchmarks import model_alarms, model_faults
from benchmarks.small_models import FAMILIES, small_batch, small_model

BF16 = torch.bfloat16


@pytest.fixture
def llama(device):
    """A model with SDPA, its reference with eager attention, and a batch."""
    reference = small_model("llama", BF16).to(device)
    return model_alarms.with_sdpa(copy.deepcopy(reference)), reference, (small_batch().to(device),)


def test_sdpa_passes_against_eager_attention_though_it_gets_no_mask(llama):
    report = compare.verify_model(*llama)
    assert report.ok and len(report.run["modules"]) == 32, as_text(report)


@pytest.mark.parametrize(
    "name", ["a scale 3% high", "frequencies rounded to bf16", "frequencies held in bf16", "eps outside the root"]
)
def test_a_fault_under_one_rounding_is_found(device, name):
    fault = model_faults.FAULTS[name]
    assert blamed(model_faults.judged(fault, BF16, device)) == [fault.module]


def test_padding_is_not_judged_but_a_model_that_attends_to_it_fails(llama):
    model, _, (tokens,) = llama
    padded = {"attention_mask": torch.ones_like(tokens)}
    padded["attention_mask"][0, :9] = 0
    report = compare.verify_model(*llama, padded)
    assert report.ok, as_text(report)
    model_faults.getting("attention_mask", lambda mask: None)(model.model.layers[1].self_attn)
    assert blamed(compare.verify_model(*llama, padded)) == ["model.layers.1.self_attn"]


def test_a_step_of_decoding_at_the_wrong_position_is_laid_to_the_code_that_counts(llama):
    model, _, args = llama
    report = compare.verify_model(model, None, args, decode=3)
    assert report.ok, as_text(report)

    def from_zero(module, args, kwargs):
        return args, kwargs | {"position_ids": torch.arange(kwargs["input_ids"].shape[1], device=model.device)[None]}

    model.model.register_forward_pre_hook(from_zero, with_kwargs=True)
    assert compare.verify_model(model, None, args, decode=3).first_bad == "model"


@pytest.mark.slow
def test_a_loss_that_reads_the_last_token_of_the_padding_is_no_false_alarm(llama):
    (tokens,) = llama[2]
    real = torch.arange(32, device=tokens.device).expand(2, -1) > 6
    report = compare.verify_model(*llama, {"attention_mask": real, "labels": tokens.where(real, -100)}, backward=True)
    assert report.ok, as_text(report)


@pytest.mark.slow
def test_a_cache_that_the_user_gives_is_read_and_left_as_it_was(llama):
    model, reference, (tokens,) = llama
    cache = model(tokens[:, :-1]).past_key_values
    report = compare.verify_model(model, reference, (tokens[:, -1:],), {"past_key_values": cache})
    assert report.ok and cache.get_seq_length() == 31, as_text(report)


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
def test_hidden_states_that_a_hook_collects_are_no_false_alarm(llama, backward):
    report = compare.verify_model(*llama, {"output_hidden_states": True}, backward=backward)
    assert report.ok, as_text(report)


@pytest.mark.slow
def test_a_router_that_falls_the_other_way_on_near_ties_is_no_fault_and_is_counted(device):
    reference, tokens = small_model("qwen3_moe", BF16, num_experts=16).to(device), small_batch(4, 64).to(device)
    report = compare.verify_model(model_alarms.with_sdpa(copy.deepcopy(reference)), reference, tokens)
    assert report.ok and report.run["near_ties"] > 0 and "fell the other way" in as_text(report), as_text(report)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "kimi_linear"])
def test_each_family_passes_with_sdpa(device, family):
    reference = small_model(family, BF16).to(device)
    report = compare.verify_model(model_alarms.with_sdpa(copy.deepcopy(reference)), reference, small_batch().to(device))
    assert report.ok, as_text(report)
