"""The recipes of docs/psgd-quad.md, run as they stand there."""

import re

import pytest
import torch
from helpers import ROOT
from psgd_steps import assert_same

from torch_impl import PSGDQuad

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def recipes():
    names = {"torch": torch, "transformers": transformers, "PSGDQuad": PSGDQuad}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/psgd-quad.md").read_text(), re.DOTALL):
        exec(code, names)
    return names


def _model(tied=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 8, "n_inner": 8, "n_layer": 1, "n_head": 1}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **dropouts, **tokens, tie_word_embeddings=tied)
    )


@pytest.mark.parametrize("tied", [False, True])
def test_the_recipe_keeps_embeddings_and_the_head_from_psgd(recipes, tied):
    model = _model(tied)
    names = {p: name for name, p in model.named_parameters()}
    hidden, others = ([names[p] for p in x.param_groups[0]["params"]] for x in recipes["make_optimizers"](model))
    assert hidden == [f"transformer.h.0.{x}.weight" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]
    assert sorted(hidden + others) == sorted(names.values())


def test_a_trainer_schedules_both_optimizers_and_resumes_with_the_same_bits(recipes, device, tmp_path):
    pytest.importorskip("accelerate")
    tokens = torch.randint(40, (4, 8), generator=torch.Generator().manual_seed(0))

    def trained(**resuming):
        schedule = {"max_steps": 3, "save_steps": 1, "learning_rate": 0.03, "per_device_train_batch_size": 4}
        args = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", disable_tqdm=True, **schedule)
        trainer = recipes["make_trainer"](_model(), args, train_dataset=[{"input_ids": x, "labels": x} for x in tokens])
        trainer.train(**resuming)
        parts = trainer.optimizer.state_dict()["parts"]
        assert [(part["param_groups"][0]["lr"], part["state"][0]["step"]) for part in parts] == [(0, 3), (0, 3)]
        return trainer.model.state_dict()

    assert_same(trained(), trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2")))
