import importlib
import inspect
import json

import pytest
from helpers import python

from compare import Report, Row
from compare.commands.mutate.excuses import OURS, read_excuses
from compare.commands.mutate.rules import mutations
from compare.commands.mutate.triton_mutant import TritonMutant
from compare.report.terminal import as_text
from compare.row import Kind

SPELLINGS = ("Within rounding", " within rounding", "WITHIN  ROUNDING", "\twithin\u00a0\nRounding", "within-rounding")
THEIR_KERNEL = """
import triton, triton.language as tl

@triton.autotune([triton.Config({}, num_warps=2)], key=[])
@triton.jit
def double(x, y):
    i = tl.program_id(0) // 2 * 32 + tl.program_id(0) % 2 * 16 + tl.arange(0, 16)
    tl.store(y + i, 2 * tl.load(x + i))
"""
THEIR_OP = """
from compare import Case, Op
from their_kernels import double

def kernel(x):
    y = x.new_empty(64)
    double[(4,)](x, y)
    return y

OP = Op("theirs", kernel, lambda x: 2 * x, [Case("case", lambda draw: {"x": draw.normal(64)}, checks=())])
"""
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
    assert ("shift a bound", 6, "n < N -> n <= N") in [(m.rule, m.line, m.name) for m in found]
    assert len({m.source for m in found}) == len(found)


def test_twins_get_names_of_their_own():
    names = [m.name for m in mutations("def kernel(p):\n    tl.store(p + tl.program_id(0), tl.program_id(0))")]
    assert len(set(names)) == len(names)
    assert "tl.program_id(0) -> tl.program_id(0) + 1 (2 of 2)" in names


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        *((f"{words}: by an ulp.", Kind.WITHIN_ROUNDING) for words in SPELLINGS),
        (" It only rotates the programs. ", Kind.EQUIVALENT),
        ("Within a tile, the order is free.", Kind.EQUIVALENT),
    ],
)
def test_an_excuse_reads_the_same_in_any_letter_case_and_spacing(reason, kind, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"mutant": reason}))
    (excuse,) = read_excuses(tmp_path / "mine.json").values()
    expected = "Within rounding: by an ulp." if kind is Kind.WITHIN_ROUNDING else f"equivalent: {reason.strip()}"
    assert excuse == (kind, expected)


def test_a_blank_excuse_is_refused(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"mutant": " \t"}))
    with pytest.raises(ValueError, match="gives a reason"):
        read_excuses(tmp_path / "mine.json")


def test_every_excuse_names_one_mutant_that_still_exists():
    for name in (name for path in OURS for name in read_excuses(path)):
        module, _, function = name.partition(":")[0].rpartition(".")
        source = inspect.getsource(getattr(importlib.import_module(module), function).fn)
        assert [f"{module}.{function}: {m.name}" for m in mutations(source)].count(name) == 1, name


@pytest.mark.parametrize(
    ("status", "kind", "counted", "exit_status"),
    [
        ("fail", Kind.OVER_BUDGET, "2 caught", 0),
        ("fail", Kind.BAD_MEMORY, "2 caught", 0),
        ("fail", Kind.RAISED, "1 did not run", 0),
        ("unsupported", Kind.REFUSED, "1 did not run", 0),
        ("fail", Kind.TIMED_OUT, "1 timed out", 0),
        ("fail", Kind.CRASHED, "1 crashed their process", 0),
        ("inconclusive", Kind.JUDGE_BROKE, "1 broke the judge", 3),
    ],
)
def test_only_a_check_that_failed_catches_a_mutant(status, kind, counted, exit_status):
    planted = {"function": ("module", "kernel"), "source": SOURCE, "uses": (), "kernel": None}
    mutant = TritonMutant(op="op", case="file:1", name="module.kernel: a -> b", rule="a rule", seed=0, **planted)
    found = [Row("op", "case", "accuracy", "y", *x[:1], kind=x[1]) for x in (("fail", Kind.NOT_FINITE), (status, kind))]
    report = Report(["op"], [mutant.finish([row])[0] for row in found], {"mutants": 2})
    assert counted in as_text(report)
    assert ("1 caught" in as_text(report), report.exit_status) == ("caught" not in counted, exit_status)


def test_a_campaign_stored_before_rows_had_a_kind_is_counted_as_it_was(tmp_path):
    reasons = {
        "pass": ["caught by"],
        "fail": ["survived (x)"],
        "info": ["Within rounding", "equivalent: ", "invalid: "],
    }
    rows = [Row("op", "file:1", "mutant", "", status, reason) for status in reasons for reason in reasons[status]]
    Report(["op"], rows, {"mutants": 5}).save(tmp_path / "old.json")
    said = as_text(Report.load(tmp_path / "old.json"))
    assert "1 caught, 1 survived, 1 known to stay within rounding, 1 known to be equivalent, 1 did not run" in said
    assert "Detection: 33.3%" in said


@pytest.mark.interpreter
def test_a_users_autotuned_kernel_with_their_own_excuses(tmp_path):
    (tmp_path / "their_kernels.py").write_text(THEIR_KERNEL)
    (tmp_path / "theirs.py").write_text(THEIR_OP)
    twin = "their_kernels.double: tl.program_id(0) -> tl.program_id(0) + 1"
    (tmp_path / "mine.json").write_text(json.dumps({f"{twin} (2 of 2)": "It only rotates the halves.", twin: "Any."}))
    result = python(
        "-m", "compare", "mutate", "theirs:OP", "--equivalent", "mine.json", "--json", "out.json", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr
    kinds = {row.tensor: row.kind or row.status for row in Report.load(tmp_path / "out.json").rows}
    assert (kinds[f"{twin} (1 of 2)"], kinds[f"{twin} (2 of 2)"]) == ("pass", "equivalent")
    assert f"no mutant is named {twin!r}" in result.stdout


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize(("op", "own"), [("solve_tril", "kda/solve.py"), ("moe_lora", "moe_lora/")])
def test_a_seeded_sample_leaves_no_survivor_unexplained(op, own, tmp_path):
    """A helper that ops share can have a mask that only another op needs, so this looks at the op's own files."""
    result = python("-m", "compare", "mutate", op, "--sample", 24, "--jobs", 1, "--json", tmp_path / "mutants.json")
    assert result.returncode in (0, 1), result.stdout + result.stderr
    report = Report.load(tmp_path / "mutants.json")
    assert [row.tensor for row in report.failures if own in row.case] == []
    assert report.counts()["pass"] >= 15
