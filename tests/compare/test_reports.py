import dataclasses
import html.parser
import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from helpers import ROOT
from markdown_it import MarkdownIt

from compare import Report, Row
from compare.cli import main
from compare.report.html import as_html
from compare.report.junit import as_junit
from compare.report.markdown import as_markdown
from compare.report.terminal import as_text

SAVED = ROOT / "tests/data/report_v1.json"
NASTY = "<script>x</script> [a](b) *c* _d_ `e` | [red]f &amp; \x1b\x00\n# g"
SHOWN = NASTY.replace("\x1b\x00\n", r"\x1b\x00\n")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(f"{tag} {name}" for name, _ in attrs)}

    def handle_data(self, data):
        self.text += data


def test_names_and_messages_stay_text_in_every_form():
    error_map = {"axes": [NASTY, NASTY], "extents": [1, 1], "values": [[None, 0.5]]}
    row = Row(
        NASTY, NASTY, "accuracy", NASTY, "fail", NASTY, worst_tile={NASTY: [0, 1]}, error_map=error_map, repeat=NASTY
    )
    table = {"title": NASTY, "columns": [NASTY], "rows": [[NASTY]], "curve": False}
    report = Report([NASTY], [row], {"device_name": NASTY, "notes": [NASTY], "evidence": [table]})
    markdown = Page(MarkdownIt().enable("table").render(as_markdown(report)))
    for page in (Page(as_html(report)), markdown):
        assert not page.tags & {"script", "a", "em"}
        assert page.text.count(SHOWN) >= 9
    assert ElementTree.fromstring(as_junit(report)).find("*/testcase").get("name") == SHOWN
    assert SHOWN in as_text(report)


def test_one_json_gives_every_form(tmp_path):
    forms = [arg for name in ("junit", "markdown", "html") for arg in (f"--{name}", str(tmp_path / name))]
    assert CliRunner().invoke(main, ["report", str(SAVED), *forms]).exit_code == 0
    cases = {(row.op, row.case) for row in Report.load(SAVED).rows}
    assert ElementTree.parse(tmp_path / "junit").getroot().get("tests") == str(len(cases))
    assert "| moe_lora | pass |" in (tmp_path / "markdown").read_text()
    page = Page((tmp_path / "html").read_text())
    assert {"rect", "polyline"} <= page.tags
    assert not [tag for tag in page.tags if tag.endswith((" src", " href"))]


def test_a_run_that_judged_nothing_is_not_green_in_junit():
    report = Report(["op"], [Row("op", "case", "accuracy", "", "unsupported", "no")])
    (suite,) = ElementTree.fromstring(as_junit(report))
    assert (suite.get("failures"), suite.get("skipped")) == ("1", "1")


def test_the_baseline_shows_what_grew_less_accurate(tmp_path):
    now = Report.load(SAVED)
    now.rows[0] = dataclasses.replace(now.rows[0], relative_error=2 * now.rows[0].relative_error)
    now.save(tmp_path / "now.json")
    result = CliRunner().invoke(main, ["report", str(tmp_path / "now.json"), "--baseline", str(SAVED)])
    title, _, line = result.output.split("Less accurate than the baseline: ")[1].splitlines()[:3]
    assert title.startswith("1 of the")
    assert (line.split()[:2], line.split()[-1]) == ([now.rows[0].op, now.rows[0].case], "2")


def test_the_baseline_lists_what_vanished_and_what_it_has_of_other_ops(tmp_path):
    now = Report.load(SAVED)
    gone, *kept = [row for row in now.rows if row.op == "moe_lora"]
    Report(["moe_lora"], kept, now.run).save(tmp_path / "now.json")
    result = CliRunner().invoke(main, ["report", str(tmp_path / "now.json"), "--baseline", str(SAVED)])
    title, listed = result.output.split("missing from this run: ")[1].split("\n", 1)
    assert title.startswith(f"{len(now.rows) - len(kept)} of its {len(now.rows)} rows (it has ")
    assert f"{gone.check} {gone.tensor}" in next(line for line in listed.splitlines() if gone.case in line)


def test_junit_has_the_attributes_that_the_schema_requires_and_no_others():
    rows = [Row("op", status, "accuracy", "y", status) for status in ("pass", "fail", "unsupported")]
    root = ElementTree.fromstring(as_junit(Report(["op"], rows, {"durations": {"op": {"pass": 1.5, "fail": 2}}}, 4)))
    counts = {"tests": "3", "failures": "1", "errors": "0"}
    assert root.attrib == counts | {"name": "kerntwin", "time": "4.000"}
    assert root[0].attrib == counts | {"name": "op", "time": "3.500", "skipped": "1"}
    assert root[0][0].attrib == {"classname": "op", "name": "pass", "time": "1.500"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data["rows"][2].update(status="FAIL"), "row 2: status: expected one of ['pass', 'fail'"),
        (lambda data: data["rows"][0].update(kind="odd"), "row 0: kind: expected"),
        (lambda data: data["rows"][0].update(budget_used="1"), "row 0: budget_used: expected"),
        (lambda data: data["rows"][0].pop("case"), "'case'"),
        (lambda data: data["rows"].append(None), "expected an object, got None"),
        (lambda data: data.update(seconds=None), "seconds: expected float, got None"),
        (lambda data: data.update(schema="1"), "schema: expected int"),
        (lambda data: data.update(versions=3), "versions: expected"),
        (lambda data: data.update(evidence=[{"title": "x"}]), "'columns'"),
        (lambda data: data.pop("ops"), "it has no 'ops'"),
    ],
)
def test_a_damaged_report_is_refused_by_name(spoil, message, tmp_path):
    spoil(data := json.loads(SAVED.read_text()))
    (tmp_path / "bad.json").write_text(json.dumps(data))
    result = CliRunner().invoke(main, ["report", str(tmp_path / "bad.json")])
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_a_passing_run_fits_one_screen_and_the_files_hold_the_rest():
    rows = []
    for i in range(40):
        choice = {f"dimension{j}": str(i) for j in range(30)}
        rows += [
            Row("op", f"case{i}", "accuracy", "y", "pass"),
            Row("op", f"case{i}", "layout", "y", "unsupported", f"refusal {i} " + "long " * 100),
            Row("op", f"case{i}", "choice", "", "info", choice=choice),
        ]
    report = Report(["op"], rows, {"device": "cpu"})
    lines = as_text(report).splitlines()
    assert report.ok and sum(1 + len(line) // 120 for line in lines) <= 24
    assert "and 34 more notes" in as_text(report)
    for page in (as_markdown(report), as_html(report)):
        assert "refusal 39" in page and "dimension29 0-39" in page
