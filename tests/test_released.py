"""What the user docs of version 0.1.0 show keeps working. Everything else may change."""

import importlib
import inspect

import pytest

from compare.cli import main
from compare.ops.registry import NAMED

# Each name, with the number of arguments that the docs pass by position, and the keywords that they show.
CALLS = {
    "compare:Op": (
        4,
        "axes outputs differentiable output_dtypes mutates static carry chunked sharding plain benchmarks tile "
        "fully_marked",
    ),
    "compare:Case": (3, "precision tf32 checks quick gpu_gib"),
    "compare:Space": (1, "sizes options regimes dtypes allows fields every_size calls"),
    "compare:Carry": (3, ""),
    "compare:Sharding": (1, "mesh dtensors cases"),
    "compare:Benchmark": (2, "peers"),
    "compare:Peer": (2, ""),
    "compare:Draw.normal": (3, "mean dtype"),
    "compare:edges": (1, ""),
    "compare:verify": (2, "suite device pattern seed strict forward_only where ranks"),
    "compare:assert_matches": (2, "suite device pattern seed strict forward_only where"),
    "compare:optimizer_op": (3, "vary variants forms matmul_dtype matrices_only"),
    "compare:from_jax": (1, ""),
    "compare:watch": (3, ""),
    "compare:capture": (2, ""),
    "compare:load_dump": (1, ""),
    "compare:replay_dump": (1, ""),
    "compare:Report.load": (1, ""),
    "compare.ops.moe_replay:tokens_per_expert": (1, ""),
    "compare.ops.moe_replay:weight_statistics": (1, ""),
    "compare.ops.moe_replay:stage_trace": (1, ""),
    "compare.ops.kda_analysis:forms": (1, ""),
    "compare.ops.kda_analysis:conditioning": (1, ""),
    "compare.ops.kda_analysis:investigate": (1, ""),
    "compare.ops.psgd_replay:spectra": (1, ""),
    "jax_ref:kda_stages": (5, ""),
    "torch_impl:chunk_kda": (5, "scale initial_state output_final_state cu_seqlens use_qk_l2norm_in_kernel"),
    "torch_impl:fused_recurrent_kda": (5, "scale initial_state output_final_state cu_seqlens ssm_state_indices out"),
    "torch_impl:chunk_kda_stages": (5, ""),
    "torch_impl:solve_tril": (1, "cu_seqlens output_dtype"),
    "torch_impl:moe_lora": (12, "lora_alpha"),
    "torch_impl:moe_lora_stages": (0, "input_data lora_alpha"),
    "torch_impl:PSGDQuad": (1, "lr momentum lr_preconditioner weight_decay seed"),
    "torch_impl:patch": (1, ""),
}
REPORTS = "--json --junit --markdown --html --baseline"
FLAGS = {
    "list": "",
    "demo": "",
    "run": f"{REPORTS} --suite --device --kernel -k --seed --forward-only --where --op --ranks --strict --shard "
    "--sanitize --jobs --timeout",
    "search": f"{REPORTS} --kernel --cases --seed --save",
    "replay": f"{REPORTS} --op --kernel --set --rename --under --tp --shrink --run-kernel --max-gib",
    "report": REPORTS,
    "merge": f"{REPORTS} --strict",
    "mutate": f"{REPORTS} --sample --seed --equivalent",
    "alarms": f"{REPORTS} --suite --seeds",
    "bench": REPORTS,
}
OPS = """
    kda_recurrent kda_chunk solve_tril moe_lora psgd_quad kda_decode kda_prefill attention rms_norm layer_norm swiglu
    cross_entropy rope matmul gated_delta_rule adamw lion muon adafactor
""".split()


@pytest.mark.parametrize("name", CALLS)
def test_each_documented_call_still_binds(name):
    module, _, path = name.partition(":")
    function = importlib.import_module(module)
    for part in path.split("."):
        function = getattr(function, part)
    by_position, keywords = CALLS[name]
    inspect.signature(function).bind_partial(*[None] * by_position, **dict.fromkeys(keywords.split()))


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_keeps_its_documented_flags(command):
    offered = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    assert set(FLAGS[command].split()) - offered == set()


def test_the_documented_ops_and_cases_keep_their_names():
    assert set(OPS) - set(NAMED) == set()
    assert NAMED["kda_chunk"].case("bounded-128-0-128-bf16")
    assert NAMED["psgd_quad"].case("zero-undamped-fp32")
