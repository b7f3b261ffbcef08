"""The gate fails a wrong kernel for each op, and says where it is wrong."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import failed, one_case

import compare
import torch_impl
from compare.ops.kda.inputs import KdaInputs
from compare.ops.moe_lora import MoeInputs
from compare.report.terminal import as_text
from compare.report.text import headline
from torch_impl.kda import decays, prepare, scan, scores, spans, streams, tiles
from torch_impl.moe_lora import project

pytestmark = pytest.mark.usefixtures("unexplained")
KDA = KdaInputs("model", 75, 2, 16, 16, group=2)
MOE = MoeInputs(T=60, E=32, H=32, I=32, k=2, r=4)


def drop_one_update(x):
    x["beta"] = x["beta"].clone()
    x["beta"][0, 40, 3] = -30


def scale_2_percent_off(x):
    x["scale"] = 1.02 * 16**-0.5


def gate_one_token_late(x):
    x["g"] = x["g"].roll(1, 1)


@pytest.mark.parametrize(
    ("op", "kernel"), [("kda_chunk", torch_impl.chunk_kda), ("kda_recurrent", torch_impl.fused_recurrent_kda)]
)
@pytest.mark.parametrize("fault", [drop_one_update, scale_2_percent_off, gate_one_token_late])
def test_kda_faults_in_bf16(op, kernel, fault):
    def wrong(q, k, v, g, beta, **options):
        x = {"q": q, "k": k, "v": v, "g": g, "beta": beta} | options
        fault(x)
        return kernel(**x)

    short = KdaInputs("model", 48, 2, 16, 16, group=2)
    report = compare.verify(one_case(op, short, torch.bfloat16, gradients=False), wrong)
    assert "o" in failed(report)
    if fault is drop_one_update:
        assert report.failures[0].worst_tile == {"batch": [0, 0], "token": [32, 47], "head": [3, 3], "value": [0, 15]}


@pytest.mark.slow
def test_a_gate_gradient_lost_to_cancellation():
    """An error that is a rounding of the other gradients' size is far too much for dg under strong decay."""

    def wrong(q, k, v, g, beta, **options):
        g = g.view_as(g)
        g.register_hook(lambda dg: (dg + 0.25) - 0.25)
        return torch_impl.chunk_kda(q, k, v, g, beta, **options)

    assert failed(compare.verify("kda_chunk", wrong, pattern="decay5-T75-bf16")) == {"dg"}


def test_a_solve_by_repeated_squaring_and_one_in_tf32():
    def blocks(function):
        return lambda A: function(A.transpose(1, 2), torch.eye(64, device=A.device)).transpose(1, 2)

    def squaring(A, eye):
        inverse = eye - A
        for _ in range(5):
            A = A @ A
            inverse = inverse @ (eye + A)
        return inverse

    def substitution(A, eye):
        return torch.linalg.solve_triangular(eye + A, eye, upper=False)

    def tf32(A, eye):
        return substitution((A.view(torch.int32) & -8192).view(torch.float32), eye)

    verdicts = [
        compare.verify("solve_tril", blocks(f), pattern="C64-B1-T64").ok for f in (substitution, squaring, tf32)
    ]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize(
    "change",
    [
        *(lambda x, name=name: {name: 0 * x[name]} for name in ("gate_lora_b", "up_lora_b", "down_lora_b")),
        lambda x: {"expert_ids": x["expert_ids"].where(x["expert_ids"] != -1, 4)},
        lambda x: {"up_lora_b": x["up_lora_b"].mT.reshape(x["up_lora_b"].shape)},
    ],
    ids=["no gate LoRA", "no up LoRA", "no down LoRA", "-1 wraps", "B in another layout"],
)
def test_moe_faults(change):
    def wrong(*tensors, lora_alpha):
        x = dict(zip(torch_impl.moe_lora.__code__.co_varnames, tensors, strict=False))
        return torch_impl.moe_lora(**x | change(x), lora_alpha=lora_alpha)

    assert failed(compare.verify("moe_lora", wrong, pattern="hostile-ids-bf16", forward_only=True)) == {"y"}


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize("fault", [torch.nan, 1.2])
def test_bad_experts_are_named_with_ranges_folded(traced, fault):
    def spoil(gate_proj):
        gate_proj = gate_proj.clone()
        gate_proj[17:25] *= fault
        return gate_proj

    def wrong(x, ids, weights, gate_proj, *rest, lora_alpha):
        return torch_impl.moe_lora(x, ids, weights, spoil(gate_proj), *rest, lora_alpha=lora_alpha)

    if traced:
        wrong.stages = lambda **x: torch_impl.moe_lora_stages(**x | {"gate_proj": spoil(x["gate_proj"])})
    report = compare.verify(one_case("moe_lora", MoeInputs(T=150, E=28, H=32, I=32, k=2, r=4), gradients=False), wrong)
    assert f"FAIL moe_lora case: experts 17-24{', first at gate' if traced else ''}\n" in as_text(report)


@triton.jit
def _hard_sigmoid(x):
    return tl.minimum(tl.maximum(x / 6 + 0.5, 0.0), 1.0)


@triton.jit
def _first_order_inverse(A, C: tl.constexpr, LEVELS: tl.constexpr, OPERANDS: tl.constexpr, PRECISION: tl.constexpr):
    return tl.where(tl.arange(0, C)[:, None] == tl.arange(0, C)[None, :], 1.0, -A)


@triton.jit
def _half_strength(raw, BETA_MAX: tl.constexpr):
    return 0.5 / (1.0 + tl.exp(-raw)), 1.0


@triton.jit
def _no_chunk_decay(p, i_block, column, R: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    tile = streams.fetch(p, i_block, column, R, D, WIDTH)
    return tile * 0 + 1 if R == 1 else tile


@triton.jit
def _keys_for_queries(Aqk, Akk, q, k, gates, halvings, i, C: tl.constexpr, DTYPE: tl.constexpr, P: tl.constexpr):
    return scores.add_scores(Aqk, Akk, k, k, gates, halvings, i, C, DTYPE, P)


@triton.jit
def _doubled_output(p, tokens, T, i_head, H, d, D: tl.constexpr, x):
    tiles.store_tokens(p, tokens, T, i_head, H, d, D, 2 * x)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("module", "name", "wrong", "stage"),
    [
        (decays, "write_strength", _half_strength, "gate"),
        (decays, "until_end", spans.since_start, "cumulative sum"),
        (prepare, "add_scores", _keys_for_queries, "Akk and Aqk"),
        (prepare, "invert", _first_order_inverse, "solve"),
        (scan, "fetch", _no_chunk_decay, "state"),
        (scan, "store_tokens", _doubled_output, "output"),
        (project, "sigmoid", _hard_sigmoid, "activation"),
    ],
)
def test_a_fault_inside_a_kernel_is_laid_to_its_stage_alone(monkeypatch, module, name, wrong, stage):
    monkeypatch.setattr(module, name, wrong)
    report = compare.verify(
        one_case(*(("moe_lora", MOE) if module is project else ("kda_chunk", KDA)), gradients=False)
    )
    assert {row.stage for row in report.failures if row.stage} == {stage}
    assert headline(report.failures).endswith(f"first at {stage}")
