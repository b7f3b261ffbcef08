import re
import shlex
import warnings

import own_op
import pytest
import torch
from click.testing import CliRunner
from helpers import on, python
from torch.utils.checkpoint import checkpoint

import compare
import torch_impl
from compare import Draw
from compare.cli import main
from compare.ops.kda.inputs import KdaInputs

pytestmark = pytest.mark.filterwarnings("ignore:.*is not finite")


def kda(T):
    return KdaInputs("plain", T=T, H=2, K=16, V=16)(Draw(0, "", torch.float32, "cpu"))


def with_outlier(device):
    x = Draw(0, "", torch.float32, device).normal(4, 16)
    x[2, 3] = 100
    return x.requires_grad_()


def printed(text):
    return shlex.split(re.findall(r"kerntwin ((?:replay|run) .*)", text)[-1])


def warned(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return "\n".join(str(each.message) for each in caught if "not finite" in str(each.message))


def test_capture_saves_the_inputs_as_they_were_once_and_overwrites_nothing(tmp_path):
    def kernel(x, scale=1.0):
        return x.mul_(scale).log()

    (tmp_path / "nan.pt").write_text("earlier")
    wrapped = compare.capture(kernel, tmp_path / "nan.pt")
    wrapped(torch.ones(2), scale=2.0)
    assert wrapped.saved is None
    with pytest.warns(UserWarning, match="kerntwin replay .*nan-1.pt"):
        assert wrapped(torch.ones(2), -3.0).isnan().all()
    wrapped(torch.ones(2), -4.0)
    dump = compare.load_dump(wrapped.saved)
    assert (dump["x"].tolist(), dump["scale"], (tmp_path / "nan.pt").read_text()) == ([1, 1], -3.0, "earlier")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nan-1.pt", "nan.pt"]


def test_a_captured_gradient_replays_to_its_kernel(tmp_path, device):
    def bad_backward(q, k, v, g, beta, **options):
        g = g.view_as(g)
        g.register_hook(lambda dg: dg / 0)
        return torch_impl.chunk_kda(q, k, v, g, beta, **options)

    x = on(device, kda(T=9))
    x["g"].requires_grad_()
    compare.capture(bad_backward, tmp_path / "nan.pt")(**x)[0].sum().backward()
    assert "dg is worst" in compare.replay_dump(tmp_path / "nan.pt", kernel=bad_backward).run["sentence"]
    said = compare.replay_dump(tmp_path / "nan.pt").run["sentence"]
    assert "the kernel agrees with fp64, but the dump's own dg does not match" in said


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_step_with_the_nan_survives_checkpointing(tmp_path, device, reentrant):
    wrapped, x = compare.capture(own_op.naive_softmax, tmp_path / "nan.pt"), with_outlier(device)
    checkpoint(lambda x: wrapped(x).tanh(), x, use_reentrant=reentrant).sum().backward()
    assert x.grad[2].isnan().all() and torch.equal(compare.load_dump(wrapped.saved)["x"], x.cpu())


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")


@pytest.mark.parametrize("mode", [lambda function: function, compiled], ids=["eager", "fullgraph"])
def test_outputs_gradients_and_parameters_are_checked(tmp_path, device, mode):
    x, gain = with_outlier(device), own_op.Gain().to(device)
    kernels = (own_op.naive_softmax, own_op.softplus, gain)
    softmax, softplus, module = (compare.capture(kernel, tmp_path / "nan.pt") for kernel in kernels)
    forward, backward = mode(lambda x: softmax(x, dim=1)), mode(lambda x: module(softplus(x)) + softplus(-x.abs()))
    (forward(x / 100) + backward(x / 100)).sum().backward()
    assert not list(tmp_path.iterdir())

    forward(x)
    (3 * backward(x)).sum().backward()
    assert compare.load_dump(softmax.saved)["dim"] == 1 and module.saved is None
    dump = compare.load_dump(softplus.saved)
    assert torch.equal(dump["logits"], x.cpu()) and (dump["dy"] == 3).all() and dump["dlogits"][2, 3].isnan()

    gain.gain.data.zero_()
    backward(x / 100).sum().backward()
    assert compare.load_dump(module.saved)["module_gradients"]["gain"].isinf()
    assert compare.replay_dump(module.saved, kernel=own_op.Gain).run["diagnosis"] == "unstable_math"


def test_a_gradient_is_the_calls_own_part_and_is_found_beside_an_unused_output(tmp_path, device):
    x = with_outlier(device)
    innocent = compare.capture(lambda x: x.sin() + x.cos(), tmp_path / "innocent.pt")
    faulty = compare.capture(lambda x: (own_op.softplus(x) + 2 * x, x.tanh()), tmp_path / "faulty.pt")
    (innocent(x) + faulty(x)[0]).sum().backward()
    recorded = compare.load_dump(faulty.saved)["dx"]
    assert innocent.saved is None
    torch.testing.assert_close(recorded, (x.sigmoid() + 2).masked_fill(x == 100, torch.nan).cpu(), equal_nan=True)


def test_calls_that_share_autocasts_copy_of_a_weight_are_told_apart(tmp_path, device):
    layer = compare.capture(torch.nn.Linear(2, 2, bias=False).to(device), tmp_path / "nan.pt")
    small, large = (torch.full((4, 2), value, device=device) for value in (1.0, 30000.0))
    with torch.autocast(device, torch.float16):
        loss = layer(small).float().sum() + layer(large).float().sum()
    loss.backward()
    assert torch.equal(compare.load_dump(layer.saved)["input"], large.cpu())


def test_a_mask_and_an_overflow_of_the_loss_scale_are_passed_over(tmp_path):
    mask = compare.capture(lambda x: x.log(), tmp_path / "mask.pt")
    assert mask(torch.eye(2)).isinf().any()
    scaler, triple = (
        torch.amp.GradScaler("cpu", init_scale=2.0**15),
        compare.capture(lambda x: 3 * x, tmp_path / "a.pt"),
    )
    x = torch.ones(2, dtype=torch.float16, requires_grad=True)
    scaler.scale(triple(x).float().sum()).backward()
    assert x.grad.isinf().all() and not list(tmp_path.iterdir())
    faulty = compare.capture(own_op.softplus, tmp_path / "b.pt")
    scaler.scale(faulty(with_outlier("cpu")).sum()).backward()
    assert faulty.saved


@pytest.mark.slow
def test_every_command_for_an_own_op_works_as_printed(tmp_path, device):
    wrapped = compare.capture(own_op.softplus, tmp_path / "a b.pt")
    replay = printed(warned(lambda: wrapped(with_outlier(device)[2:3, 2:4]).sum().backward()))
    result = CliRunner().invoke(main, [*replay, "--shrink"])
    assert (result.exit_code, result.stdout.partition(":")[0]) == (1, "kernel_fault"), result.output
    assert compare.load_dump(tmp_path / "a b.small.pt")["x"].tolist() == [[100]]
    ran = python("-m", "compare", *printed(result.stdout), cwd=tmp_path)
    assert ran.returncode == 1 and "gradients dx" in ran.stdout, ran.stdout + ran.stderr
    assert compare.verify(printed(ran.stdout)[1]).failures

    unnamed = CliRunner().invoke(main, replay[:2])
    assert unnamed.stdout.startswith("not_finite") and f"add --op {replay[3]}" in unnamed.stdout


def test_a_cotangent_that_0_1_0_called_do_is_read(tmp_path):
    x = with_outlier("cpu")
    torch.save({"x": x, "output": own_op.softplus(x), "do": torch.ones(4, 16), "kerntwin_dump": 1}, tmp_path / "a.pt")
    assert compare.replay_dump(tmp_path / "a.pt", op=own_op.SOFTPLUS).run["diagnosis"] == "kernel_fault"


def test_a_function_with_no_op_is_rerun_in_more_digits(tmp_path, device):
    wrapped = compare.capture(own_op.naive_softmax, tmp_path / "nan.pt")
    result = CliRunner().invoke(main, printed(warned(lambda: wrapped(with_outlier(device).bfloat16()))))
    assert result.exit_code == 1 and "output has 1 NaN" in result.stdout and "What went in" in result.stdout
    sentence = compare.replay_dump(wrapped.saved, kernel=own_op.naive_softmax).run["sentence"]
    assert "It is finite in fp64" in sentence
