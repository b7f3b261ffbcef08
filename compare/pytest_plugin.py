"""One pytest test for each case of an op. Until a test asks for it, this imports neither torch nor JAX.

@pytest.mark.kerntwin("kda_chunk", kernel="my_kernels:chunk_kda")
def test_my_kernel(kerntwin_case):
    kerntwin_case.check()
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .op import Op
    from .result import Report


@dataclass(frozen=True)
class GateCase:
    op: "Op"
    case: str
    device: str
    seed: int

    def check(self) -> "Report":
        """Fail the test if a row fails, and skip it if the case could not be judged: that is never a pass."""
        __tracebackhide__ = True
        from .api import verify
        from .report.digest import notes
        from .report.terminal import as_text

        report = verify(self.op, suite="full", device=self.device, pattern=self.case, seed=self.seed)
        if report.failures:
            pytest.fail(as_text(report), pytrace=False)
        if not report.ok:
            pytest.skip("; ".join(notes(report)))
        return report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kerntwin")
    group.addoption("--kerntwin-suite", choices=["quick", "full"], default="quick")
    group.addoption("--kerntwin-device", choices=["auto", "cuda", "cpu"], default="auto")
    group.addoption("--kerntwin-seed", type=int, default=0)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kerntwin(op, kernel=None): run the test once for each case of the op")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("kerntwin")
    if marker is None:
        return
    if "kerntwin_case" not in metafunc.fixturenames or not marker.args:
        raise pytest.UsageError(f"{metafunc.definition.nodeid}: kerntwin needs an op, and a kerntwin_case argument")
    from .harness.device import choose_device
    from .ops.selection import find_kernel, find_op, select

    option = metafunc.config.option
    device = choose_device(option.kerntwin_device)
    op = find_op(marker.args[0]) if isinstance(marker.args[0], str) else marker.args[0]
    if kernel := marker.args[1] if len(marker.args) > 1 else marker.kwargs.get("kernel"):
        op = op.with_kernel(find_kernel(kernel))
    names = [case.name for _, case in select([op], option.kerntwin_suite, None)]
    metafunc.parametrize(
        "kerntwin_case", [GateCase(op, name, device, option.kerntwin_seed) for name in names], ids=names
    )
