"""`verify_model` lays a fault to its own module, and lets honest changes of form pass."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import python
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import WIDTH, Block, FusedAttention, Model, blamed, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

import compare
from compare.models.locating import Locator
from compare.report.html import as_html
from compare.report.terminal import as_text

BF16 = torch.bfloat16


def with_forward(module, forward):
    module.forward = forward.__get__(module)


def assert_passes(report):
    assert report.ok and report.first_bad is None, as_text(report)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_an_honest_model_passes_and_everything_is_as_it_was(device, dtype):
    model, reference, args = pair(device, dtype)
    model.blocks[0].out.bias.grad = before = torch.ones_like(model.blocks[0].out.bias)
    state = torch.get_rng_state()
    report = compare.verify_model(model, reference, args, backward=True)
    assert_passes(report)
    rows = {(row.case, row.tensor) for row in report.rows if row.status == "pass"}
    # The tied table has a gradient from its own module, and another from the model's code.
    assert {("blocks.1.norm", "dweight"), ("embed", "dweight"), ("(model)", "d(embed.weight)")} <= rows
    assert [name for name, x in model.named_parameters() if x.grad is not None] == ["blocks.0.out.bias"]
    assert before.eq(1).all() and torch.equal(state, torch.get_rng_state())
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in (*model.modules(), *reference.modules()))
    assert [row.status for row in report.rows if row.check == "end"] == ["pass"]


def test_faults_in_a_child_and_in_parents_are_all_found_in_order(device):
    model, reference, args = pair(device)
    model.blocks[1].norm.eps, model.blocks[1].gain, model.blocks[0].attention.scale = 1e-3, 1.01, 0.26
    report = compare.verify_model(model, reference, args)
    assert blamed(report) == ["blocks.0.attention", "blocks.1.norm", "blocks.1"]
    assert (report.first_bad, report.exit_status) == ("blocks.0.attention", 1)
    assert "rounding does not explain it" in as_text(report)


def test_a_parent_that_errs_before_its_child_comes_first(device):
    model, reference, args = pair(device)
    model.blocks[0].norm.eps = 1e-3
    with_forward(
        model.blocks[0], lambda self, x, cache: x + self.out(self.act(self.attention(self.norm(1.01 * x), cache)))
    )
    assert blamed(compare.verify_model(model, reference, args)) == ["blocks.0", "blocks.0.norm"]


def test_a_formula_that_bf16_hides_is_found(device):
    model, reference, args = pair(device, BF16)
    model.blocks[1].norm.eps = 1e-4
    report = compare.verify_model(model, reference, args)
    assert [(row.case, row.check) for row in report.failures] == [("blocks.1.norm", "maths")]
    assert report.failures[0].relative_error < 1e-4


class Opaque(torch.autograd.Function):
    """A kernel: no ATen op shows what it does."""

    @staticmethod
    def forward(ctx, x, scale, gradient_scale):
        ctx.save_for_backward(x := x.detach())
        ctx.scale = gradient_scale
        return (scale * F.silu(torch.from_numpy(x.float().cpu().numpy()))).to(x)

    @staticmethod
    def backward(ctx, dy):
        return torch.ops.aten.silu_backward(ctx.scale * dy.float(), ctx.saved_tensors[0].float()).to(dy), None, None


@pytest.mark.parametrize(("scales", "check"), [((1, 1), None), ((1.01, 1), "accuracy"), ((1, 1.01), "gradients")])
def test_a_kernel_in_bf16_is_held_to_the_budget_in_both_passes(device, scales, check):
    model, reference, args = pair(device, BF16)
    with_forward(model.blocks[0].act, lambda self, x: Opaque.apply(x, *scales))
    report = compare.verify_model(model, reference, args, backward=True)
    assert [(row.case, row.check) for row in report.failures] == ([("blocks.0.act", check)] if check else [])
    assert report.ok == (check is None) and "would pass: blocks.0.act." in as_text(report)


def test_a_kernel_that_takes_tf32_unasked_fails_unless_that_is_allowed(device):
    def truncated(x):
        return torch.from_numpy((x.detach().cpu().numpy().view("int32") & -(2**13)).view("float32")).to(device)

    model, reference, args = pair(device)
    with_forward(model.blocks[0].out, lambda self, x: F.linear(truncated(x), truncated(self.weight), self.bias))
    (row,) = compare.verify_model(model, reference, args).failures
    assert row.case == "blocks.0.out" and "tf32" in row.explanation
    assert_passes(compare.verify_model(model, reference, args, tf32=True))


def test_a_gradient_that_cancels_is_still_held_to_its_budget(device):
    def with_a_leak(self, x):
        return F.linear(x, self.weight, self.bias) + 1e-3 * (self.bias - self.bias.detach()) * x

    model, reference, args = pair(device)
    with_forward(model.blocks[0].attention.k, with_a_leak)
    report = compare.verify_model(model, reference, args, backward=True)
    assert [(row.case, row.tensor) for row in report.failures] == [("blocks.0.attention.k", "dbias")]


def test_what_cannot_be_judged_is_listed_and_is_not_green(device):
    model, _, args = pair(device)
    with_forward(model.blocks[0].act, lambda self, x: Opaque.apply(x, 1, 1))
    report = compare.verify_model(model, None, args)
    assert (report.exit_status, report.first_bad) == (3, None)
    assert [row.case for row in report.rows if row.unjudged] == ["blocks.0.act"]
    assert "takes floats out of torch" in as_text(report)


def test_an_overflow_is_laid_to_the_module_in_which_it_begins(device):
    model, _, args = pair(device, torch.float16)
    with torch.no_grad():
        model.blocks[0].attention.v.bias.fill_(100)
        model.blocks[0].out.weight.fill_(100)
    report = compare.verify_model(model, None, args)
    assert report.first_bad == "blocks.0.out" and "overflow fp16" in report.failures[0].reason


def test_a_child_that_overwrites_the_residual_is_blamed_and_its_parent_is_not(device):
    model, reference, args = pair(device)
    model.blocks[0].act.inplace, model.blocks[0].gain = True, 1.01  # Nobody reads what that overwrites.
    with_forward(model.blocks[1].norm, lambda self, x: x.copy_(type(self).forward(self, x)))
    report = compare.verify_model(model, reference, args)
    assert [(row.case, row.check) for row in report.failures] == [("blocks.0", "accuracy"), ("blocks.1.norm", "memory")]


def test_a_detached_result_fails(device):
    model, reference, args = pair(device)
    model.blocks[1].attention.register_forward_hook(lambda module, args, y: y.detach())
    assert blamed(compare.verify_model(model, reference, args, backward=True)) == ["blocks.1.attention"]


@pytest.mark.parametrize("fused_side", ["model", "reference"])
def test_fused_and_split_weights_are_judged_in_the_part_that_both_share(device, fused_side):
    model, reference, args = pair(device)
    for block in (model if fused_side == "model" else reference).blocks:
        block.attention = FusedAttention(block.attention)
    report = compare.verify_model(model, reference, args, backward=True)
    assert_passes(report)
    assert len([row for row in report.rows if row.case == "blocks.0.attention" and "weight" in row.tensor]) in (1, 3)


def test_a_fused_weight_in_the_wrong_order_fails(device):
    model, reference, args = pair(device)
    model.blocks[1].attention = FusedAttention(model.blocks[1].attention, "kqv")
    assert blamed(compare.verify_model(model, reference, args)) == ["blocks.1.attention"]


@given(st.permutations(range(3)), st.booleans(), st.booleans(), st.integers(0, 99))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_a_weight_is_found_however_it_is_fused_and_so_is_its_gradient(order, is_stacked, is_turned, seed):
    pieces = torch.randn(2, 3, 5, 4, generator=torch.Generator().manual_seed(seed))
    fused = [(torch.stack if is_stacked else torch.cat)([x[i] for i in order]) for x in pieces]
    values, gradient = ({"a.all.weight": x.mT if is_turned else x} for x in fused)
    locator = Locator(values, str)
    for i in range(3):
        assert torch.equal(locator.find("a.one.weight", pieces[0, i]).take(gradient), pieces[1, i])
    assert locator.find("a.one.weight", pieces[0, 0] + 1) is None


def test_weights_that_differ_come_first(device):
    model, reference, args = pair(device)
    model.blocks[0].norm.eps = 1e-3
    with torch.no_grad():
        model.blocks[1].out.weight.copy_(reference.blocks[1].out.weight.T)
        model.blocks[1].norm.weight[3] += 1e-3
    report = compare.verify_model(model, reference, args)
    assert blamed(report) == ["blocks.1.norm", "blocks.1.out", "blocks.0.norm"]
    assert ["1 of its 16" in report.failures[0].reason, "transpose" in report.failures[1].reason] == [True, True]


def test_a_weight_that_is_held_transposed_and_used_so_passes(device):
    model, reference, args = pair(device)
    model.blocks[0].out.weight = nn.Parameter(reference.blocks[0].out.weight.detach().T.clone())
    with_forward(
        model.blocks[0].out, lambda self, x: torch.addmm(self.bias, x.flatten(0, 1), self.weight).view(x.shape)
    )
    assert_passes(compare.verify_model(model, reference, args, backward=True))


def test_other_names_take_a_map(device):
    model, reference, args = pair(device)
    model.blocks[1].attention.scale *= 1.02
    wrapped = nn.Sequential()
    wrapped.inner = model
    assert compare.verify_model(wrapped, reference, args, names={"inner": ""}).first_bad == "inner.blocks.1.attention"
    with pytest.raises(ValueError, match=r"has no 'iner'\. Did you mean 'inner'"):
        compare.verify_model(wrapped, reference, args, names={"iner": ""})


@pytest.mark.parametrize("gain", [1.0, 1.5])
def test_a_residual_may_be_added_on_either_side_of_a_boundary(device, gain):
    """With another gain, a fault tries to pass as such a change of form."""
    model, reference, args = pair(device)
    with_forward(model.blocks[0].out, lambda self, x: 2 * F.linear(x, self.weight, self.bias))
    model.blocks[0].gain = gain / 2
    report = compare.verify_model(model, reference, args)
    assert blamed(report) == ([] if gain == 1 else ["blocks.0.out", "blocks.0"])


def test_a_norm_that_also_returns_the_residual_counts_as_its_parents_code(device):
    def block(self, x, cache):
        normed, residual = self.norm(x / 2, x / 2)
        return residual + self.out(self.act(self.attention(normed, cache)))

    model, reference, args = pair(device)
    with_forward(model.blocks[0].norm, lambda self, x, residual: (type(self).forward(self, x + residual), x + residual))
    with_forward(model.blocks[0], block)
    report = compare.verify_model(model, reference, args, backward=True)
    assert_passes(report)
    assert "blocks.0.norm" in report.run["notes"][0]


@pytest.mark.parametrize("change", ["in place", "in chunks", "reentrant", "checkpoint", "autocast", "fp32 reference"])
def test_honest_ways_of_running_pass(device, change):
    model, reference, args = pair(device)
    for block in model.blocks:
        if change == "in place":
            block.act.inplace = True
        if change == "in chunks":
            with_forward(
                block, lambda s, x, c: x + torch.cat([*map(s.out, s.act(s.attention(s.norm(x), c)).chunk(2, 1))], 1)
            )
        if change in ("reentrant", "checkpoint"):
            with_forward(block, lambda s, x, c: checkpoint(Block.forward, s, x, c, use_reentrant=change == "reentrant"))
    model = model.bfloat16() if change == "fp32 reference" else model
    with torch.autocast(device, BF16, enabled=change == "autocast"):
        assert_passes(compare.verify_model(model, None if change == "autocast" else reference, args, backward=True))


def test_an_input_that_is_overwritten_and_read_again_has_its_gradient_judged(device):
    def make():
        model = Model()
        for block in model.blocks:
            block.act.inplace = True
            block.__class__ = Overwriting
        return model

    class Overwriting(Block):
        def forward(self, x, cache):
            self.act(y := self.out(x))
            return x + y

    assert_passes(compare.verify_model(*pair(device, make=make), backward=True))


def test_torchs_own_layers_are_followed_to_the_end_in_fp64_too(device):
    def make():
        return nn.Sequential(
            nn.Embedding(32, WIDTH), nn.Conv1d(12, 12, 1), nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0)
        )

    model, reference, args = pair(device, torch.float64, make)
    report = compare.verify_model(model, reference, args)
    assert report.ok and [row.status for row in report.rows if row.check == "end"] == ["pass"], as_text(report)
    model[2].self_attn.num_heads = 4
    assert blamed(compare.verify_model(model, reference, args)) == ["2.self_attn"]


def test_a_fault_that_the_reference_has_bit_for_bit_is_told_and_hides_no_other():
    model, reference, _ = pair("cpu", BF16, lambda: nn.Sequential(nn.LayerNorm(WIDTH)))
    x = torch.randn(4096, WIDTH, generator=torch.Generator().manual_seed(0)).to(BF16)
    if compare.verify_model(model, None, x, backward=True).ok:
        pytest.skip("this torch sums the gradients of layer_norm in fp32")
    report = compare.verify_model(model, reference, x, backward=True)
    assert report.ok and "the very same bits" in as_text(report)
    with_forward(model[0], lambda s, x: F.layer_norm(x, [WIDTH], s.weight, s.bias + (s.bias - s.bias.detach()) / 64))
    assert [row.tensor for row in compare.verify_model(model, reference, x, backward=True).failures] == ["dbias"]


def test_dropout_that_draws_alike_is_judged(device):
    model, reference, args = pair(device, make=lambda: nn.Sequential(nn.Embedding(32, WIDTH), nn.Dropout(0.5)))
    assert_passes(compare.verify_model(model, reference, args))
    assert compare.verify_model(model, reference.eval(), args).first_bad == "1"


def scaling_backend(graph, inputs):
    """A compiler with a fault in `softmax`."""
    for node in graph.graph.find_nodes(op="call_method", target="softmax"):
        with graph.graph.inserting_after(node):
            wrong = graph.graph.call_function(torch.mul, (node, 1.02))
        node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)
    graph.recompile()
    return graph


@pytest.mark.parametrize(
    ("backend", "fullgraph", "first_bad"),
    [("eager", False, None), (scaling_backend, False, "blocks.0.attention"), (scaling_backend, True, "")],
)
def test_with_no_reference_it_finds_what_a_compiler_broke(device, backend, fullgraph, first_bad):
    model, _, args = pair(device)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    before = compiled(*args)
    report = compare.verify_model(compiled, None, args)
    assert (report.first_bad, report.ok) == (first_bad, first_bad is None)
    assert "as you compiled it" in as_text(report) and torch.equal(compiled(*args), before)


def test_decoding_is_judged_against_a_prefill(device):
    def decode(model, tokens):
        cache = {}
        for piece in tokens.split([10, 1, 1], 1):
            model(piece, cache)

    def forgetful(self, x, cache):
        cache[self] = [kept[:, 1:] for kept in cache[self]] if self in cache else (x[:, :0], x[:, :0])
        return type(self).forward(self, x, cache)

    model, reference, args = pair(device)
    assert_passes(compare.verify_model(model, None, args, decode=decode))
    with_forward(model.blocks[1].attention, forgetful)
    assert blamed(compare.verify_model(model, reference, args, decode=decode)) == ["blocks.1.attention"]
    with pytest.raises(ValueError, match="on each of the 12 tokens once"):
        compare.verify_model(model, None, args, decode=lambda model, tokens: model(tokens[:, :5], {}))


def test_a_failing_module_is_saved_for_verify_call_and_replay(device, tmp_path):
    model, reference, args = pair(device)
    model.blocks[1].attention.scale *= 1.02
    report = compare.verify_model(model, reference, args, backward=True, dumps=tmp_path)
    path, wrong, right = (
        report.run["dumps"]["blocks.1.attention"],
        model.blocks[1].attention,
        reference.blocks[1].attention,
    )
    assert report.failures[0].repeat.endswith("blocks.1.attention.pt")
    assert compare.verify_call(wrong, right, path, checks=(), forward_only=True).failures[0].tensor == "y"
    assert compare.replay_dump(path, device=device).run["diagnosis"] == "recorded_output_wrong"
    assert {"output", "dx"} <= {
        row.tensor for row in compare.replay_dump(path, kernel=reference, device=device).failures
    }
    against_itself = compare.replay_dump(path, kernel=model, device=device)
    assert against_itself.ok and "module_gradients.q.weight" in {row.tensor for row in against_itself.rows}


def test_the_reports_show_modules_and_keep_a_name_as_text(device, tmp_path):
    model, reference, args = pair(device)
    for each in (model, reference):
        each.blocks[1].__class__ = type("<b>Block", (Block,), {})
    model.blocks[1].gain = 1.01
    compare.verify_model(model, reference, args).save(tmp_path / "report.json")
    report = compare.Report.load(tmp_path / "report.json")
    lines = [line.split() for line in as_text(report).splitlines()]
    assert report.first_bad == "blocks.1" and ["blocks.1", "<b>Block", "FAIL"] in [line[:3] for line in lines]
    assert sum(line[:1] == ["norm"] for line in lines) == 1
    page = as_html(report)
    assert "by module and layer" in page and "growth with depth" in page and "<b>Block" not in page


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model": torch.relu}, "For a plain function, use verify_call"),
        ({"args": 3}, "expected a tuple"),
        ({"mask": torch.zeros(2, 12)}, "every token is padding"),
        ({"decode": 3, "backward": True}, "cannot be had with backward"),
        ({"model": Model().requires_grad_(False), "backward": True}, "no result of the model requires a gradient"),
    ],
)
def test_bad_input_names_its_cause(change, said):
    with pytest.raises(ValueError, match=said):
        compare.verify_model(**dict(zip(("model", "reference", "args"), pair("cpu"), strict=True)) | change)


def test_a_result_of_another_shape_fails(device):
    model, reference, args = pair(device)
    model.register_forward_hook(lambda module, args, y: y[:, -1])
    assert compare.verify_model(model, reference, args).first_bad == ""


@pytest.mark.slow
def test_the_command_exits_with_1_and_writes_the_first_bad_module(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def both():\n    return nn.Sequential(nn.GELU('tanh')), nn.Sequential(nn.GELU()), (torch.randn(8, 8),)\n"
    )
    result = python("-m", "compare", "model", "mine:both", "--json", "out.json", "--dumps", "dumps", cwd=tmp_path)
    assert result.returncode == 1 and "FAIL, first in 0" in result.stdout, result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["first_bad"] == "0"
