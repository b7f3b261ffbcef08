import dataclasses
import html.parser
from xml.etree import ElementTree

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
    assert {name: ElementTree.fromstring(as_junit(report)).get(name) for name in ("failures", "skipped")} == {
        "failures": "1",
        "skipped": "1",
    }


def test_the_baseline_shows_what_grew_less_accurate(tmp_path):
    now = Report.load(SAVED)
    now.rows[0] = dataclasses.replace(now.rows[0], relative_error=2 * now.rows[0].relative_error)
    now.save(tmp_path / "now.json")
    result = CliRunner().invoke(main, ["report", str(tmp_path / "now.json"), "--baseline", str(SAVED)])
    title, _, line = result.output.split("Less accurate than the baseline: ")[1].splitlines()[:3]
    assert title.startswith("1 of the")
    assert (line.split()[:2], line.split()[-1]) == ([now.rows[0].op, now.rows[0].case], "2")
