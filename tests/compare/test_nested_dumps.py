"""`capture`, dumps and `replay` for an op whose arguments and results are nested."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.modeling_outputs import BaseModelOutput

import compare
from compare import Case, Draw, Op
from compare.declare import tree

pytestmark = [pytest.mark.filterwarnings("ignore:.*is not finite"), pytest.mark.usefixtures("unexplained")]


@dataclasses.dataclass(frozen=True)
class Scaled:
    data: torch.Tensor
    scale: torch.Tensor
    power: int = 1

    def value(self):
        return self.data * self.scale**self.power


class Affine(NamedTuple):
    o: torch.Tensor  # These two are also the names of an output and of an optional argument.
    bias: torch.Tensor


def inputs(draw):
    weights = {"gain": Scaled(draw.normal(8), draw.normal(1), 2), "layers": [Affine(draw.normal(8, 8), draw.normal(8))]}
    return {"x": draw.normal(4, 8), "params": weights}


def layer(x, params, bias=None):  # It is valid in both torch and JAX.
    y = x * params["gain"].value() @ params["layers"][0].o + params["layers"][0].bias
    return {"out": y if bias is None else y + bias, "sums": (y.sum(-1), y.sum(0))}


def with_bad_gradient(tokens, weights):
    first = weights["layers"][0]
    o = first.o.view_as(first.o)
    if o.requires_grad:
        o.register_hook(lambda do: do / 0)
    return layer(tokens, weights | {"layers": [first._replace(o=o)]})


AXES = {"x": ("token", "channel"), "y.out": ("token", "column"), "y.sums.0": ("token",)}
LAYER = Op("layer", layer, layer, [Case("fp32", inputs)], AXES, differentiable=("x", "params"))


def drawn():
    arguments = inputs(Draw(0, "", torch.float32, "cpu"))
    for x in tree.tensors_in(arguments).values():
        x.requires_grad_()
    return arguments


def rows(report, check):
    return {row.tensor: row.status for row in report.rows if row.check == check}


def test_a_captured_gradient_is_named_by_its_path_and_shrunk(tmp_path):
    wrapped = compare.capture(with_bad_gradient, tmp_path / "nan.pt")
    result = wrapped(*drawn().values())
    (result["out"].sum() + result["sums"][0].square().sum()).backward()

    report = compare.replay_dump(wrapped.saved, op=LAYER)
    outputs = dict.fromkeys(("y.out", "y.sums.0", "y.sums.1"), "pass")
    assert rows(report, "recorded") == outputs | {"dparams.layers.0.o": "fail"}
    assert set(rows(report, "gradients").values()) == {"pass"} and "Not used" not in str(report.run["notes"])

    report = compare.replay_dump(wrapped.saved, op=LAYER, kernel=with_bad_gradient, shrink_to=tmp_path / "small.pt")
    assert report.run["diagnosis"] == "kernel_fault" and "dparams.layers.0.o is worst" in report.run["sentence"]
    assert compare.load_dump(tmp_path / "small.pt")["x"].shape == (1, 8)
    assert compare.replay_dump(tmp_path / "small.pt", op=LAYER).run["diagnosis"] == "ok"
    assert compare.verify(f"{__file__}:LAYER@{tmp_path}/small.pt", with_bad_gradient).failures


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "fullgraph"])
def test_a_captured_nan_in_a_dataclass_is_found_with_the_op_and_without(tmp_path, is_compiled):
    def wrapped_result(x, params, config=None):
        return BaseModelOutput(last_hidden_state=layer(x, params)["out"])

    torch.compiler.reset()
    arguments, dumps = drawn(), []
    arguments["params"]["gain"].data.data[3] = torch.nan
    for function in (layer, wrapped_result):
        wrapped = compare.capture(function, tmp_path / "nan.pt")
        call = torch.compile(wrapped, fullgraph=True, backend="eager") if is_compiled else wrapped
        more = {} if function is layer else {"config": LlamaConfig()}
        assert type(call(**arguments, **more)) is type(function(**arguments))
        dumps.append(wrapped.saved)
    assert "params.gain.data has 1 NaN" in compare.replay_dump(dumps[0], op=LAYER).run["sentence"]
    assert "params.gain.data has 1 NaN" in compare.replay_dump(dumps[1]).run["sentence"]
    assert compare.load_dump(dumps[1])["output.last_hidden_state"].isnan().all()


def test_code_with_no_op_is_rerun_on_its_own_classes(tmp_path):
    def overflowing(x, params):
        return {"out": (layer(x, params)["out"].tanh() + 100).exp()}

    wrapped = compare.capture(overflowing, tmp_path / "nan.pt")
    wrapped(**drawn())
    report = compare.replay_dump(wrapped.saved, kernel=overflowing)
    assert report.run["diagnosis"] == "dtype_overflow" and "output.out has 32 NaN" in report.run["sentence"]


@pytest.mark.parametrize("name", ["output", "y", "result"])
def test_a_dump_that_someone_saved_with_its_objects(tmp_path, name):
    arguments = drawn()
    result = layer(**arguments)
    result["out"].sum().backward()
    gradients = {"gain": {"scale": arguments["params"]["gain"].scale.grad}}
    dump = {"inputs": arguments, name: result, "dy.out": torch.ones(4, 8), "grad_params": gradients}
    torch.save(dump, tmp_path / "dump.pt")
    sentence = compare.replay_dump(tmp_path / "dump.pt", op=LAYER).run["sentence"]
    assert sentence.endswith("the recorded y.out, y.sums.0, y.sums.1, dparams.gain.scale match.")
    changed = compare.replay_dump(tmp_path / "dump.pt", op=LAYER, settings={"inputs.params.gain.power": 3})
    assert changed.run["diagnosis"] == "recorded_output_wrong"


def mix(x, experts):
    return [x @ expert["w"] for expert in experts], x.sum()


MIX = Op("mix", mix, mix, [], outputs=("ys", "total"))


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_dotted_names_in_a_flat_file_make_the_tree(tmp_path, suffix):
    draw = Draw(0, "", torch.float32, "cpu")
    arguments = {"x": draw.normal(4, 8), "experts": [{"w": draw.normal(8, 8)} for _ in range(2)]}
    entries = tree.tensors_in(arguments | {"ys": mix(**arguments)[0]})
    entries["ys.1"] = 1.01 * entries["ys.1"]
    path = tmp_path / f"dump.{suffix}"
    save_file(entries, path) if suffix == "safetensors" else np.savez(path, **entries)
    assert rows(compare.replay_dump(path, op=MIX), "recorded") == {"ys.0": "pass", "ys.1": "fail"}


def test_a_dump_cannot_ask_for_a_class_that_the_ops_own_module_lacks(tmp_path):
    seen = []
    op = Op("spy", lambda x, p: seen.append(p) or x * p.w, lambda x, p: x * p.w, [])
    record = {"w": torch.ones(2), "kerntwin_class": "TemporaryDirectory"}
    torch.save({"x": torch.ones(2), "p": record}, tmp_path / "dump.pt")
    assert compare.replay_dump(tmp_path / "dump.pt", op=op).run["diagnosis"] == "ok"
    assert type(seen[0]).__name__ == "SimpleNamespace"
