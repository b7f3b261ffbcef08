"""The pytest plugin: one test for each case of an op.

    @pytest.mark.kerntwin("kda_chunk", kernel="my_kernels:chunk_kda")
    def test_my_kernel(kerntwin_case):
        kerntwin_case.check()

pytest loads this into every suite on the machine, so it imports nothing of kerntwin's until a test is marked. It lies
outside the package because such a suite may well have a `compare.py` of its own.
"""

import importlib
import importlib.util
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

_PACKAGE = Path(__file__).with_name("compare") / "__init__.py"


def _gate() -> ModuleType:
    """`compare.pytest_plugin`. If the suite's own module has taken that package's name, ours gets another."""
    name, found = "compare", importlib.util.find_spec("compare")
    if not (found and found.origin and _PACKAGE.samefile(found.origin)):
        name = "kerntwin_compare"
        if name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(name, _PACKAGE)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.pytest_plugin")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kerntwin")
    group.addoption("--kerntwin-suite", choices=["quick", "full"], default="quick")
    group.addoption("--kerntwin-device", choices=["auto", "cuda", "cpu"], default="auto")
    group.addoption("--kerntwin-seed", type=int, default=0)
    group.addoption("--kerntwin-strict", action="store_true", help="fail a case that is not judged whole")


def pytest_configure(config: pytest.Config) -> None:
    marker = (
        "kerntwin(op, kernel=None, forward_only=False, precision=None, where=None, ranks=None): a test for each case"
    )
    config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("kerntwin")
    if marker is None:
        return
    if "kerntwin_case" not in metafunc.fixturenames or not marker.args:
        raise pytest.UsageError(f"{metafunc.definition.nodeid}: kerntwin needs an op, and a kerntwin_case argument")
    cases = _gate().gate_cases(metafunc.config.option, *marker.args, **marker.kwargs)
    metafunc.parametrize("kerntwin_case", cases, ids=[case.case for case in cases])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """Note how much of the case was judged. A test's properties reach the summary from xdist's workers too."""
    try:
        return (yield)
    finally:
        case = getattr(item, "funcargs", {}).get("kerntwin_case")
        item.user_properties += [("kerntwin", judged) for judged in getattr(case, "judged", [])[-1:]]
        item.user_properties += [("kerntwin_unset", " ".join(names)) for names in getattr(case, "unset", [])[-1:]]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    tests: dict[str, Counter[str]] = {}
    never_set: dict[str, set[str]] = {}
    for report in (report for reports in terminalreporter.stats.values() for report in reports):
        if getattr(report, "when", None) == "call" and "kerntwin" in (properties := dict(report.user_properties)):
            test = report.nodeid.partition("[")[0]
            tests.setdefault(test, Counter())[properties["kerntwin"]] += 1
            if "kerntwin_unset" in properties:
                unset = set(properties["kerntwin_unset"].split())
                never_set[test] = never_set.get(test, unset) & unset
    for test, names in never_set.items():
        if names:
            listed = ", ".join(f"`{name}`" for name in sorted(names))
            terminalreporter.write_line(f"kerntwin: in {test}, no case set the kernel's {listed}", yellow=True)
    for test, cases in tests.items():
        if cases["whole"] < cases.total():
            counts = f"{cases['whole'] + cases['partial']} of {cases.total()} cases were judged"
            if cases["partial"]:
                counts += f", {cases['partial']} of them only in part"
            terminalreporter.write_line(f"kerntwin: {test} is partial: {counts}", yellow=True)
