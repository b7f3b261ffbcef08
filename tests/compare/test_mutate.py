import ast
import json

import pytest
from helpers import ROOT, python

from compare import Report
from compare.commands.mutate.campaign import EQUIVALENT
from compare.commands.mutate.rules import mutations

SOURCE = """
@triton.jit
def kernel(p, N):
    total = tl.zeros([4], tl.float32)
    for n in range(N):
        total += 2 * tl.load(p + tl.arange(0, 4), mask=n < N, other=0.0)
    return -total
"""


def test_each_rule_plants_one_change():
    found = list(mutations(SOURCE))
    assert {m.rule for m in found} == {
        "drop a mask", "drop a scale", "drop a term", "flip a comparison", "flip a sign",
        "narrow an accumulator", "shift a bound", "shift an index",
    }  # fmt: skip
    assert ("shift a bound", 6, "n < N", "n <= N") in [m[:4] for m in found]
    assert len({m.source for m in found}) == len(found)


def test_every_explained_mutant_still_exists():
    explained, found = set(json.loads(EQUIVALENT.read_text())), set()
    functions = {change.partition(":")[0] for change in explained}
    for path in (ROOT / "torch_impl").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name in functions:
                found |= {f"{node.name}: {m.before} -> {m.after}" for m in mutations(ast.unparse(node))}
    assert sorted(explained - found) == []


@pytest.mark.interpreter
def test_a_seeded_sample_leaves_no_survivor_unexplained(tmp_path):
    args = ["mutate", "moe_lora", "solve_tril", "--sample", 24, "--jobs", 1, "--json", tmp_path / "mutants.json"]
    result = python("-m", "compare", *args)
    assert result.returncode == 0, result.stdout + result.stderr
    assert Report.load(tmp_path / "mutants.json").counts()["pass"] >= 15
