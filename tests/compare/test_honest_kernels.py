import dataclasses

import pytest
from helpers import python

import compare
from compare.ops import OPS

THEIRS = """
from compare import Case, Op

def sometimes_wrong(x):
    return x * (3 if x[0, 0] > 0 else 2)

CASES = [Case("case", lambda draw: {"x": draw.normal(40, 8)}, checks=())]
OP = Op("theirs", lambda x: 2 * x, lambda x: 2 * x, CASES, plain=sometimes_wrong)
"""


@pytest.mark.parametrize(
    "name",
    ["solve_tril", *(pytest.param(x, marks=pytest.mark.slow) for x in ("kda_recurrent", "kda_chunk", "moe_lora"))],
)
def test_plain_torch_raises_no_false_alarm(name):
    op = dataclasses.replace(OPS[name], cases=[dataclasses.replace(case, checks=()) for case in OPS[name].cases])
    assert set(compare.assert_matches(op, op.plain).counts()) <= {"pass", "info"}


@pytest.mark.slow
def test_alarms_are_counted_by_kernel_over_seeds(tmp_path):
    (tmp_path / "theirs.py").write_text(THEIRS)
    args = ["alarms", "theirs:OP", "--seed", 5, "--seeds", 12, "--jobs", 1, "--json", "out.json"]
    result = python("-m", "compare", *args, cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    report = compare.Report.load(tmp_path / "out.json")
    own, plain = report.tables[0].rows
    wrong = [s for s in range(5, 17) if compare.Draw(s, "case inputs", None, "cpu").normal(40, 8)[0, 0] > 0]
    assert 0 < len(wrong) < 12
    assert (own[1:3], own[4]) == (["own", 12], 0)
    assert (plain[1:3], plain[4]) == (["plain torch", 12], len(wrong))
    assert [row.case for row in report.failures] == [f"case, plain torch, seed {seed}" for seed in wrong]
    assert report.failures[0].repeat.endswith(f"--seed {wrong[0]} -k case --seeds 1")
