import re
import shlex
import shutil

import pytest
from helpers import ROOT, python

JOBS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", (ROOT / "docs/walkthroughs.md").read_text(), re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "shown"),
    [
        (
            "Check a kernel before a merge",
            ["the kernel refuses cu_seqlens true", "Less accurate than the baseline: 0 of"],
        ),
        (
            "Explain a NaN",
            [
                "at step 4. To learn why",
                "\ndtype_overflow: ",
                "\nunstable_math: ",
                "\nok: ",
                "\nrecorded_output_wrong: ",
                "experts 17-24 would explain it",
            ],
        ),
        ("Cross-check an optimizer", ["first bad step 1"]),
    ],
)
def test_each_walkthrough_does_what_it_says(job, shown, tmp_path):
    folder, output = shutil.copytree(ROOT / "examples", tmp_path / "examples"), ""
    for program, line, status in re.findall(r"^(kerntwin|python) (.*?)(?:  # (\d))?$", JOBS[job], re.MULTILINE):
        result = python(*["-m", "compare"] * (program == "kerntwin"), *shlex.split(line), cwd=folder)
        assert result.returncode == int(status), result.stdout + result.stderr
        output += "\n" + result.stdout + result.stderr
    assert [text for text in shown if text not in output] == []


def test_the_docs_show_the_example_as_it_is_and_their_links_lead_somewhere():
    assert (ROOT / "examples/rmsnorm.py").read_text() in (ROOT / "docs/your-kernel.md").read_text()
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        assert [link for link in links if not (page.parent / link).exists()] == [], page
