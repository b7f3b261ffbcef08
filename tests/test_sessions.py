import re
import tomllib

from helpers import ROOT


def test_every_dependency_has_an_exact_pin():
    pinned = set(re.findall(r'"([\w-]+)(?:\[\w+\])?==[\d.]+"', (ROOT / "noxfile.py").read_text()))
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0] for line in wanted} <= pinned
