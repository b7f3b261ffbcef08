import gzip
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from helpers import ROOT
from safetensors.torch import save_file

import compare
import torch_impl
from compare import Draw
from compare.cli import main
from compare.ops.kda.inputs import KdaInputs
from compare.ops.moe_lora import MoeInputs
from compare.report.terminal import as_text

pytestmark = pytest.mark.filterwarnings("ignore:.*is not finite")


def moe(dtype=torch.bfloat16, **sizes):
    return MoeInputs(**{"T": 12, "E": 4, "H": 32, "I": 32, "k": 2, "r": 4} | sizes)(Draw(0, "", dtype, "cpu"))


def kda(regime="plain", dtype=torch.float32, **sizes):
    return KdaInputs(regime, **{"T": 40, "H": 2, "K": 16, "V": 16} | sizes)(Draw(0, "", dtype, "cpu"))


def on(device, x):
    return {name: y.to(device) if isinstance(y, torch.Tensor) else y for name, y in x.items()}


@pytest.fixture
def replay(tmp_path):
    def run(entries, **options):
        torch.save(entries, tmp_path / "dump.pt")
        report = compare.replay_dump(tmp_path / "dump.pt", **options)
        assert report.exit_status == (report.run["diagnosis"] != "ok")
        assert json.loads(report.as_json())["diagnosis"] == report.run["diagnosis"]
        return as_text(report).splitlines()[0]

    return run


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)))


def test_bad_input_counts_only_what_the_op_reads(replay):
    x = moe(E=28, T=80)
    x["expert_ids"][x["expert_ids"] == 3] = -1
    x["up_proj"][3] = x["weights"][x["expert_ids"] < 0] = torch.nan
    assert replay(x).startswith("ok: ")
    x["down_lora_b"][17:25, 5] = torch.inf
    assert "bad_input: " in (said := replay(x))
    assert said.endswith("down_lora_b has 32 NaN or infinite value(s) (experts 17-24).")
    y = kda(lengths=(30,))
    y["v"][0, 35] = y["k"][0, 7:9, 1] = torch.nan
    assert replay(y).endswith(": k has 32 NaN or infinite value(s) (head 1; tokens 7-8).")


def test_unstable_maths_says_where_and_why(replay):
    x = kda()
    x["k"][0, 20:, 1] *= 6
    said = replay(x)
    assert said.startswith("unstable_math: ")
    assert "head 1" in said and "above 2 from token 20" in said and "normalise k" in said
    assert "g is positive" in replay(kda() | {"g": torch.ones(1, 40, 2, 16)})


def test_a_true_value_that_does_not_fit_names_its_stage(replay):
    x = moe(torch.float16)
    x["input_data"] *= 300
    assert replay(x).startswith("dtype_overflow: The maths is stable, but stage activation")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "how_often"), [((1, 1, 1), "every time (3 of 3"), ((0, 1, 0), "not every time (1 of 3")]
)
def test_a_kernel_fault_says_where_and_how_often(replay, calls, how_often):
    wrong = iter(calls)

    def kernel(*args, **options):
        o, state = torch_impl.fused_recurrent_kda(*args, **options)
        o[0, 20, 1] += next(wrong)
        return o, state

    said = replay(kda(), kernel=kernel)
    assert said.startswith(f"kernel_fault: Only the kernel diverges, {how_often}")
    assert "token 16-31, head 1" in said


def test_a_wrong_recorded_output_names_heads(replay, device):
    x = kda()
    output = torch_impl.chunk_kda(**on(device, x))[0]
    assert replay(x | {"output": output}).endswith("and the recorded output matches.")
    output[0, 5:9, 1] = torch.nan
    said = replay(x | {"output": output})
    assert said.startswith("recorded_output_wrong: ") and said.endswith("wrong at head 1; tokens 5-8.")


def test_cancellation_is_ill_conditioned_and_a_precision_is_named(replay):
    x = moe(E=2)
    for name in [name for name in x if name.endswith(("_proj", "_a", "_b"))]:
        x[name][1] = x[name][0]
    x["down_proj"][1] *= 1.01
    x["weights"] = torch.tensor([1.0, -1.0]).repeat(12, 1)
    said = replay(x)
    assert said.startswith("ill_conditioned: Rounding to torch.bfloat16 alone") and "would leave about" in said


def test_an_optimizer_step_from_its_saved_state(replay, device, tmp_path):
    p = torch.nn.Parameter(torch.ones(9, 4, device=device))
    p.grad = Draw(0, "", torch.float32, device).normal(9, 4)
    optimizer = torch_impl.PSGDQuad([p], momentum=0.3)
    optimizer.step()
    dump = {"param": p, "grad": p.grad}
    assert replay(dump | {"optimizer": optimizer.state_dict()}).startswith("ok: ")
    optimizer.state[p]["Q1"][0, 0] = torch.nan
    assert "Q1 has 1 NaN" in replay(dump | {"state": optimizer.state[p]}, shrink_to=tmp_path / "small.pt")
    assert compare.load_dump(tmp_path / "small.pt")["grad"].shape == (2, 2)
    assert "Q1 has 1 NaN" in compare.replay_dump(tmp_path / "small.pt").run["sentence"]
    undamped = {"grad": 0 * p.grad, "damping": 0.0, "preconditioner_init_scale": None}
    assert replay(dump | undamped).startswith("unstable_math: ")


def test_the_analyses_are_functions():
    from compare.ops import kda_analysis, moe_replay, psgd_replay

    ones = torch.ones(1, 64, 1, 1)
    rows = kda_analysis.conditioning({"q": ones, "k": ones, "v": ones, "g": 0 * ones, "beta": ones[..., 0]}).rows
    assert rows == [[C, 1.0, 2.0, 2.0 * C] for C in (4, 8, 16, 32, 64)]  # M is all ones below, and M^-1 bidiagonal.
    x = moe()
    x["up_proj"][2, 0, 0] = 1e4
    assert moe_replay.weight_statistics(x).rows[0][:2] == ["up_proj", 2]
    assert psgd_replay.spectra({"Q0": torch.tensor([[1.0, 2], [2, 1]])}).rows[0][2::4] == pytest.approx([-1, 3])


def as_numpy(x):
    return {name: y.numpy() if isinstance(y, torch.Tensor) else np.float64(y) for name, y in x.items()}


SAVERS = {
    "zip": lambda x, path: torch.save(x | {"layer_idx": 3, "expert_num": np.int64(4), "note": "<b>"}, path),
    "legacy": lambda x, path: save_unzipped(x, path),
    "nested": lambda x, path: torch.save({"inputs": x | {"up_proj": torch.nn.Parameter(x["up_proj"])}}, path),
    "numpy values": lambda x, path: torch.save(as_numpy(x), path),
    "npz": lambda x, path: np.savez(path.open("wb"), **as_numpy(x)),
    "compressed npz": lambda x, path: np.savez_compressed(path.open("wb"), **as_numpy(x)),
    "safetensors": lambda x, path: save_file(dict(list(x.items())[:-1]), path, {"lora_alpha": "32.0"}),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_dumps_load_as_people_save_them(save, tmp_path):
    x = moe(torch.float32, I=2100)  # large enough to be memory-mapped
    save(x, tmp_path / "dump")
    loaded = compare.load_dump(tmp_path / "dump")
    torch.testing.assert_close({name: loaded[name] for name in x}, x, rtol=0, atol=0)


def save_unzipped(entries, path):
    torch.save(entries, path, _use_new_zipfile_serialization=False)


def test_the_unzipped_format_opens_whole(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn)
    saved = {str(dtype)[6:]: base.to(dtype) for dtype in dtypes}
    saved |= {"base": base, "view": base[1:, ::2].T, "again": base, "empty": base[:0].clone(), "none": None}
    saved |= {"parameter": torch.nn.Parameter(-base), "sparse": base.to_sparse(), "number": 0.5}
    save_unzipped(saved, tmp_path / "old.pt")
    loaded = compare.load_dump(tmp_path / "old.pt")
    torch.testing.assert_close({name: loaded[name] for name in saved}, saved, rtol=0, atol=0)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].data_ptr()


def test_an_unzipped_file_that_is_cut_anywhere_or_has_no_data_is_refused(tmp_path):
    save_unzipped({"a": torch.ones(300), "b": torch.ones(2)}, path := tmp_path / "old.pt")
    whole = path.read_bytes()
    without_storages = whole[: whole.rindex(b"\x80\x02]")] + pickle.dumps([], 2)
    claims_more = whole.replace(b"cpuq\x06M,\x01", b"cpuq\x06M,\x71")
    assert claims_more != whole
    for damaged in (*(whole[:size] for size in range(1, len(whole), 7)), without_storages, claims_more):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cut short|corrupt"):
            compare.load_dump(path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def lying_npz(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("q.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})


def without(name):
    return {key: x for key, x in moe().items() if key != name}


@pytest.mark.parametrize(
    ("spoil", "args", "message"),
    [
        (lambda path: path.unlink(), "", "No such file"),
        (lambda path: path.write_bytes(b""), "", "it is empty"),
        (lambda path: path.write_text("a,b\n1,2\n"), "", "not a .pt, .safetensors or .npz file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "", "cut short or corrupt"),
        (flip_a_bit, "", "checksum"),
        (lying_npz, "", "too short for its shape"),
        (lambda path: torch.save({"q": Payload(path.with_name("ran"))}, path), "", "never unpickled"),
        (lambda path: save_unzipped({"q": Payload(path.with_name("ran"))}, path), "", "never unpickled"),
        (lambda path: save_unzipped({"q": torch.nn.Linear(2, 2)}, path), "", "never unpickled"),
        (lambda path: path.write_bytes(pickle.dumps(Payload(path.with_name("ran")), 2)), "", "a plain pickle"),
        (lambda path: torch.save(moe(), path, pickle_protocol=4), "", "pickle protocol 4"),
        (lambda path: path.write_bytes(pickle.dumps({"q": np.ones(2)}, 5)), "", "again with torch.save"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())), "", "gzip: unpack it first"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "", "git lfs pull"),
        (lambda path: torch.save(moe() | {"op": "this:s"}, path), "", "add --op this:s"),
        (lambda path: np.savez(path.open("wb"), q=np.array([{}])), "", "never unpickled"),
        (lambda path: torch.save(torch.ones(2), path), "", "expected a dict"),
        (lambda path: torch.save({"q": torch.ones(1).expand(2**40)}, path), "", "above the limit of 16 GiB"),
        (lambda path: None, "--max-gib 1e-6", "above the limit"),
        (lambda path: torch.save({"foo": torch.ones(2)}, path), "", "no op has arguments named like its entries (foo)"),
        (lambda path: torch.save(without("up_proj"), path), "", "no up_proj"),
        (lambda path: torch.save(without("lora_alpha"), path), "", "--set lora_alpha=VALUE"),
        (lambda path: torch.save({"a": moe(), "b": moe()}, path), "", "could be a.input_data or b.input_data"),
        (
            lambda path: torch.save(moe() | {"weights": torch.ones(3, 2)}, path),
            "",
            "weights: expected shape [T=12, k=2]",
        ),
        (lambda path: torch.save(moe() | {"output": torch.ones(3, 2)}, path), "", "output: expected floats of shape"),
        (lambda path: torch.save(moe() | {"kerntwin_dump": 2}, path), "", "Upgrade kerntwin"),
        (lambda path: None, "--set expert_num=5", "expert_num is 5, but the tensors' shapes give 4"),
        (lambda path: None, "--set lora_alpha=big", "lora_alpha: expected a number, got 'big'"),
        (lambda path: None, "--set alpha=16", "--set alpha: moe_lora has no such argument"),
        (lambda path: None, "--rename x=input_data", "--rename x: the dump has no such entry"),
        (lambda path: None, "--tp 3", "divisor of the intermediate size I=32"),
    ],
)
def test_an_unusable_dump_gets_one_line_and_exit_2(spoil, args, message, tmp_path):
    torch.save(moe(), path := tmp_path / "dump.pt")
    spoil(path)
    result = command("replay", path, *args.split())
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1), result.output
    assert message in result.output
    assert not (tmp_path / "ran").exists() and "this" not in sys.modules


def test_set_rename_and_tp(tmp_path):
    x = without("lora_alpha")
    torch.save({"hidden_states": x.pop("input_data"), **x}, tmp_path / "dump.pt")
    result = command(
        "replay", tmp_path / "dump.pt", "--set", "lora_alpha=16", "--rename", "hidden_states=input_data", "--tp", 4
    )
    assert result.exit_code == 0, result.output
    assert "partition check: 36 shards" in result.output


def test_tp_catches_a_kernel_that_takes_a_shard_for_contiguous(replay):
    def kernel(x, ids, weights, gate, up, down, *others, lora_alpha):
        dense = down.as_strided(down.shape, (down[0].numel(), down.shape[2], 1))
        return torch_impl.moe_lora(x, ids, weights, gate, up, dense, *others, lora_alpha=lora_alpha)

    assert replay(moe(), kernel=kernel).startswith("ok: ")
    assert replay(moe(), kernel=kernel, tp=2).startswith("kernel_fault: The kernel is right on the whole weights")


@pytest.mark.interpreter
def test_a_large_dump_is_diagnosed_without_the_interpreter_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("compare.commands.replay.session.INTERPRETER_ELEMENTS", 100)
    torch.save(moe(), tmp_path / "dump.pt")
    result = command("replay", tmp_path / "dump.pt")
    assert (result.exit_code, "the kernel was not judged" in result.stdout.splitlines()[0]) == (3, True)


def test_shrinking_keeps_the_failure_and_gives_a_regression_case(tmp_path):
    x = moe(T=4, E=2, H=4, I=4, k=1)
    x["input_data"][2] = 7
    torch.save(x, tmp_path / "dump.pt")

    def kernel(data, *others, lora_alpha):
        return torch_impl.moe_lora(data, *others, lora_alpha=lora_alpha).masked_fill(
            (data == 7).any(1, True), torch.nan
        )

    report = compare.replay_dump(tmp_path / "dump.pt", kernel=kernel, shrink_to=tmp_path / "small.pt")
    assert report.run["diagnosis"] == "kernel_fault"
    assert compare.load_dump(tmp_path / "small.pt")["input_data"].tolist() == [[7]]
    assert compare.verify(str(tmp_path / "small.pt"), kernel).failures
    assert command("run", tmp_path / "small.pt").exit_code == 0
    assert "exists already" in command("replay", tmp_path / "dump.pt", "--shrink", tmp_path / "small.pt").output


@pytest.mark.slow
def test_shrinking_kda_keeps_heads_and_packing_consistent(tmp_path):
    x = kda("model", T=4, V=1, group=2, lengths=(1, 3))
    x["g"][0, 2, 3, 0] = torch.nan
    torch.save(x, tmp_path / "dump.pt")
    assert command("replay", tmp_path / "dump.pt", "--shrink").exit_code == 1
    small = compare.load_dump(tmp_path / "dump.small.pt")
    assert (small["g"].shape, small["cu_seqlens"].tolist()) == ((1, 1, 2, 16), [0, 0, 1])
    assert torch.equal(small["dt_bias"], x["dt_bias"][32:])


def test_a_dump_of_format_1_opens_whole():
    path = ROOT / "tests/data/dump_v1.pt"
    assert set(compare.load_dump(path)) == set(torch.load(path))
    assert compare.replay_dump(path).run["sentence"].endswith("and the recorded output matches.")
