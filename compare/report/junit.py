"""The report as JUnit XML: a test suite for each op, and a test case for each of its cases.

It follows the schema that Jenkins publishes (junit-10.xsd), which most other readers take too.
"""

from xml.etree import ElementTree as xml

from ..result import Report, by_case
from ..row import Row
from . import text


def _add_outcome(case: xml.Element, tag: str, message: str, lines: list[str]) -> None:
    xml.SubElement(case, tag, message=text.printable(message)).text = "\n".join(map(text.printable, lines))


def _add_outcome_of_rows(case: xml.Element, rows: list[Row]) -> None:
    failures, trouble = [row for row in rows if row.status == "fail"], [row for row in rows if row.is_trouble]
    unjudged = [text.detail(row) for row in rows if row.unjudged]
    if bad := failures or trouble:
        message = text.headline(bad) or text.detail(bad[0])
        lines = [*map(text.detail, bad), bad[0].repeat, *(bad[0].traceback or "").splitlines()]
        _add_outcome(case, "failure" if failures else "error", message, lines)
    elif not any(row.decides for row in rows):
        _add_outcome(case, "skipped", rows[0].reason, [])
    elif unjudged:
        xml.SubElement(case, "system-out").text = "\n".join(["partial: these rows were not judged", *unjudged])


def as_junit(report: Report) -> str:
    root = xml.Element("testsuites", name="kerntwin", time=f"{report.seconds:.3f}")
    suites: dict[str, xml.Element] = {}

    def add(op: str, name: str) -> xml.Element:
        if op not in suites:
            suites[op] = xml.SubElement(root, "testsuite", name=text.printable(op))
        seconds = report.run.get("durations", {}).get(op, {}).get(name, 0)
        names = {"classname": text.printable(op), "name": text.printable(name)}
        return xml.SubElement(suites[op], "testcase", names, time=f"{seconds:.3f}")

    for (op, case), rows in by_case(report.rows).items():
        _add_outcome_of_rows(add(op, case), rows)
    # A CI page that reads only this file must show neither green for no verdict, nor a plain pass for a partial one.
    if not (report.ok or report.failures):
        verdict = add(next(iter(report.unjudged or report.ops), "kerntwin"), "verdict")
        _add_outcome(verdict, "failure", text.conclusion(report), [])
    elif report.partial and root.find("*/*/skipped") is None:
        _add_outcome(add(report.rows[0].op, "verdict"), "skipped", text.conclusion(report), [])
    for op in suites.keys() & {row.op for row in report.rows if row.unjudged and report.partial}:
        xml.SubElement(suites[op], "system-out").text = f"partial: {text.cases_judged(report, op)}"
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(sum(1 for _ in element.iter(tag))))
    for suite in root:  # The schema has no `skipped` on the root.
        suite.set("skipped", str(sum(1 for _ in suite.iter("skipped"))))
        suite.set("time", f"{sum(float(case.attrib['time']) for case in suite.iter('testcase')):.3f}")
    xml.indent(root)
    return xml.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"
