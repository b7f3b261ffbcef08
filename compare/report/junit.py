"""The report as JUnit XML: a test suite for each op, and a test case for each of its cases."""

from xml.etree import ElementTree as xml

from ..result import Report
from . import digest


def as_junit(report: Report) -> str:
    root = xml.Element("testsuites", name="kerntwin", time=str(report.seconds))
    suites = {op: xml.SubElement(root, "testsuite", name=digest.plain(op)) for op in report.ops}

    def add(op: str, name: str, outcome: str | None, message: str, text: str = "") -> None:
        suite = (
            suites[op]
            if op in suites
            else suites.setdefault(op, xml.SubElement(root, "testsuite", name=digest.plain(op)))
        )
        case = xml.SubElement(suite, "testcase", classname=digest.plain(op), name=digest.plain(name))
        if outcome:
            xml.SubElement(case, outcome, message=digest.plain(message)).text = text

    for (op, case), rows in digest.by_case(report.rows).items():
        failures = [row for row in rows if row.status == "fail"]
        if failures:
            lines = [*map(digest.detail, failures), digest.plain(failures[0].repeat)]
            add(op, case, "failure", digest.headline(failures) or digest.detail(failures[0]), "\n".join(lines))
        else:
            add(op, case, None if any(row.decides for row in rows) else "skipped", rows[0].reason)
    if not report.ok and not report.failures:  # A CI page that reads only this file must not show green.
        add(next(iter(report.ops), "kerntwin"), "verdict", "failure", digest.conclusion(report))
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(count, str(sum(1 for _ in element.iter(tag))))
    xml.indent(root)
    return xml.tostring(root, "unicode", xml_declaration=True) + "\n"
