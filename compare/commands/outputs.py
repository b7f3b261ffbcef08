"""The files that a command writes its report to. None may destroy an input, or be left over from an earlier run."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import BadInput
from ..files import check_writable, write_atomically
from ..report.html import as_html
from ..report.junit import as_junit
from ..report.markdown import as_markdown
from ..result import Report

FORMATS = {
    "json": (Report.as_json, "every row as JSON"),
    "junit": (as_junit, "JUnit XML"),
    "markdown": (as_markdown, "Markdown for a pull request"),
    "html": (as_html, "one self-contained page"),
}


def _same_file(a: Path, b: Path) -> bool:
    return a.is_file() and a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


class Outputs:
    def __init__(self, paths: Mapping[str, Path | None], inputs: Iterable[Path], baseline: Path | None) -> None:
        """`paths` are by format. Only the new JSON may take the baseline's place."""
        self._paths = {name: path for name, path in paths.items() if path}
        for (name, path), source in itertools.product(self._paths.items(), [*inputs, *filter(None, [baseline])]):
            if _same_file(path, source) and not (name == "json" and source is baseline):
                raise BadInput(f"--{name} {path}: the command needs that file, and writing to it would lose it")
        for (name, path), (other, its) in itertools.combinations(self._paths.items(), 2):
            if _same_file(path, its):
                raise BadInput(f"{path}: both --{name} and --{other} name that file")
        self._baseline = baseline
        self._kept: Path | None = None

    def prepare(self) -> None:
        """Refuse a path that cannot be written. Each earlier report first gives way to one that says "not finished"."""
        unfinished = Report([], run={"notes": ["The run did not finish, so there is no verdict."]}, interrupted=True)
        for name, path in self._paths.items():
            if not path.is_file():
                continue
            if self._baseline and _same_file(path, self._baseline):
                self._kept = path.with_name(f"{path.name}.baseline")
                write_atomically(self._kept, path.read_text(encoding="utf-8"))
            try:
                write_atomically(path, FORMATS[name][0](unfinished))
            except OSError:  # A full disk still lets it go.
                with contextlib.suppress(OSError):
                    path.resolve().unlink()
        for path in self._paths.values():
            check_writable(path)

    def write(self, report: Report) -> list[str]:
        """Write every file that can be written, and return what went wrong with the others."""
        problems = []
        for name, path in self._paths.items():
            try:
                write_atomically(path, FORMATS[name][0](report))
            except BrokenPipeError:  # The reader has what it wanted.
                pass
            except Exception as error:
                problems.append(f"--{name} {path} could not be written: {type(error).__name__}: {error}")
        if self._kept and not (problems or report.interrupted):
            self._kept.unlink()
        return problems
