"""Dumps as people save them give the clean dump's arguments, or a message that names the choice."""

import argparse
import collections
import dataclasses
import json
import os
import pathlib
import signal
import threading

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import compare
from compare import Draw
from compare.cli import main
from compare.dumps.editing import edited
from compare.dumps.reading import read_dump
from compare.dumps.recognising import open_dump, recognise
from compare.dumps.scales import dequantised
from compare.errors import BadInput
from compare.ops import OPS
from compare.ops.kda import plain
from compare.ops.kda.inputs import KdaInputs
from compare.ops.moe_lora import MoeInputs
from compare.ops.moe_lora.shards import BASE

TOKENS = ("q", "k", "v", "g", "beta")
FULL = KdaInputs("plain", T=40, H=2, K=16, V=16)(Draw(0, "", torch.float32, "cpu"))
KDA = {name: FULL[name] for name in TOKENS}
H0, OUT, NAN = FULL["initial_state"], plain.kda_recurrent(*KDA.values())[0], torch.full((2,), torch.nan)
MOE = MoeInputs(T=12, E=4, H=32, I=32, k=2, r=4)(Draw(0, "", torch.bfloat16, "cpu"))
FP8 = {name: (MOE[name].float() * 64).to(torch.float8_e4m3fn) for name in BASE}


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    scale: float = 3.0


class Batch(dict):
    pass


Arguments = collections.namedtuple("Arguments", TOKENS)


def each(change, x):
    return {name: change(y) for name, y in x.items()}


def without(x, *names):
    return {name: y for name, y in x.items() if name not in names}


@pytest.fixture
def opened(tmp_path):
    def run(saved, **options):
        torch.save(saved, tmp_path / "dump.pt", **options)
        return open_dump(tmp_path / "dump.pt", OPS)

    return run


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    """On the CPU the kernel is left out: only what the dump recorded is in question."""
    monkeypatch.setattr("compare.commands.replay.session.INTERPRETER_ELEMENTS", 0)

    def run(saved, **options):
        torch.save(saved, tmp_path / "dump.pt")
        report = compare.replay_dump(tmp_path / "dump.pt", **options)
        return f"{report.run['diagnosis']}: {report.run['sentence']}"

    return run


WITH_OUTPUT = KDA | {"output": OUT}
KDA_FORMS = {
    "upper case": {name.upper(): x for name, x in WITH_OUTPUT.items()},
    "sizes beside them": WITH_OUTPUT | {"K": 16, "V": 16, "G": 2},
    "other names": dict(zip(("query", "key", "value", "gate", "Beta", "Out"), WITH_OUTPUT.values(), strict=True)),
    "args and kwargs": {"args": tuple(KDA.values()), "kwargs": {"scale": None}, "result": (OUT, None)},
    "a named tuple": {"inputs": Arguments(**KDA), "outputs": [OUT]},
    "inputs and outputs": {"run": {"layer3": {"inputs": KDA, "outputs": {"o": OUT}}}},
    "a deep config": WITH_OUTPUT | {"config": {"rope": {"scale": 8.0}}},
    "dotted": {f"model.layers.3.{name}": x for name, x in WITH_OUTPUT.items()},
    "a pair": KDA | {"output": (OUT, None)},
    "no batch": each(lambda x: x[0], WITH_OUTPUT),
    "heads first": each(lambda x: x.transpose(1, 2), WITH_OUTPUT) | {"head_first": True},
    "heads first, no batch": each(lambda x: x[0].transpose(0, 1), WITH_OUTPUT) | {"head_first": 1},
    "subclasses": Batch(inputs=collections.defaultdict(list, WITH_OUTPUT), seen=collections.deque([1])),
}


@pytest.mark.parametrize("saved", KDA_FORMS.values(), ids=KDA_FORMS)
def test_kda_in_other_forms(opened, saved):
    dump = opened(saved)
    torch.testing.assert_close((dump.inputs, dump.recorded), (KDA, {"o": OUT}), rtol=0, atol=0)
    assert dump.op.name == "kda_chunk" and (dump.notes or dump.unused)


MOE_FORMS = {
    "a tuple": tuple(MOE.values()),
    "batched": MOE | {"input_data": MOE["input_data"].view(3, 4, 32), "expert_ids": MOE["expert_ids"].view(3, 4, 2)},
    "fused": without(MOE, "gate_proj", "up_proj") | {"gate_up_proj": torch.cat([MOE["gate_proj"], MOE["up_proj"]], 1)},
    "lists": MOE | {"gate_proj": list(MOE["gate_proj"]), "up_lora_a": tuple(MOE["up_lora_a"])},
    "a list of experts": without(MOE, *BASE) | {"experts": [{n: MOE[n][e] for n in BASE} for e in range(4)]},
    "a state dict": without(MOE, *BASE)
    | {f"mlp.experts.{e}.{n}.weight": MOE[n][e] for n in BASE for e in (2, 0, 3, 1)},
    "vLLM's names": without(MOE, "expert_ids", "weights")
    | {"topk_ids": MOE["expert_ids"], "topk_weights": MOE["weights"]},
}


@pytest.mark.parametrize("saved", MOE_FORMS.values(), ids=MOE_FORMS)
def test_moe_in_other_forms(opened, saved):
    dump = opened(saved)
    torch.testing.assert_close(dump.inputs, MOE, rtol=0, atol=0)
    assert dump.notes and not dump.unused


@pytest.mark.parametrize("name", ["dq", "grad_q", "q_grad", "q.grad", "grads.q", "dQuery", "grad_inputs.0"])
@pytest.mark.parametrize("cotangent", ["do", "grad_output", "dout", "grad_outputs.0"])
def test_gradients_under_other_names(opened, name, cotangent):
    dump = opened({"inputs": KDA, name: 2 * OUT, cotangent: OUT})
    torch.testing.assert_close((dump.inputs, dump.recorded, dump.cotangents), (KDA, {"dq": 2 * OUT}, {"o": OUT}))


@pytest.mark.parametrize("legacy", [False, True])
def test_objects_are_skipped_and_listed(opened, legacy):
    objects = {
        "args": argparse.Namespace(scale=2.0),
        "dir": pathlib.Path("a"),
        "config": Config(),
        "torch": torch.__version__,
    }
    dump = opened(KDA | objects, _use_new_zipfile_serialization=not legacy)
    assert list(dump.inputs) == list(KDA) and list(dump.unused) == list(objects)
    assert dump.unused["args"].kind == "argparse.Namespace"


def test_numpy_by_position_and_with_a_none(tmp_path):
    np.savez(tmp_path / "a.npz", *(x.numpy() for x in KDA.values()), initial_state=None, config={"a": 1})
    dump = open_dump(tmp_path / "a.npz", OPS)
    torch.testing.assert_close(dump.inputs, KDA)
    assert list(dump.unused) == ["config"]


def test_one_decay_for_each_head(opened):
    assert torch.equal(opened(KDA | {"g": KDA["g"][..., 3]}).inputs["g"], KDA["g"][..., 3:4].expand(1, 40, 2, 16))


def test_fp8_scales_are_applied_or_named(opened):
    scales = {f"{name}_scale_inv": torch.full((4, 1, 1), 1 / 64) for name in BASE}
    assert torch.equal(opened(MOE | FP8 | scales).inputs["up_proj"].float(), FP8["up_proj"].float() / 64)
    with pytest.raises(BadInput, match="--rename up_proj_scale=up_proj_scale_inv"):
        opened(MOE | FP8 | {"up_proj_scale": torch.ones(4)})
    with pytest.raises(BadInput, match="do not tile"):
        opened(MOE | FP8 | {"up_proj_scale_inv": torch.ones(4, 5, 1)})


@hypothesis.settings(derandomize=True, deadline=None, max_examples=25, database=None)
@hypothesis.given(st.integers(1, 400), st.integers(1, 400))
def test_each_value_gets_the_scale_of_its_block(rows, columns):
    scale = torch.arange(1.0, 17).view(4, 4)[: -(-rows // 128), : -(-columns // 128)]
    expected = torch.kron(scale.contiguous(), torch.ones(128, 128))[:rows, :columns]
    assert torch.equal(dequantised("w", torch.ones(rows, columns).to(torch.float8_e4m3fn), scale), expected)


def test_two_groups_name_the_choice(opened, tmp_path):
    with pytest.raises(BadInput, match=r"q could be layers\.0\.q or layers\.1\.q.*--under layers\.0"):
        opened({"layers": [KDA, KDA | {"q": OUT}], "scale": 0.5})
    inputs = recognise(edited(read_dump(tmp_path / "dump.pt"), {}, {}, "layers.1"), OPS["kda_chunk"]).inputs
    assert torch.equal(inputs["q"], OUT) and inputs["scale"] == 0.5


def test_endless_nesting_ends(opened):
    cyclic, doubled = dict(KDA), [{}]
    cyclic["self"] = cyclic
    for _ in range(45):
        doubled = [doubled, doubled]
    assert list(opened(cyclic).inputs) == list(KDA)
    with pytest.raises(BadInput, match="levels deep"):
        opened(KDA | {"log": doubled})


def spoiled(x):
    x = x.clone()
    x[0, 1] = torch.nan
    return x


def test_a_nan_under_any_name_is_not_ok(replayed):
    assert replayed(KDA | {"Out": spoiled(OUT)}).startswith("recorded_output_wrong")
    assert "initial_state has" in replayed(KDA | {"h0": spoiled(H0)})
    assert "do has" in replayed(KDA | {"grad_output": spoiled(OUT)})
    assert "own dq does not match" in (said := replayed(KDA | {"dq": spoiled(OUT)})) and "no cotangent" in said
    assert replayed(WITH_OUTPUT | {"mystery": NAN}).startswith("ok: Not used, and not finite: mystery.")


def test_every_recorded_result_is_judged(replayed):
    q = KDA["q"].clone().requires_grad_()
    o, final = plain.kda_recurrent(*(KDA | {"q": q}).values(), initial_state=H0, output_final_state=True)
    dump = KDA | {"h0": H0, "out": o, "ht": final, "grad_output": OUT, "dq": torch.autograd.grad(o, q, OUT)[0]}
    assert replayed(dump).endswith("and the recorded output, final_state, dq match.")
    said = replayed(dump | {"ht": 1.01 * final, "dq": 1.01 * dump["dq"]})
    assert "own final_state does not match" in said and "Also wrong: dq" in said


@pytest.mark.parametrize("name", ["kernel_output", "o_triton", "actual", "debug.run.1.kernel.got"])
def test_a_tensor_of_an_outputs_shape_is_judged_under_any_name(replayed, name):
    assert replayed(KDA | {name: OUT}).endswith(f"and the recorded {name} (taken for o) matches.")
    said = replayed(KDA | {name: 1.01 * OUT})
    assert said.startswith("recorded_output_wrong") and f"own {name} (taken for o) does not match" in said


def test_an_unnamed_result_beside_a_right_one_and_in_other_layouts(replayed):
    wrong = WITH_OUTPUT | {"expected": OUT, "actual": 1.01 * OUT}
    assert "own actual (taken for o) does not match" in replayed(wrong) and "--set NAME=none" in replayed(wrong)
    assert replayed(wrong, settings={"actual": None}).startswith("ok")
    assert replayed(KDA | {"actual": 1.01 * OUT.flatten(2)}).startswith("recorded_output_wrong")
    assert replayed(KDA | {"mask": OUT > 0, "other": OUT.reshape(16, 80)}).startswith("ok")
    turned = each(lambda x: x.transpose(1, 2), KDA | {"actual": OUT}) | {"head_first": True}
    assert replayed(turned).endswith("actual (taken for o) matches.")
    assert replayed(turned | {"actual": turned["actual"].flip(1)}).startswith("recorded_output_wrong")


def test_an_unnamed_gradient_is_told_from_the_output(replayed):
    q = KDA["q"].clone().requires_grad_()
    dq = torch.autograd.grad(plain.kda_recurrent(*(KDA | {"q": q}).values())[0], q, OUT)[0]
    assert replayed(KDA | {"do": OUT, "got": dq}).endswith("got (taken for dq) matches.")
    assert "got (taken for dq) does not match" in replayed(KDA | {"do": OUT, "got": 1.01 * dq})


def rounded_call(dtype):
    """A call in a 16-bit dtype, widened as for numpy. g is in fp32, and the output is exact before it is rounded."""
    inputs = each(lambda x: x.to(dtype).float(), KDA) | {"g": KDA["g"]}
    return inputs, plain.kda_recurrent(*inputs.values())[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_that_fit_a_narrower_dtype_are_read_as_that(replayed, dtype):
    inputs, exact = rounded_call(dtype)
    for name in ("output", "actual"):
        said = replayed(each(lambda x: x.numpy(), inputs | {name: exact.to(dtype).float()}))
        assert said.startswith(f"ok: The dump's values fit {dtype}") and said.endswith("matches.")
    assert replayed(inputs | {"output": exact}).startswith("ok: The inputs")


def test_a_wrong_output_does_not_pass_as_a_narrower_dtype(replayed):
    inputs, exact = rounded_call(torch.bfloat16)
    one_token = exact.clone()
    one_token[0, 7] = 0
    wrong_dumps = {
        "wrong in bf16 too": inputs | {"output": (1.05 * exact).bfloat16().float()},
        "one token of it": inputs | {"output": one_token.bfloat16().float()},
        "an fp32 kernel that is slightly off": inputs | {"output": 1.002 * exact},
        "the same with no name": inputs | {"actual": 1.002 * exact},
        "an fp32 kernel that rounds its output": KDA | {"output": OUT.bfloat16().float()},
        "the same where only q fits": KDA | {"q": inputs["q"], "output": OUT.bfloat16().float()},
    }
    for name, dump in wrong_dumps.items():
        assert replayed(dump).startswith("recorded_output_wrong"), name
    inputs, exact = rounded_call(torch.float16)
    assert replayed(inputs | {"output": exact.bfloat16().float()}).startswith("recorded_output_wrong")


@pytest.mark.slow
def test_heads_first_is_inferred_and_said(replayed):
    turned = each(lambda x: x.transpose(1, 2), WITH_OUTPUT)
    assert replayed(turned).startswith("ok: The dump does not say head_first=true, but only then its recorded")
    assert replayed(turned | {"head_first": False}).startswith("recorded_output_wrong")
    assert "only then its shapes fit" in replayed(without(turned, "output") | {"h0": H0})


def test_an_interrupt_keeps_the_report_so_far_and_progress_shows(tmp_path, monkeypatch):
    def kernel(*args, **options):
        shown.wait(60)
        for _ in range(10):  # Python drops an interrupt that lands in a callback of the garbage collector.
            os.kill(os.getpid(), signal.SIGTERM)

    def say(self, what):
        if what == "running the kernel":
            shown.set()

    shown = threading.Event()
    monkeypatch.setattr("compare.report.progress.Progress.say", say)
    monkeypatch.setattr("compare.report.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("compare.commands.replay.session.find_kernel", lambda name: kernel)
    torch.save(WITH_OUTPUT, tmp_path / "dump.pt")
    result = CliRunner().invoke(
        main, ["replay", f"{tmp_path}/dump.pt", "--kernel", "k:k", "--json", f"{tmp_path}/r.json"]
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert (result.exit_code, report["interrupted"], report["ok"], shown.is_set()) == (143, True, False, True)
    assert [row["check"] for row in report["rows"]] == ["recorded"] and report["evidence"]
